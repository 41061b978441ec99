"""The limits that a pick must meet and the best outcomes that it must improve on, as scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from trialfleet_core.stats.pareto import pareto_rows
from trialfleet_core.study.spec import Metric, objectives
from trialfleet_workers.allocators.distribution import Numbers, ScoreTransform, SplitNormal
from trialfleet_workers.allocators.region import Density, UndominatedRegion

# A gain at the knee of the front is a large share of a small volume. At full weight it would win every pick.
_KNEE_WEIGHT = 0.15
# The least distance, in scores, from a reference point to the front's best value of each metric.
_MIN_REFERENCE_DISTANCE = 0.5
# Where the optimum lies on a limit, the largest gains are just beyond it, and with the plain probability most
# picks break it. They would be wasted, and would rank below a control's. A power keeps them just inside.
_LIMIT_POWER = 4
_LEAST_CHANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Incumbents:
    transform: ScoreTransform
    floor: Numbers
    ceiling: Numbers
    """The limits of every metric. The fields below have a column for each objective only."""
    top: Numbers
    """The highest score that counts as a gain."""
    points: Numbers
    front: Numbers
    """The Pareto set of the points that meet every limit."""
    ideal: Numbers
    typical: Numbers
    """The median of the options' p50s. The evidence's median would drift upwards as the search improves."""

    @classmethod
    def of(
        cls, metrics: Sequence[Metric], measured: Numbers, predicted: SplitNormal, transform: ScoreTransform
    ) -> Self:
        """If nothing has been measured yet, the forecast medians are used as the outcomes.

        A metric that is unknown in an outcome counts as typical, but never as meeting a limit.
        """
        limits = transform(np.array([[one.at_least, one.at_most] for one in metrics], np.float64).T)
        floor, ceiling = np.where(transform.signs > 0, limits, limits[::-1])
        floor, ceiling = np.fmax(floor, -np.inf), np.fmin(ceiling, np.inf)  # an absent limit is NaN
        points = transform(measured) if len(measured) else predicted.median
        unlimited = np.isinf(floor) & np.isinf(ceiling)
        meets_limits = (unlimited | ((points >= floor) & (points <= ceiling))).all(axis=1)
        aims, predicted = objectives(metrics), predicted.of_objectives(metrics)
        has_target = np.array([metric.target is not None for metric in aims])
        points, typical = points[:, : len(aims)], np.median(predicted.median, axis=0)
        points = np.where(np.isnan(points), typical, np.where(has_target, -np.abs(points), points))
        feasible = points[meets_limits]
        front = np.unique(feasible[pareto_rows(feasible)], axis=0)
        ideal = np.vstack([points, predicted.median + 2 * predicted.upper_std]).max(axis=0)
        ideal = np.where(has_target, 0, ideal)
        top = np.where(has_target, np.inf, ceiling[: len(aims)])
        return cls(transform, floor, ceiling, top, points, front, ideal, typical)

    def chance(self, predicted: SplitNormal) -> Numbers:
        """Each option's probability of meeting every limit, to a power if the metric is no objective."""
        chance = np.ones(len(predicted.median))
        for metric in np.flatnonzero(np.isfinite(self.floor) | np.isfinite(self.ceiling)).tolist():
            within = predicted.chance_within(metric, self.floor[metric], self.ceiling[metric])
            chance *= within
            if metric >= len(self.top):
                chance *= np.maximum(within, _LEAST_CHANCE) ** (_LIMIT_POWER - 1)
        return chance

    def regions(self, points: int, boxes: int) -> list[UndominatedRegion]:
        """Regions whose expected gains are summed. Each uses at most `points` points and `boxes` boxes.

        A study names no hypervolume reference point, and any single choice neglects part of the front. So
        there are two: the worst values, which reward the extremes, and typical ones, which reward the knee.
        """
        if not len(self.front):
            # Nothing meets the limits yet. A distant reference point lets the chance of meeting them decide.
            far = np.minimum(self.points.min(axis=0), self.top) - 10
            return [UndominatedRegion(far[None], self.top[None], self.ideal, boxes, _uniform_density)]
        best, nadir = self.front.max(axis=0), self.front.min(axis=0)
        worst = np.minimum(self.points.min(axis=0), nadir - 0.1 * (self.ideal - nadir) - 1e-6)
        references: list[tuple[Numbers, Density]]
        if len(best) == 1:
            references = [(worst, _uniform_density)]
        else:
            typical, volume_ratio = (
                np.minimum(self.typical, best - _MIN_REFERENCE_DISTANCE),
                self.transform.volume_ratio,
            )
            weight = _KNEE_WEIGHT / float(
                volume_ratio(typical[None], best[None])[0] * (best - typical).prod()
            )
            references = [
                (worst, volume_ratio),
                (typical, lambda low, high: weight * volume_ratio(low, high)),
            ]
        evenly = np.linspace(0, len(self.front) - 1, min(points, len(self.front))).round().astype(np.intp)
        whole = [
            UndominatedRegion(low[None], self.top[None], self.ideal, boxes, density)
            for low, density in references
        ]
        return [
            reduce(UndominatedRegion.without_dominated_by, self.front[evenly], region) for region in whole
        ]


def _uniform_density(low: Numbers, high: Numbers) -> Numbers:
    return np.ones(len(low))
