"""A forecast's three quantiles as a distribution: two half normals that meet at p50."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.gp.warp import Warp

Numbers = NDArray[np.float64]
Rows = NDArray[np.intp]

_DECILE = 1.2815515655446004
_PEAK = 0.3989422804014327
_NARROWEST = 1e-9
# A normal tail soon rounds to zero. This faint, slow one keeps even hopeless options in order.
_TAIL = 1e-30


@dataclass(frozen=True, eq=False)
class Scale:
    """Each metric as a score on which more is better.

    Three quantiles say nothing of the tails. In a skewed metric's own units, an option between "bad" and
    "ordinary" has a vast spread and would look like a fine long shot. On the evidence's scores it does not.
    """

    signs: Numbers
    warps: Sequence[Warp]

    @classmethod
    def of(cls, measured: Numbers, quantiles: Numbers, metrics: Sequence[Metric]) -> Self:
        """A metric whose `measured` values do not differ is scaled by the forecast's range instead."""
        signs = np.array([metric.sign for metric in metrics], dtype=np.float64)
        warps = []
        for index, values in enumerate(measured.T):
            if not len(values) or values.min() == values.max():
                values = np.array([quantiles[:, index].min(), quantiles[:, index].max()])
            warps.append(Warp.fit(values * signs[index]))
        return cls(signs, warps)

    def __call__(self, values: Numbers) -> Numbers:
        """`values` has a column for each metric."""
        columns = zip(self.warps, (values * self.signs).T, strict=True)
        return np.column_stack([warp.to_scores(column) for warp, column in columns])

    def stretch(self, low: Numbers, high: Numbers) -> Numbers:
        """For each box of scores, its volume in the metrics' own units over its volume in scores."""
        ratios = np.ones(len(low))
        for warp, start, end in zip(self.warps, low.T, np.maximum(high, low + 1e-6).T, strict=True):
            plain = replace(warp, unit=1 / float(warp.values[-1] - warp.values[0]))
            ratios *= np.maximum((plain.to_values(end) - plain.to_values(start)) / (end - start), 1e-9)
        return ratios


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
        near = np.minimum(np.abs(lead) / spread, 30)
        tail = _PEAK * np.exp(-(near**2) / 2) - near * ndtr(-near)
        faint = _TAIL / (1 + np.maximum(-lead, 0))
        excess: Numbers = spread * tail + np.where(lead > 0, lead + (up - down) * _PEAK, 0) + faint
        return excess

    def chance_within(self, metric: int, low: float, high: float) -> Numbers:
        middle, down, up = self.middle[:, metric], self.down[:, metric], self.up[:, metric]
        # A forecast that sits exactly on a limit, with no spread, meets it.
        start, end = ((bar - middle) / np.where(bar < middle, down, up) for bar in (low - 1e-6, high + 1e-6))
        chance = np.where(start > 0, ndtr(-start) - ndtr(-end), ndtr(end) - ndtr(start))
        faint: Numbers = _TAIL**2 / (1 + np.maximum(np.maximum(low - middle, middle - high), 0)) ** 8
        return faint + chance
