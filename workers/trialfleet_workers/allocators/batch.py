"""Greedy batch selection: each pick maximises expected gain, assuming that earlier picks score their p50.

A pick narrows the forecasts of similar options, and so lowers their expected gain. So does a pending pick.
It has no forecast, so unlike a pick of this batch it does not raise the score that others must beat.
"""

from collections.abc import Sequence

import numpy as np

from trialfleet_core.space.options import Column, Option
from trialfleet_workers.allocators.distribution import Numbers, Rows, ScoreTransform, SplitNormal
from trialfleet_workers.allocators.incumbents import Incumbents
from trialfleet_workers.allocators.region import UndominatedRegion
from trialfleet_workers.allocators.variance import PosteriorVariance
from trialfleet_workers.forecasters.evidence import metric_table
from trialfleet_workers.forecasters.unfinished import with_stand_ins
from trialfleet_workers.plugins.interfaces import AllocateRequest

MAX_CONDITIONED = 24
"""Only this many picks of a batch change the scores of the remaining options, which bounds the cost."""
MAX_PENDING = 256
"""Only the last this many pending picks are taken into account, which bounds the cost."""
MAX_FRONT = 64
MAX_BOXES = 256
_MAX_EDGES = 1024
_GREEDY_POOL = 256
_POOL_PER_PENDING = 8
_SCREENED = 4096
_MAX_OBSERVED = 128
_SPREAD_FACTOR = 1.2
_MEDIAN_BONUS = 0.3


class Ranker:
    """Ranks the rows of one request. `by_key` is every row in tie-break order, which every sort preserves."""

    def __init__(self, request: AllocateRequest, by_key: Rows) -> None:
        request = with_stand_ins(request)
        self._request, self._by_key = request, by_key
        self._measured = measured = metric_table(request.evidence, request.metrics)
        quantiles = request.forecast.quantiles[by_key]
        transform = ScoreTransform.of(measured, quantiles, request.metrics)
        predicted = SplitNormal.of(quantiles, transform)
        self._predicted = predicted.of_objectives(request.metrics)
        self._incumbents = incumbents = Incumbents.of(request.metrics, measured, predicted, transform)
        self._chance = (request.forecast.success[by_key] + 1e-100) * incumbents.chance(predicted)
        self._regions = incumbents.regions(MAX_FRONT, min(MAX_BOXES, _MAX_EDGES // len(incumbents.top)))

    def ranking(self, risk: float, diversity: float) -> Rows:
        """Every row: the batch in the order of picking, and then the rest, best first."""
        request, by_key, chance = self._request, self._by_key, self._chance
        predicted = self._predicted.widened(risk * _spread_factors(self._predicted, request.options.columns))
        ranked = _ranked(predicted, chance, self._incumbents, self._regions)
        if diversity and (request.pending or request.batch > 1) and request.batch <= _GREEDY_POOL:
            pending = request.pending[-MAX_PENDING:]
            pool = np.sort(ranked[: _GREEDY_POOL + request.batch + _POOL_PER_PENDING * len(pending)])
            options = request.options.take(by_key[pool])
            variance = PosteriorVariance(options, _best_observed(request, self._measured), pending, diversity)
            order = _pick_greedily(predicted.take(pool), chance[pool], self._regions, variance, request.batch)
            ranked[: len(pool)] = pool[order]
        return by_key[ranked]


def _spread_factors(predicted: SplitNormal, columns: Sequence[Column]) -> Numbers:
    """Multipliers for each forecast's spread, which are larger for options with a better median.

    A new best usually comes from an option that was expected to be good. Without this bonus, the corners
    of a numeric space, where a model is least certain, are picked round after round. The bonus fades in a
    categorical space, where an untried level with a modest median is worth evaluating.
    """
    varied = [column for column in columns if column.range or len(column.levels) > 1]
    unordered = sum(column.kind != "number" and len(column.levels) > 2 for column in varied)
    bonus = _MEDIAN_BONUS * max(0.0, 1 - 2 * unordered / len(varied))
    return _SPREAD_FACTOR * np.exp(bonus * (np.clip(predicted.median, -2, 1.5) - 1))


def _score(regions: Sequence[UndominatedRegion], predicted: SplitNormal, chance: Numbers) -> Numbers:
    score: Numbers = (sum(region.expected_gain(predicted) for region in regions) + 1e-120) * chance
    return score


def _ranked(
    predicted: SplitNormal, chance: Numbers, incumbents: Incumbents, regions: Sequence[UndominatedRegion]
) -> Rows:
    """Every row, best first. With very many, coarse regions select the rows that are scored exactly."""
    if len(chance) <= _SCREENED or len(regions) == 1:
        return np.argsort(-_score(regions, predicted, chance), kind="stable")
    ranked = np.argsort(-_score(incumbents.regions(4, 8), predicted, chance), kind="stable")
    top = np.sort(ranked[:_SCREENED])
    ranked[:_SCREENED] = top[np.argsort(-_score(regions, predicted.take(top), chance[top]), kind="stable")]
    return ranked


def _pick_greedily(
    predicted: SplitNormal,
    chance: Numbers,
    regions: Sequence[UndominatedRegion],
    variance: PosteriorVariance,
    batch: int,
) -> Rows:
    """Every row of the pool, in the order in which it is picked."""

    def narrowed() -> SplitNormal:
        return predicted.widened(np.sqrt(variance.remaining())[:, None])

    picks: list[int] = []
    scores = _score(regions, narrowed() if variance.has_pending else predicted, chance)
    for _ in range(min(batch - 1, MAX_CONDITIONED)):
        picks.append(row := int(scores.argmax()))
        if chance[row] > 0.5:
            regions = [region.without_dominated_by(predicted.median[row]) for region in regions]
        variance.add_pick(row)
        scores = _score(regions, narrowed(), chance)
        scores[picks] = -1
    rest = np.argsort(-scores, kind="stable")[: len(scores) - len(picks)]
    return np.concatenate([np.array(picks, np.intp), rest])


def _best_observed(request: AllocateRequest, measured: Numbers) -> Sequence[Option]:
    """The evidence's options, or if they are many the best by `Outcome.standing`, computed here on arrays."""
    evidence, metrics = request.evidence, request.metrics
    if len(evidence) <= _MAX_OBSERVED:
        return [one.option for one in evidence]
    at_least, at_most = np.array([[one.at_least, one.at_most] for one in metrics], np.float64).T
    limited = ~(np.isnan(at_least) & np.isnan(at_most))  # an absent limit is NaN
    breaks_limit = ((measured < at_least) | (measured > at_most) | (limited & np.isnan(measured))).any(axis=1)
    has_first = ~np.isnan(measured[:, 0])
    rows = np.flatnonzero([one.outcome.status == "ok" for one in evidence])[has_first]
    tier, value = np.zeros((2, len(evidence)))
    first, target = measured[has_first, 0], metrics[0].target
    tier[rows] = 2 - breaks_limit[has_first]
    value[rows] = metrics[0].sign * (first if target is None else np.abs(first - target))
    return [evidence[row].option for row in np.lexsort((value, tier))[-_MAX_OBSERVED:].tolist()]
