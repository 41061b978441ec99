"""What a batch has to meet and to beat, on the outlook's scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from trialfleet_core.stats.pareto import pareto_rows
from trialfleet_core.study.spec import Metric
from trialfleet_workers.allocators.frontier import Density, Frontier
from trialfleet_workers.allocators.outlook import Numbers, Outlook, Scale

# Gains at the knee are large shares of a small volume, and at full weight would take every pick.
_KNEE_WEIGHT = 0.15
_LEAST_DEPTH = 0.5  # in scores, from a reference point to the best of the front


@dataclass(frozen=True, eq=False)
class Goal:
    scale: Scale
    floor: Numbers
    ceiling: Numbers
    points: Numbers
    front: Numbers
    """The Pareto set of the points that meet every limit."""
    horizon: Numbers
    typical: Numbers
    """The median of the options' p50s. The evidence's median would follow the search."""

    @classmethod
    def of(cls, metrics: Sequence[Metric], measured: Numbers, outlook: Outlook, scale: Scale) -> Self:
        """Without a measurement, the p50s stand in for the evidence."""
        limits = scale(np.array([[one.at_least, one.at_most] for one in metrics], np.float64).T)
        floor, ceiling = np.where(scale.signs > 0, limits, limits[::-1])
        floor, ceiling = np.fmax(floor, -np.inf), np.fmin(ceiling, np.inf)  # no limit is NaN
        points = scale(measured) if len(measured) else outlook.middle
        feasible = points[((points >= floor) & (points <= ceiling)).all(axis=1)]
        front = np.unique(feasible[pareto_rows(feasible)], axis=0)
        horizon = np.vstack([points, outlook.middle + 2 * outlook.up]).max(axis=0)
        return cls(scale, floor, ceiling, points, front, horizon, np.median(outlook.middle, axis=0))

    def chance(self, outlook: Outlook) -> Numbers:
        """Of meeting every limit."""
        chance = np.ones(len(outlook.middle))
        for metric in np.flatnonzero(np.isfinite(self.floor) | np.isfinite(self.ceiling)).tolist():
            chance *= outlook.chance_within(metric, self.floor[metric], self.ceiling[metric])
        return chance

    def frontiers(self, points: int, boxes: int) -> list[Frontier]:
        """Frontiers whose gains add up, each from at most `points` of the front, in at most `boxes` boxes.

        A study names no reference point, and any one choice neglects part of the front. From the worst
        values the extremes count, and from a typical option's the knee does.
        """
        if not len(self.front):
            # Any option that meets the limits is progress, so their chance should decide.
            far = np.minimum(self.points.min(axis=0), self.ceiling) - 10
            return [Frontier(far[None], self.ceiling[None], self.horizon, boxes, _even)]
        best, nadir = self.front.max(axis=0), self.front.min(axis=0)
        worst = np.minimum(self.points.min(axis=0), nadir - 0.1 * (self.horizon - nadir) - 1e-6)
        views: list[tuple[Numbers, Density]]
        if len(best) == 1:
            views = [(worst, _even)]
        else:
            typical, stretch = np.minimum(self.typical, best - _LEAST_DEPTH), self.scale.stretch
            weight = _KNEE_WEIGHT / float(stretch(typical[None], best[None])[0] * (best - typical).prod())
            views = [(worst, stretch), (typical, lambda low, high: weight * stretch(low, high))]
        evenly = np.linspace(0, len(self.front) - 1, min(points, len(self.front))).round().astype(np.intp)
        whole = [Frontier(low[None], self.ceiling[None], self.horizon, boxes, worth) for low, worth in views]
        return [reduce(Frontier.after, self.front[evenly], frontier) for frontier in whole]


def _even(low: Numbers, high: Numbers) -> Numbers:
    return np.ones(len(low))
