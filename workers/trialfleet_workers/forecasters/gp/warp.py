"""A metric's values as scores that a Gaussian process can model, and scores back as values."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from trialfleet_workers.forecasters.gp.facets import Numbers

_LARGEST = np.finfo(np.float64).max


@dataclass(frozen=True, eq=False)
class Warp:
    """Rising and piecewise linear. More is better in both values and scores.

    The better half keeps its distances, since they tell a peak from a shoulder. The worse half is
    pulled in to its normal ranks, so that a few disasters do not drown every other difference.
    """

    unit: float
    values: Numbers
    scores: Numbers

    @classmethod
    def fit(cls, measured: Numbers) -> Self:
        unit = float(np.abs(measured).max()) or 1.0
        values, counts = np.unique(measured / unit, return_counts=True)
        if len(values) == 1:
            return cls(unit, values + np.array([-0.5, 0, 0.5]), np.array([-1.0, 0, 1]))
        ranks = ndtri((np.cumsum(counts) - counts / 2) / len(measured))
        middle = min(int(np.searchsorted(np.cumsum(counts), len(measured) / 2)), len(values) - 2)
        ranks, rise = ranks - ranks[middle], values - values[middle]
        rise /= rise[-1]
        better = slice(middle + 1, None)
        slope = np.sqrt((counts * ranks**2)[better].sum() / (counts[better] * rise[better] ** 2).sum())
        scores = np.where(rise >= 0, rise * slope, ranks)
        scores -= np.average(scores, weights=counts)
        return cls(unit, values, scores / np.sqrt(np.average(scores**2, weights=counts)))

    def to_scores(self, measured: Numbers) -> Numbers:
        return np.interp(measured / self.unit, self.values, self.scores)

    def to_values(self, scores: Numbers) -> Numbers:
        """Past the best and the worst seen, the line carries on at the slope of that half."""
        middle = (len(self.values) - 1) // 2
        values = np.interp(scores, self.scores, self.values)
        for near, far in ((max(middle, 1), 0), (-2, -1)):
            slope = (self.values[far] - self.values[near]) / (self.scores[far] - self.scores[near])
            past = scores - self.scores[far]
            values += slope * (np.maximum(past, 0) if far else np.minimum(past, 0))
        with np.errstate(over="ignore"):
            return np.clip(values * self.unit, -_LARGEST, _LARGEST)
