"""What a run found: the best option, the Pareto set, the verdict, and the digest of them all."""

from collections.abc import Sequence
from statistics import mean

import numpy as np

from trialfleet_core.designs.evolve.lineage import retested, tips
from trialfleet_core.designs.rounds.verdict import judge
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evaluations import Evaluation, average, by_option
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.space.options import Option
from trialfleet_core.stats.inference import difference_interval, mean_interval
from trialfleet_core.stats.pareto import pareto_rows
from trialfleet_core.study.spec import Metric


def conclude(plan: Plan, evaluations: Sequence[Evaluation], exploratory: bool) -> Json:
    """The findings of a run, finished or not. `evaluations` are in order of replicate, then as picked."""
    measured = [one for one in evaluations if one.outcome]
    verdict = judge(plan, evaluations, exploratory)
    findings: Json = {
        "evaluations": len(measured),
        "best": _confirmed(evaluations, plan.metrics)
        or (_incumbent if plan.evolve else _best_seen)(measured, plan.metrics),
        "verdict": verdict,
        "result_digest": _result_digest(evaluations, plan.metrics, verdict),
    }
    if len(plan.metrics) > 1:
        findings["pareto"] = [_shown(*member) for member in pareto_set(measured, plan.metrics)]
    return findings


def ranked(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[Option]:
    """Options that ever succeeded, best first: by limits, then share of successes, then mean."""

    def merit(outcomes: Sequence[Outcome]) -> tuple[int, float, float]:
        grade, value = average(outcomes, metrics).standing(metrics)
        return grade, sum(outcome.status == "ok" for outcome in outcomes) / len(outcomes), value

    merits = [(merit(outcomes), option) for option, outcomes in by_option(evaluations)]
    return [option for found, option in sorted(merits, key=lambda pair: pair[0], reverse=True) if found[0]]


def pareto_set(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[tuple[Option, Outcome]]:
    """Options of the search, with their mean outcomes, that meet every limit and that none dominates."""
    search = [one for one in evaluations if one.phase == "evaluate"]
    means = [(option, average(outcomes, metrics)) for option, outcomes in by_option(search)]
    feasible = [pair for pair in means if pair[1].feasible(metrics)]
    points = np.array([[m.sign * outcome.metrics[m.name] for m in metrics] for _, outcome in feasible])
    members = [feasible[row] for row in sorted(pareto_rows(points))] if feasible else []
    return sorted(members, key=lambda member: member[1].standing(metrics), reverse=True)


def _shown(option: Option, outcome: Outcome) -> Json:
    return {"option": option.id, "params": option.params, "metrics": outcome.metrics}


def _best_seen(measured: Sequence[Evaluation], metrics: Sequence[Metric]) -> Json | None:
    """The best single measurement, which flatters a noisy option. Ties go to the lower option id."""
    feasible = [
        (one.option, one.outcome)
        for one in measured
        if one.phase == "evaluate" and one.outcome and one.outcome.feasible(metrics)
    ]
    if not feasible:
        return None
    primary = metrics[0]
    best = min(feasible, key=lambda pair: (-primary.sign * pair[1].metrics[primary.name], pair[0].id))
    return {**_shown(*best), "confirmed": False, "n": 1, "interval": None}


def _incumbent(measured: Sequence[Evaluation], metrics: Sequence[Metric]) -> Json | None:
    """The best tree that has been kept, or else the starting one. No other candidate is ever the best."""
    for line in tips(measured, metrics):
        unconfirmed = {"confirmed": False, "n": line.extra["retest"]["n"], "interval": None}
        return {**_shown(line.option, retested(line)), **unconfirmed}
    return _best_seen([one for one in measured if one.round == 0], metrics)


def _confirmed(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> Json | None:
    """The winner by its final measurements alone, once they are all in."""
    confirming = [one for one in evaluations if one.phase == "confirm"]
    finalists, final, baseline = (
        [one for one in confirming if one.extra["role"] == role]
        for role in ("finalist", "winner", "baseline")
    )
    if not final or not all(one.outcome for one in confirming):
        return None
    winner = final[0].option
    result, values = _measure(final, metrics)
    chosen_on, _ = _measure([one for one in finalists if one.option.id == winner.id], metrics)
    interval = mean_interval(values)
    best = {
        **_shown(winner, result),
        "confirmed": len(values) == len(final) and result.feasible(metrics),
        "n": len(values),
        "interval": interval and list(interval),
        "cases": final[0].extra["cases"],
        "search_metrics": chosen_on.metrics,
    }
    if baseline:
        best["versus_baseline"] = _versus(winner, values, bool(best["confirmed"]), baseline, metrics)
    return best


def _measure(repeats: Sequence[Evaluation], metrics: Sequence[Metric]) -> tuple[Outcome, list[float]]:
    outcomes = [one.outcome for one in repeats if one.outcome]
    return average(outcomes, metrics), [o.metrics[metrics[0].name] for o in outcomes if o.status == "ok"]


def _versus(
    winner: Option,
    values: list[float],
    confirmed: bool,
    baseline: Sequence[Evaluation],
    metrics: Sequence[Metric],
) -> Json:
    """The gain over the baseline on the first metric, positive when the winner is better."""
    result, theirs = _measure(baseline, metrics)
    a, b = ([metrics[0].sign * value for value in side] for side in (values, theirs))
    interval = difference_interval(a, b)
    return {
        **_shown(baseline[0].option, result),
        "n": len(b),
        "meets_limits": result.feasible(metrics),
        "gain": mean(a) - mean(b) if a and b else None,
        "interval": interval and list(interval),
        "better": confirmed
        and winner.id != baseline[0].option.id
        and interval is not None
        and interval[0] > 0,
    }


def _result_digest(evaluations: Sequence[Evaluation], metrics: Sequence[Metric], verdict: Json) -> str:
    """Picks, statuses, metrics and verdict. No name of a column is in it, and no sign of reuse."""
    lines = sorted(
        (
            one.phase,
            one.replicate or 0,
            one.round or 0,
            one.arm or "",
            one.option.id,
            one.outcome.status,
            [one.outcome.metrics[metric.name] for metric in metrics if one.outcome.metrics],
        )
        for one in evaluations
        if one.outcome
    )
    decisions = [one.extra["decision"] for one in evaluations if "candidate" in one.extra]
    return digest(encode([lines, verdict["result"], verdict["comparisons"], *decisions]))
