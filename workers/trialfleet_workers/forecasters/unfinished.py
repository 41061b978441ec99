"""Stand-in results for pruned and running evaluations, for the built-in forecaster and allocator."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.protocol.evidence import by_id
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.steps import STEP
from trialfleet_core.study.spec import Metric
from trialfleet_workers.plugins.interfaces import AllocateRequest, ForecastRequest

Request = TypeVar("Request", ForecastRequest, AllocateRequest)


class StandIn(Outcome):
    """A success with the first metric alone, which was estimated and not measured."""


def with_stand_ins(request: Request) -> Request:
    """The request with each unfinished evaluation in its evidence, as a `StandIn`."""
    if not request.unfinished:
        return request
    return replace(request, evidence=by_id([*request.evidence, *_stand_ins(request)]), unfinished=())


def _stand_ins(request: ForecastRequest | AllocateRequest) -> list[Observation]:
    """Each unfinished evaluation at its estimated result, or nothing if no value at all is known yet."""
    metric = request.metrics[0]
    finished = [one.outcome for one in request.evidence if metric.name in one.outcome.metrics]
    estimates = _estimates(finished, [one.outcome for one in request.unfinished], metric)
    known = [*estimates.values(), *(one.metrics[metric.name] for one in finished)]
    if not known:
        return []
    worst = min(known, key=metric.score)  # for those that have no last value, or one that was not finite
    return [
        Observation(one.option, StandIn("ok", {metric.name: estimates.get(index, worst)}))
        for index, one in enumerate(request.unfinished)
    ]


def _estimates(
    finished: Sequence[Outcome], unfinished: Sequence[Outcome], metric: Metric
) -> dict[int, float]:
    """The result that each of `unfinished` would have, by position, if its last value is a number.

    Higher rungs come first, so that their estimates serve as results for the lower ones.
    """
    went_on: dict[float, list[tuple[float, float]]] = defaultdict(list)
    stopped: dict[float, dict[int, float]] = defaultdict(dict)

    def learn_from(outcome: Outcome, result: float) -> None:
        for step in outcome.steps:
            if step[metric.name] is not None:
                went_on[step[STEP]].append((metric.score(step[metric.name]), metric.score(result)))

    for outcome in finished:
        learn_from(outcome, outcome.metrics[metric.name])
    for index, outcome in enumerate(unfinished):
        if outcome.steps and (last := outcome.steps[-1])[metric.name] is not None:
            stopped[last[STEP]][index] = last[metric.name]
    estimates = {}
    for rung, values in sorted(stopped.items(), reverse=True):
        gains = _gains(np.array([*map(metric.score, values.values())], np.float64), went_on[rung])
        for (index, value), gain in zip(values.items(), gains.tolist(), strict=True):
            estimates[index] = _better_by(value, gain, metric)
            learn_from(unfinished[index], estimates[index])
    return estimates


def _gains(scores: NDArray[np.float64], went_on: Sequence[tuple[float, float]]) -> NDArray[np.float64]:
    """What each of these scores at a rung would gain, given pairs of a score there and a final score.

    A score that equals the k-th best of those that went on is taken to end as their k-th best result.
    Below them all, the gain falls to nothing at the worst score, since an option that does not learn gains
    nothing. A loss, as from overfitting, does not fall.
    """
    if not went_on:
        return np.zeros(len(scores))
    at_rung, final = np.sort(np.array(went_on, np.float64), axis=0).T
    with np.errstate(over="ignore", invalid="ignore"):
        gains = final - at_rung
        if (worst := scores.min()) < at_rung[0]:
            at_rung, gains = np.append(worst, at_rung), np.append(min(gains[0], 0), gains)
        return np.asarray(np.interp(scores, at_rung, gains))


def _better_by(value: float, gain: float, metric: Metric) -> float:
    if metric.target is None:
        better = value + metric.sign * gain
    else:
        distance = value - metric.target
        better = metric.target + math.copysign(max(abs(distance) - gain, 0), distance)
    return better if math.isfinite(better) else value
