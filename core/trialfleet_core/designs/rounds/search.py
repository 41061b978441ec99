"""A replicate that searches a space: a shared sample, then rounds of forecast, allocation and evaluation."""

from collections.abc import Sequence

from trialfleet_core.designs.rounds.replicate import Replicate
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.lane import Steps
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.protocol.plan import ArmPlan
from trialfleet_core.protocol.stored_views import StoredView
from trialfleet_core.protocol.views import CompactView, Taken, View
from trialfleet_core.space.batches import sample_batch
from trialfleet_core.space.space import Space


def search_space(
    replicate: Replicate, space: Space, earlier: Sequence[Observation]
) -> Steps[list[Evaluation]]:
    plan = replicate.plan
    known = {arm.name: EvidenceLog(plan, earlier) for arm in plan.arms}
    taken = {arm.name: Taken(space) for arm in plan.arms}
    everything = EvidenceLog(plan)

    def learn(measured: Sequence[Evaluation]) -> None:
        for one in measured:
            assert one.outcome
            everything.add(observation := Observation(one.option, one.outcome))
            for arm in [one.arm] if one.arm else known:
                known[arm].add(observation)
                taken[arm].add(one.option.id)

    def view(arm: ArmPlan, round: int) -> View:
        """All of it follows from what the arm is shown, so its options tell the placebo nothing."""
        evidence = known[arm.name].shown_to(arm.evidence, replicate.seed("placebo", round))
        seed = replicate.seed("eligible", round)
        if plan.rules.compact_views:
            return CompactView(plan, arm, evidence, taken[arm.name], seed, plan.design.batch)
        return StoredView.of_space(plan, arm, evidence, space, taken[arm.name].ids, seed)

    sample = sample_batch(space, plan.same_in_batch, plan.design.sample, replicate.seed("sample"))
    latest = yield from replicate.sample(sample)
    evaluations = list(latest)
    for round in range(1, plan.design.rounds + 1):
        learn(latest)
        views = [found for arm in plan.arms if (found := view(arm, round)).size]
        if not views or not (picks := (yield from replicate.guide(round, views, everything))):
            break
        evaluations += (latest := (yield from replicate.evaluate(round, picks)))
    return evaluations
