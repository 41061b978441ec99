"""Stand-in results for pruned and running evaluations, for the built-in forecaster and allocator."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import TypeVar

from trialfleet_core.protocol.evidence import by_id
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.steps import STEP
from trialfleet_core.study.spec import Metric
from trialfleet_workers.plugins.interfaces import AllocateRequest, ForecastRequest

Request = TypeVar("Request", ForecastRequest, AllocateRequest)


def with_stand_ins(request: Request) -> Request:
    """The request with each unfinished evaluation in its evidence, as a success that has the first metric."""
    if not request.unfinished:
        return request
    return replace(request, evidence=by_id([*request.evidence, *_stand_ins(request)]), unfinished=())


def _stand_ins(request: ForecastRequest | AllocateRequest) -> list[Observation]:
    """Each unfinished evaluation at its last value, or nothing if no value at all is known yet.

    It is not credited with the gain that others made afterwards: they were the better ones, and an option
    that would be pruned again gives no result, however well it might have ended. If others got worse
    afterwards, as they do by overfitting, it is charged their median loss.
    """
    metric = request.metrics[0]
    losses = _later_losses(request.evidence, metric)
    values = {
        index: _worse_by(step[metric.name], losses.get(step[STEP], 0), metric)
        for index, one in enumerate(request.unfinished)
        for step in one.outcome.steps[-1:]
        if step[metric.name] is not None
    }
    measured = (one.outcome.metrics for one in request.evidence)
    known = [*values.values(), *(metrics[metric.name] for metrics in measured if metric.name in metrics)]
    if not known:
        return []
    worst = min(known, key=metric.score)  # for those that have no last value, or one that was not finite
    return [
        Observation(one.option, Outcome("ok", {metric.name: values.get(index, worst)}))
        for index, one in enumerate(request.unfinished)
    ]


def _later_losses(evidence: Sequence[Observation], metric: Metric) -> dict[float, float]:
    """For each rung, the median by which finished evaluations ended worse than they were there, or 0."""
    losses = defaultdict(list)
    for outcome in (one.outcome for one in evidence if metric.name in one.outcome.metrics):
        final = metric.score(outcome.metrics[metric.name])
        for step in outcome.steps:
            if step[metric.name] is not None:
                losses[step[STEP]].append(metric.score(step[metric.name]) - final)
    return {rung: max(median(found), 0) for rung, found in losses.items()}


def _worse_by(value: float, loss: float, metric: Metric) -> float:
    direction = -metric.sign if metric.target is None else 1 if value >= metric.target else -1
    worse = value + direction * loss
    return worse if math.isfinite(worse) else value
