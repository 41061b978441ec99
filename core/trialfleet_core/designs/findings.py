"""The parts of a conclusion that designs share: rankings, the best option and the Pareto set."""

from collections.abc import Sequence

import numpy as np

from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation, average, by_option
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option
from trialfleet_core.stats.pareto import pareto_rows
from trialfleet_core.study.spec import Metric


def ranked(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[Option]:
    """Options that ever succeeded, best first: by limits, then share of successes, then mean."""

    def rank_key(outcomes: Sequence[Outcome]) -> tuple[int, float, float]:
        grade, value = average(outcomes, metrics).standing(metrics)
        return grade, sum(outcome.status == "ok" for outcome in outcomes) / len(outcomes), value

    keyed = [(rank_key(outcomes), option) for option, outcomes in by_option(evaluations)]
    return [option for found, option in sorted(keyed, key=lambda pair: pair[0], reverse=True) if found[0]]


def pareto_set(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[tuple[Option, Outcome]]:
    """Options of the search, with their mean outcomes, that meet every limit and that none dominates."""
    search = [one for one in evaluations if one.phase == "evaluate"]
    means = [(option, average(outcomes, metrics)) for option, outcomes in by_option(search)]
    feasible = [pair for pair in means if pair[1].feasible(metrics)]
    points = np.array([[m.sign * outcome.metrics[m.name] for m in metrics] for _, outcome in feasible])
    members = [feasible[row] for row in sorted(pareto_rows(points))] if feasible else []
    return sorted(members, key=lambda member: member[1].standing(metrics), reverse=True)


def shown(option: Option, outcome: Outcome) -> Json:
    return {"option": option.id, "params": option.params, "metrics": outcome.metrics}


def best_seen(measured: Sequence[Evaluation], metrics: Sequence[Metric]) -> Json | None:
    """The best single measurement, which is probably too good if there is noise. Ties go by option id."""
    feasible = [
        (one.option, one.outcome)
        for one in measured
        if one.phase == "evaluate" and one.outcome and one.outcome.feasible(metrics)
    ]
    if not feasible:
        return None
    primary = metrics[0]
    best = min(feasible, key=lambda pair: (-primary.sign * pair[1].metrics[primary.name], pair[0].id))
    return {**shown(*best), "confirmed": False, "n": 1, "interval": None}


def outcome_lines(evaluations: Sequence[Evaluation], metrics: Sequence[Metric]) -> Sequence[object]:
    """Picks, statuses and metrics, for the result digest. They depend on no column name and no reuse."""
    return sorted(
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
