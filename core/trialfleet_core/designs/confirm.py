"""Confirmation: measure the finalists again, choose one, and measure it once more beside the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from trialfleet_core.designs.findings import count_ties, ranked, shown
from trialfleet_core.digests import Json, derive_seed, digest, encode, shuffled
from trialfleet_core.protocol.evaluations import Evaluation, average, by_option
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Lane, Picks, Steps, picks_output
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.tasks import Position
from trialfleet_core.space.options import Option
from trialfleet_core.stats.inference import difference_interval, mean_interval
from trialfleet_core.study.spec import Confirm, Metric


@dataclass(slots=True, kw_only=True)
class Confirmation(Evaluation):
    role: str
    """One of "finalist", "winner" and "baseline"."""
    cases: str
    """Whether it is measured on the "search" cases or the "sealed" ones."""

    def details(self) -> Json:
        return {"role": self.role, "cases": self.cases}


def confirm(
    plan: Plan, settings: Confirm, jobs: Jobs, lane: Lane, ranking: Sequence[Option]
) -> Steps[list[Evaluation]]:
    """The measurements that choose the winner are biased in its favour, so later ones give its value."""
    if not (finalists := ranking[: settings.top]):
        return []
    picks = _interleaved(plan, settings, jobs, [("finalist", option) for option in finalists])
    yield from lane.commit("finalists", None, picks_output(picks, "confirm"))
    again = yield from lane.measure("confirm", None, picks)

    contenders = [("winner", (ranked(again, plan) or finalists)[0])]
    if plan.baseline is not None:
        contenders.append(("baseline", Option.of(plan.baseline)))
    picks = _interleaved(plan, settings, jobs, contenders)
    yield from lane.commit("choose", None, picks_output(picks, "confirm"))
    return again + (yield from lane.measure("confirm", None, picks))


def _interleaved(
    plan: Plan, settings: Confirm, jobs: Jobs, contenders: Sequence[tuple[str, Option]]
) -> Picks:
    """Every contender once, in a seeded order, `repeats` times over, so that drift affects all alike.

    Each task's label names all the contenders, so a later run never compares a new contender with reused
    measurements of the others. A winner that is the baseline shares its measurements with it.
    """
    everyone = digest(encode(sorted(option.id for _, option in contenders)))[:16]
    picks: Picks = []
    for repeat in range(settings.repeats):
        seed = derive_seed(plan.seed, "interleave", contenders[0][0], repeat)
        for role, option in shuffled(contenders, seed):
            final = role != "finalist"
            label = ["confirm", "final" if final else role, repeat, everyone]
            task = jobs.evaluation(option, Position("confirm"), label, final=final)
            cases = "sealed" if task.job.plugin.sealed else "search"
            picks.append(
                (Confirmation("confirm", None, None, None, option, task.key, role=role, cases=cases), task)
            )
    return picks


def confirmed_best(evaluations: Sequence[Evaluation], plan: Plan) -> Json | None:
    """The winner, described by its final measurements alone, or `None` until they are all in."""
    confirming = [one for one in evaluations if isinstance(one, Confirmation)]
    finalists, final, baseline = (
        [one for one in confirming if one.role == role] for role in ("finalist", "winner", "baseline")
    )
    if not any(one.outcome for one in final) or not all(one.closed for one in confirming):
        return None
    winner, metrics = final[0].option, plan.metrics
    result, values = _measure(final, metrics)
    chosen_on, _ = _measure([one for one in finalists if one.option.id == winner.id], metrics)
    interval = mean_interval(values)
    best = {
        **shown(winner, result),
        "confirmed": len(values) == len(final) and result.feasible(metrics),
        "n": len(values),
        "interval": interval and list(interval),
        "cases": final[0].cases,
        "search_metrics": chosen_on.metrics,
    }
    means = ((option, average(outcomes, metrics)) for option, outcomes in by_option(finalists))
    best |= count_ties(winner, chosen_on.metrics.get(metrics[0].name), means, plan)
    if baseline:
        best["versus_baseline"] = _versus(winner, values, bool(best["confirmed"]), baseline, metrics)
    return best


def _measure(repeats: Sequence[Evaluation], metrics: Sequence[Metric]) -> tuple[Outcome, list[float]]:
    outcomes = [one.outcome for one in repeats if one.outcome]
    first = metrics[0].name
    return average(outcomes, metrics), [one.metrics[first] for one in outcomes if first in one.metrics]


def _versus(
    winner: Option,
    values: list[float],
    confirmed: bool,
    baseline: Sequence[Evaluation],
    metrics: Sequence[Metric],
) -> Json:
    """The gain over the baseline on the first metric, positive when the winner is better."""
    result, theirs = _measure(baseline, metrics)
    a, b = ([metrics[0].score(value) for value in side] for side in (values, theirs))
    interval = difference_interval(a, b)
    return {
        **shown(baseline[0].option, result),
        "n": len(b),
        "meets_limits": result.feasible(metrics),
        "gain": mean(a) - mean(b) if a and b else None,
        "interval": interval and list(interval),
        "better": confirmed
        and winner.id != baseline[0].option.id
        and interval is not None
        and interval[0] > 0,
    }
