"""A forecast's three quantiles as a split normal distribution: two half normals that meet at p50."""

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

_Z_90 = 1.2815515655446004
_DENSITY_AT_ZERO = 0.3989422804014327
_MIN_STD = 1e-9
# A normal tail underflows to zero. Adding a tiny, slowly falling term keeps very poor options in order.
_TAIL_FLOOR = 1e-30


@dataclass(frozen=True, eq=False)
class ScoreTransform:
    """Converts each metric's values to normalised scores, on which more is better.

    Three quantiles say nothing about the tails. In a skewed metric's own units, a forecast that runs from
    very bad to ordinary has a huge spread, and so a large expected improvement. As scores it does not.
    """

    signs: Numbers
    warps: Sequence[Warp]

    @classmethod
    def of(cls, measured: Numbers, quantiles: Numbers, metrics: Sequence[Metric]) -> Self:
        """A metric whose known `measured` values do not differ is scaled by the forecast's range instead."""
        signs = np.array([metric.sign for metric in metrics], dtype=np.float64)
        warps = []
        for index, column in enumerate(measured.T):
            values = column[~np.isnan(column)]
            if not len(values) or values.min() == values.max():
                values = np.array([quantiles[:, index].min(), quantiles[:, index].max()])
            warps.append(Warp.fit(values * signs[index]))
        return cls(signs, warps)

    def __call__(self, values: Numbers) -> Numbers:
        """`values` has a column for each metric."""
        columns = zip(self.warps, (values * self.signs).T, strict=True)
        return np.column_stack([warp.to_scores(column) for warp, column in columns])

    def volume_ratio(self, low: Numbers, high: Numbers) -> Numbers:
        """For each box of scores, its volume in the metrics' own units over its volume in scores."""
        ratios = np.ones(len(low))
        for warp, start, end in zip(self.warps, low.T, np.maximum(high, low + 1e-6).T, strict=True):
            plain = replace(warp, unit=1 / float(warp.values[-1] - warp.values[0]))
            ratios *= np.maximum((plain.to_values(end) - plain.to_values(start)) / (end - start), 1e-9)
        return ratios


@dataclass(frozen=True, eq=False)
class SplitNormal:
    """Each array has a row for each option and a column for each metric. More is better."""

    median: Numbers
    lower_std: Numbers
    upper_std: Numbers

    @classmethod
    def of(cls, quantiles: Numbers, transform: ScoreTransform) -> Self:
        first, median, last = (transform(quantiles[:, :, index]) for index in range(3))
        lower_std, upper_std = median - np.minimum(first, last), np.maximum(first, last) - median
        return cls(median, lower_std / _Z_90 + _MIN_STD, upper_std / _Z_90 + _MIN_STD)

    def take(self, rows: Rows) -> Self:
        return type(self)(self.median[rows], self.lower_std[rows], self.upper_std[rows])

    def widened(self, factor: Numbers | float) -> Self:
        return replace(
            self, lower_std=self.lower_std * factor + _MIN_STD, upper_std=self.upper_std * factor + _MIN_STD
        )

    def expected_excess(self, metric: int, thresholds: Numbers) -> Numbers:
        """For each option and threshold, the expected amount by which the metric exceeds the threshold."""
        lead = self.median[:, metric, None] - thresholds
        lower_std, upper_std = self.lower_std[:, metric, None], self.upper_std[:, metric, None]
        spread = np.where(lead > 0, lower_std, upper_std)
        near = np.minimum(np.abs(lead) / spread, 30)
        tail = _DENSITY_AT_ZERO * np.exp(-(near**2) / 2) - near * ndtr(-near)
        tail_floor = _TAIL_FLOOR / (1 + np.maximum(-lead, 0))
        expected_excess: Numbers = (
            spread * tail
            + np.where(lead > 0, lead + (upper_std - lower_std) * _DENSITY_AT_ZERO, 0)
            + tail_floor
        )
        return expected_excess

    def chance_within(self, metric: int, low: float, high: float) -> Numbers:
        median, lower_std, upper_std = (
            self.median[:, metric],
            self.lower_std[:, metric],
            self.upper_std[:, metric],
        )
        # A forecast that sits exactly on a limit, with no spread, meets it.
        start, end = (
            (threshold - median) / np.where(threshold < median, lower_std, upper_std)
            for threshold in (low - 1e-6, high + 1e-6)
        )
        chance = np.where(start > 0, ndtr(-start) - ndtr(-end), ndtr(end) - ndtr(start))
        tail_floor: Numbers = (
            _TAIL_FLOOR**2 / (1 + np.maximum(np.maximum(low - median, median - high), 0)) ** 8
        )
        return tail_floor + chance
