"""A forecast's three quantiles as a split normal distribution: two half normals that meet at p50."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from trialfleet_core.study.spec import Metric, objectives
from trialfleet_workers.forecasters.gp.warp import Warp

Numbers = NDArray[np.float64]
Rows = NDArray[np.intp]

_Z_90 = 1.2815515655446004
_DENSITY_AT_ZERO = 0.3989422804014327
_MIN_STD = 1e-9
# Once an outcome is on the target nothing can improve on it. Counting it as this far off keeps picks near.
_MIN_DISTANCE = 1e-4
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
            target, signed = metrics[index].target, values * signs[index]
            warps.append(Warp.fit(signed) if target is None else _centred(signed, target * signs[index]))
        return cls(signs, warps)

    def __call__(self, values: Numbers) -> Numbers:
        """`values` has a column for each metric. A target's score is 0, with other values on both sides."""
        columns = zip(self.warps, (values * self.signs).T, strict=True)
        return np.column_stack([warp.to_scores(column) for warp, column in columns])

    def volume_ratio(self, low: Numbers, high: Numbers) -> Numbers:
        """For each box of scores, its volume in the metrics' own units over its volume in scores."""
        ratios = np.ones(len(low))
        warps = self.warps[: low.shape[1]]  # boxes have a side for each objective, and those come first
        for warp, start, end in zip(warps, low.T, np.maximum(high, low + 1e-6).T, strict=True):
            plain = replace(warp, unit=1 / float(warp.values[-1] - warp.values[0]))
            ratios *= np.maximum((plain.to_values(end) - plain.to_values(start)) / (end - start), 1e-9)
        return ratios


def _centred(values: Numbers, target: float) -> Warp:
    """A linear warp that takes the target to 0, so that equal distances on both sides score alike."""
    unit = max(float(np.abs(values).max()), abs(target)) or 1.0
    spread = max(float(np.abs(values / unit - target / unit).mean()), 1e-12)
    scores = np.array([-1.0, 0, 1])
    return Warp(unit, target / unit + spread * scores, scores)


@dataclass(frozen=True, eq=False)
class SplitNormal:
    """Each array has a row for each option and a column for each metric. More is better."""

    median: Numbers
    lower_std: Numbers
    upper_std: Numbers
    targets: tuple[int, ...] = ()
    """The metrics whose score is minus the distance from 0. Their medians are never above 0."""

    @classmethod
    def of(cls, quantiles: Numbers, transform: ScoreTransform) -> Self:
        first, median, last = (transform(quantiles[:, :, index]) for index in range(3))
        lower_std, upper_std = median - np.minimum(first, last), np.maximum(first, last) - median
        return cls(median, lower_std / _Z_90 + _MIN_STD, upper_std / _Z_90 + _MIN_STD)

    def take(self, rows: Rows) -> Self:
        return type(self)(self.median[rows], self.lower_std[rows], self.upper_std[rows], self.targets)

    def of_objectives(self, metrics: Sequence[Metric]) -> Self:
        """The objectives' columns. A forecast above its target is mirrored, which changes no distance."""
        aims = objectives(metrics)
        median, lower, upper = (one[:, : len(aims)] for one in (self.median, self.lower_std, self.upper_std))
        has_target = np.array([metric.target is not None for metric in aims])
        above = has_target & (median > 0)
        return type(self)(
            np.where(above, -median, median),
            np.where(above, upper, lower),
            np.where(above, lower, upper),
            tuple(np.flatnonzero(has_target).tolist()),
        )

    def widened(self, factor: Numbers | float) -> Self:
        return replace(
            self, lower_std=self.lower_std * factor + _MIN_STD, upper_std=self.upper_std * factor + _MIN_STD
        )

    def expected_excess(self, metric: int, thresholds: Numbers) -> Numbers:
        """For each option and threshold, the expected amount by which the score exceeds the threshold."""
        if metric not in self.targets:
            return self._excess(metric, thresholds)
        # The gain is a triangle with its peak on the target, which is a sum of three ramps.
        reach = np.maximum(-thresholds, _MIN_DISTANCE)
        sides = self._excess(metric, -reach) + self._excess(metric, reach)
        return np.maximum(sides - 2 * self._excess(metric, np.zeros(1)), 0)

    def _excess(self, metric: int, thresholds: Numbers) -> Numbers:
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
