"""The region that no outcome dominates yet, as disjoint boxes. With one metric it is one box."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trialfleet_workers.allocators.outlook import Numbers, Outlook


@dataclass(frozen=True, eq=False)
class Frontier:
    """`low` and `high` have a row for each box. Past `most` boxes, the smallest are forgotten."""

    low: Numbers
    high: Numbers
    horizon: Numbers
    """About the best that can be hoped for in each metric. A box is sized by its part below this."""
    most: int

    @classmethod
    def above(cls, front: Numbers, reference: Numbers, ceiling: Numbers, horizon: Numbers, most: int) -> Self:
        frontier = cls(reference[None], ceiling[None], horizon, most)
        for point in front:
            frontier = frontier.after(point)
        return frontier

    def after(self, point: Numbers) -> Self:
        """What is left once `point` is reached. A box that it cuts leaves one slab for each metric."""
        cut = (point > self.low).all(axis=1)
        if not cut.any():
            return self
        lows, highs, rest = [self.low[~cut]], [self.high[~cut]], self.high[cut]
        for metric, value in enumerate(point):
            beyond = rest[:, metric] > value
            lows.append(self.low[cut][beyond])
            highs.append(rest[beyond])
            lows[-1][:, metric] = value
            rest[:, metric] = np.minimum(rest[:, metric], value)
        low, high = np.concatenate(lows), np.concatenate(highs)
        if len(low) > self.most:
            sizes = np.maximum(np.minimum(high, self.horizon) - low, 0).prod(axis=1)
            largest = np.argsort(-sizes, kind="stable")[: self.most]
            low, high = low[largest], high[largest]
        return type(self)(low, high, self.horizon, self.most)

    def gain(self, outlook: Outlook) -> Numbers:
        """Each option's expected gain in hypervolume, taking its metrics to be independent."""
        volumes = np.ones((len(outlook.middle), len(self.low)))
        for metric in range(self.low.shape[1]):
            bars, which = np.unique([self.low[:, metric], self.high[:, metric]], return_inverse=True)
            excess = np.zeros((len(volumes), len(bars)))
            finite = int(np.isfinite(bars).sum())
            excess[:, :finite] = outlook.excess(metric, bars[:finite])
            volumes *= np.maximum(excess[:, which[0]] - excess[:, which[1]], 0)
        gain: Numbers = volumes.sum(axis=1)
        return gain
