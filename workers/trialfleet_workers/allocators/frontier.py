"""The region that no outcome dominates yet, as disjoint boxes. With one metric it is one box."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trialfleet_workers.allocators.outlook import Numbers, Outlook

Density = Callable[[Numbers, Numbers], Numbers]
"""What a unit of volume is worth in each box, given their low and high corners."""


@dataclass(frozen=True, eq=False)
class Frontier:
    """`low` and `high` have a row for each box. Past `most` boxes, the smallest are forgotten."""

    low: Numbers
    high: Numbers
    horizon: Numbers
    """About the best that can be hoped for in each metric. A box is sized by its part below this."""
    most: int
    density: Density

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
        return replace(self, low=low, high=high)

    def gain(self, outlook: Outlook) -> Numbers:
        """Each option's expected gain in hypervolume, taking its metrics to be independent."""
        volumes = np.ones((len(outlook.middle), len(self.low)))
        for metric in range(self.low.shape[1]):
            edges = np.stack([self.low[:, metric], self.high[:, metric]])
            bars = np.unique(edges[np.isfinite(edges)])
            excess = np.zeros((len(volumes), len(bars) + 1))  # nothing clears an endless edge
            excess[:, :-1] = outlook.excess(metric, bars)
            lower, upper = np.searchsorted(bars, edges)
            volumes *= np.maximum(excess[:, lower] - excess[:, upper], 0)
        gain: Numbers = volumes @ self.density(self.low, np.minimum(self.high, self.horizon))
        return gain
