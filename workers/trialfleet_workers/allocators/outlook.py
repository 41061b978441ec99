"""A forecast's three quantiles as a distribution: two half normals that meet at p50."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from trialfleet_core.study import Metric

Numbers = NDArray[np.float64]
Rows = NDArray[np.intp]

_DECILE = 1.2815515655446004
_PEAK = 0.3989422804014327
_NARROWEST = 1e-9
# A normal tail soon rounds to zero. This faint, slow one keeps even hopeless options in order.
_TAIL = 1e-30


@dataclass(frozen=True, eq=False)
class Scale:
    """For each metric, a rising or falling line that makes more better and typical sizes about 1."""

    signs: Numbers
    centres: Numbers
    units: Numbers

    @classmethod
    def of(cls, quantiles: Numbers, metrics: Sequence[Metric]) -> Self:
        # Quartered, so that no difference overflows.
        centres = quantiles[0, :, 1] / 4
        spread = np.abs(quantiles / 4 - centres[:, None]).max(axis=(0, 2))
        units = np.where(spread > 0, spread, np.where(centres != 0, np.abs(centres), 1.0))
        return cls(np.array([metric.sign for metric in metrics], dtype=np.float64), centres, units)

    def __call__(self, values: Numbers) -> Numbers:
        """`values` has metrics along its last axis."""
        with np.errstate(over="ignore"):
            return np.clip((values / 4 - self.centres) / self.units * self.signs, -1e8, 1e8)


@dataclass(frozen=True, eq=False)
class Outlook:
    """Each array has a row for each option and a column for each metric. More is better."""

    middle: Numbers
    down: Numbers
    up: Numbers

    @classmethod
    def of(cls, quantiles: Numbers, scale: Scale) -> Self:
        first, middle, last = (scale(quantiles[:, :, index]) for index in range(3))
        down, up = middle - np.minimum(first, last), np.maximum(first, last) - middle
        return cls(middle, down / _DECILE + _NARROWEST, up / _DECILE + _NARROWEST)

    def take(self, rows: Rows) -> Self:
        return type(self)(self.middle[rows], self.down[rows], self.up[rows])

    def widened(self, factor: Numbers | float) -> Self:
        return replace(self, down=self.down * factor + _NARROWEST, up=self.up * factor + _NARROWEST)

    def excess(self, metric: int, bars: Numbers) -> Numbers:
        """For each option and each bar, the expected amount by which the metric clears the bar."""
        lead = self.middle[:, metric, None] - bars
        down, up = self.down[:, metric, None], self.up[:, metric, None]
        spread = np.where(lead > 0, down, up)
        distance = np.abs(lead) / spread
        near = np.minimum(distance, 30)
        tail = _PEAK * np.exp(-(near**2) / 2) - near * ndtr(-near) + _TAIL / (1 + distance)
        excess: Numbers = spread * tail + np.where(lead > 0, lead + (up - down) * _PEAK, 0)
        return excess

    def chance_within(self, metric: int, low: float, high: float) -> Numbers:
        middle, down, up = self.middle[:, metric], self.down[:, metric], self.up[:, metric]
        # A forecast that sits exactly on a limit, with no spread, meets it.
        start, end = ((bar - middle) / np.where(bar < middle, down, up) for bar in (low - 1e-7, high + 1e-7))
        chance = np.where(start > 0, ndtr(-start) - ndtr(-end), ndtr(end) - ndtr(start))
        faint: Numbers = _TAIL / (1 + np.maximum(np.maximum(start, -end), 0)) ** 4
        return faint + chance
