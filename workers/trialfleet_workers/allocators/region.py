"""The region of scores that no outcome dominates, as disjoint boxes. With one metric it is one box."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trialfleet_workers.allocators.distribution import Numbers, SplitNormal

Density = Callable[[Numbers, Numbers], Numbers]
"""The weight of a unit of volume in each box, given the boxes' low and high corners."""


@dataclass(frozen=True, eq=False)
class UndominatedRegion:
    """`low` and `high` have a row for each box. Only the largest `max_boxes` boxes are kept."""

    low: Numbers
    high: Numbers
    ideal: Numbers
    """An optimistic score for each metric. Unbounded boxes are cut off here when their size is needed."""
    max_boxes: int
    density: Density

    def without_dominated_by(self, point: Numbers) -> Self:
        """The region without the part that `point` dominates. A box may split into one for each metric."""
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
        if len(low) > self.max_boxes:
            sizes = np.maximum(np.minimum(high, self.ideal) - low, 0).prod(axis=1)
            largest = np.argsort(-sizes, kind="stable")[: self.max_boxes]
            low, high = low[largest], high[largest]
        return replace(self, low=low, high=high)

    def expected_gain(self, predicted: SplitNormal) -> Numbers:
        """Each option's expected gain in hypervolume, assuming that its metrics are independent."""
        volumes = np.ones((len(predicted.median), len(self.low)))
        for metric in range(self.low.shape[1]):
            edges = np.stack([self.low[:, metric], self.high[:, metric]])
            thresholds = np.unique(edges[np.isfinite(edges)])
            # The extra column stands for an infinite edge, which no option exceeds.
            expected_excess = np.zeros((len(volumes), len(thresholds) + 1))
            expected_excess[:, :-1] = predicted.expected_excess(metric, thresholds)
            lower, upper = np.searchsorted(thresholds, edges)
            volumes *= np.maximum(expected_excess[:, lower] - expected_excess[:, upper], 0)
        expected_gain: Numbers = volumes @ self.density(self.low, np.minimum(self.high, self.ideal))
        return expected_gain
