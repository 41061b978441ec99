"""The parts of a conclusion that designs share: rankings, the best option and the Pareto set."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import get_args

import numpy as np

from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation, average, by_option
from trialfleet_core.protocol.outcomes import Outcome, Status
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.space.options import Option
from trialfleet_core.stats.pareto import pareto_rows
from trialfleet_core.study.spec import Metric, objectives


def counts(measured: Sequence[Evaluation]) -> Json:
    statuses = Counter(one.outcome.status for one in measured if one.outcome)
    return {
        "evaluations": len(measured),
        "outcomes": {status: statuses[status] for status in get_args(Status)},
        "evaluations_inherited": sum(one.inherited_from is not None for one in measured),
    }


def ranked(evaluations: Sequence[Evaluation], plan: Plan) -> list[Option]:
    """Options that ever succeeded, best first: by limits, then share of successes, then mean."""

    def rank_key(outcomes: Sequence[Outcome]) -> tuple[float, ...]:
        mean = average(outcomes, plan.metrics)
        grade, value = mean.standing(plan.metrics)
        successes = sum(outcome.status == "ok" for outcome in outcomes) / len(outcomes)
        return grade, successes, value, *tie_breakers(mean, plan)

    keyed = [(rank_key(outcomes), option) for option, outcomes in by_option(evaluations)]
    return [option for found, option in sorted(keyed, key=lambda pair: pair[0], reverse=True) if found[0]]


def tie_breakers(outcome: Outcome, plan: Plan) -> list[float]:
    """The scores of the objectives after the first."""
    others = objectives(plan.metrics)[1:] if plan.rules.break_ties else ()
    return [m.score(outcome.metrics[m.name]) if m.name in outcome.metrics else -math.inf for m in others]


def count_ties(
    best: Option, value: float | None, measured: Iterable[tuple[Option, Outcome]], plan: Plan
) -> Json:
    """The field that says how many other options are as good as this `value` of the first metric."""
    first = plan.metrics[0]
    score = None if value is None else first.score(value)
    tied = {
        one.id
        for one, outcome in measured
        if outcome.feasible(plan.metrics) and first.score(outcome.metrics[first.name]) == score
    }
    return {"ties": len(tied - {best.id})} if plan.rules.break_ties else {}


def pareto_set(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[tuple[Option, Outcome]]:
    """Options of the search, with their mean outcomes, that meet every limit and that none dominates."""
    search = [one for one in evaluations if one.phase == "evaluate"]
    means = [(option, average(outcomes, metrics)) for option, outcomes in by_option(search)]
    aims = objectives(metrics)
    feasible = [pair for pair in means if pair[1].feasible(metrics) and pair[1].is_complete(aims)]
    points = np.array([[m.score(outcome.metrics[m.name]) for m in aims] for _, outcome in feasible])
    members = [feasible[row] for row in sorted(pareto_rows(points))] if feasible else []
    return sorted(members, key=lambda member: member[1].standing(metrics), reverse=True)


def shown(option: Option, outcome: Outcome) -> Json:
    return {"option": option.id, "params": option.params, "metrics": outcome.metrics}


def best_seen(measured: Sequence[Evaluation], plan: Plan) -> Json | None:
    """The best single measurement, which is probably too good if there is noise."""
    feasible = [
        (one.option, one.outcome)
        for one in measured
        if one.phase == "evaluate" and one.outcome and one.outcome.feasible(plan.metrics)
    ]
    if not feasible:
        return None
    first = plan.metrics[0]
    scores = [first.score(outcome.metrics[first.name]) for _, outcome in feasible]
    highest = max(scores)
    top = [pair for pair, score in zip(feasible, scores, strict=True) if score == highest]
    top.sort(key=lambda pair: pair[0].id)  # the lowest id wins a complete tie
    option, outcome = max(top, key=lambda pair: tie_breakers(pair[1], plan))
    ties = count_ties(option, outcome.metrics[first.name], top, plan)
    return {**shown(option, outcome), "confirmed": False, "n": 1, "interval": None, **ties}


def outcome_lines(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> Sequence[object]:
    """Picks, statuses and metrics, for the result digest. They depend on no column name and no reuse."""
    lines = (
        (
            one.phase,
            one.replicate or 0,
            one.round or 0,
            one.arm or "",
            one.option.id,
            one.outcome.status,
            [one.outcome.metrics.get(metric.name) for metric in metrics if one.outcome.metrics],
        )
        for one in evaluations
        if one.outcome
    )
    return sorted(
        lines, key=lambda line: (*line[:-1], [-math.inf if value is None else value for value in line[-1]])
    )
