"""Confirmation: measure the finalists again, choose one, and measure it afresh beside the baseline."""

from collections.abc import Sequence

from trialfleet_core.designs.evolve.lineage import tips
from trialfleet_core.designs.findings import ranked
from trialfleet_core.digests import Json, derive_seed, digest, encode, shuffled
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Lane, Picks, Steps, picks_output
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.trees import START
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Confirm


def confirm(
    plan: Plan, design: Confirm, jobs: Jobs, lane: Lane, search: Sequence[Evaluation]
) -> Steps[list[Evaluation]]:
    """The measurements that choose the winner flatter it, so its reported value comes from later ones."""
    finalists = _finalists(plan, search)[: design.top]
    if not finalists:
        return []
    picks = _interleaved(plan, design, jobs, [("finalist", option) for option in finalists])
    yield from lane.commit("finalists", None, picks_output(picks, "confirm"))
    again = yield from lane.measure("confirm", None, picks)

    contenders = [("winner", (ranked(again, plan.metrics) or finalists)[0])]
    if plan.baseline is not None:
        contenders.append(("baseline", Option.of(plan.baseline)))
    picks = _interleaved(plan, design, jobs, contenders)
    yield from lane.commit("choose", None, picks_output(picks, "confirm"))
    return again + (yield from lane.measure("confirm", None, picks))


def _finalists(plan: Plan, search: Sequence[Evaluation]) -> list[Option]:
    """Best first. Of an evolved repository, only the lineages' final trees."""
    if plan.evolve:
        return list({line.option.id: line.option for line in tips(search, plan.metrics)}.values()) or [START]
    feasible = {one.option.id for one in search if one.outcome and one.outcome.feasible(plan.metrics)}
    return [option for option in ranked(search, plan.metrics) if option.id in feasible]


def _interleaved(plan: Plan, design: Confirm, jobs: Jobs, contenders: Sequence[tuple[str, Option]]) -> Picks:
    """Every contender once, in a seeded order, `repeats` times over: drift then touches all alike.

    The whole field is in each slot, so a later run never sets a new contender against old measurements.
    A winner that is the baseline shares its measurements with it.
    """
    field = digest(encode(sorted(option.id for _, option in contenders)))[:16]
    picks: Picks = []
    for repeat in range(design.repeats):
        for role, option in shuffled(
            contenders, derive_seed(plan.seed, "interleave", contenders[0][0], repeat)
        ):
            final = role != "finalist"
            task = jobs.evaluation(
                option, ["confirm", "final" if final else role, repeat, field], final=final
            )
            extra: Json = {"role": role, "cases": "sealed" if task.job.plugin.sealed else "search"}
            picks.append((Evaluation("confirm", None, None, None, option, task.key, extra=extra), task))
    return picks
