"""A replicate that searches a space: a shared sample, then rounds of forecast, allocation and evaluation."""

from collections.abc import Sequence

from trialfleet_core.designs.rounds.replicate import Replicate
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.lane import Steps
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.protocol.plan import ArmPlan
from trialfleet_core.protocol.views import View, arm_evidence, arm_view
from trialfleet_core.space.space import Space


def search_space(
    replicate: Replicate, space: Space, earlier: Sequence[Observation]
) -> Steps[list[Evaluation]]:
    plan = replicate.plan
    evaluations = yield from replicate.sample(space.sample(plan.design.sample, replicate.seed("sample")))

    def view(arm: ArmPlan, round: int) -> View:
        own = [one for one in evaluations if one.arm in (None, arm.name)]
        seen = [*earlier, *(Observation(one.option, one.outcome) for one in own if one.outcome)]
        evidence = arm_evidence(arm.evidence, seen, plan.design.notes, replicate.seed("placebo", round))
        taken = sorted(one.option.id for one in own)
        return arm_view(plan, space, arm, evidence, taken, replicate.seed("eligible", round))

    for round in range(1, plan.design.rounds + 1):
        views = [found for arm in plan.arms if (found := view(arm, round)).size]
        if not views:
            break
        picks = yield from replicate.guide(round, views)
        evaluations += yield from replicate.evaluate(round, picks)
    return evaluations
