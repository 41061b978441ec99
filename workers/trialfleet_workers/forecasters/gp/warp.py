"""A metric's values as scores that a normal distribution can describe, and scores back as values."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from trialfleet_workers.forecasters.gp.features import Numbers

_LARGEST = np.finfo(np.float64).max
_FARTHEST = 1e8  # a product over 32 metrics must stay finite
_TINY = 1e-150


@dataclass(frozen=True, eq=False)
class Warp:
    """An increasing, piecewise linear map from values to scores. Measured scores have mean 0 and variance 1.

    Scores are normal quantiles of the ranks, so that a few extremely bad values do not hide every other
    difference. In the better half they are averaged with the rescaled values, because ranks alone do not
    show how far the best values lead.
    """

    unit: float
    values: Numbers
    scores: Numbers

    @classmethod
    def fit(cls, measured: Numbers) -> Self:
        # A power of two, so that dividing by it is exact and no difference overflows.
        unit = float(np.ldexp(0.5, np.frexp(np.abs(measured).max())[1]))
        scaled = measured / unit
        values, counts = np.unique(np.where(np.abs(scaled) < _TINY, 0, scaled), return_counts=True)
        if len(values) == 1:
            return cls(unit, values + np.array([-0.5, 0, 0.5]), np.array([-1.0, 0, 1]))
        ranks = ndtri((np.cumsum(counts) - counts / 2) / len(measured))
        middle = min(int(np.searchsorted(np.cumsum(counts), len(measured) / 2)), len(values) - 2)
        scores = ranks - ranks[middle]
        rank, rise, weight = scores[middle:], values[middle:] - values[middle], counts[middle:]
        rise /= rise[-1]
        scores[middle:] = (rank + rise * np.sqrt(weight @ rank**2 / (weight @ rise**2))) / 2
        scores -= np.average(scores, weights=counts)
        return cls(unit, values, scores / np.sqrt(np.average(scores**2, weights=counts)))

    def to_scores(self, measured: Numbers) -> Numbers:
        with np.errstate(over="ignore"):
            values = np.clip(measured / self.unit, -_FARTHEST, _FARTHEST)
        return np.clip(_interpolate(values, self.values, self.scores), -_FARTHEST, _FARTHEST)

    def to_values(self, scores: Numbers) -> Numbers:
        with np.errstate(over="ignore"):
            return np.clip(_interpolate(scores, self.scores, self.values) * self.unit, -_LARGEST, _LARGEST)


def _interpolate(at: Numbers, xs: Numbers, ys: Numbers) -> Numbers:
    """Linear interpolation, which extrapolates past each end at the mean slope of that half of the points."""
    below, above = len(xs) // 2, (len(xs) - 1) // 2
    under = np.minimum(at - xs[0], 0) * ((ys[below] - ys[0]) / (xs[below] - xs[0]))
    over = np.maximum(at - xs[-1], 0) * ((ys[-1] - ys[above]) / (xs[-1] - xs[above]))
    line: Numbers = np.interp(at, xs, ys) + under + over
    return line
