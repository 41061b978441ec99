"""The statistical tests. Every interval is a 90% one, so each of its ends is a one-sided test at 0.05."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
EXACT_UP_TO = 20
DRAWN_FLIPS = 19_999
_TIE = 1e-12

Interval = tuple[float, float]


@dataclass(frozen=True)
class SignFlip:
    effect: float
    interval: Interval | None
    """`None` for fewer than five pairs, where no shift can be rejected."""
    p_greater: float
    p_less: float

    @property
    def p_either(self) -> float:
        return min(1.0, 2 * min(self.p_greater, self.p_less))


def sign_flip(differences: Sequence[float]) -> SignFlip:
    """The paired sign-flip test of whether differences centre on zero, and its inversion.

    Flipping a subset gives a sum at least as large as the observed one exactly when the subset's mean is
    at most the shift under test. So the means of the subsets give both the p-value and the interval.
    """
    means = _subset_means(np.asarray(differences, dtype=np.float64))
    flips = len(means) + 1  # including the empty subset, which always ties
    rank = int(ALPHA * flips)
    ends = np.partition(means, (rank - 1, len(means) - rank)) if rank else None
    return SignFlip(
        math.fsum(differences) / len(differences),
        None if ends is None else (float(ends[rank - 1]), float(ends[-rank])),
        (1 + int((means <= _TIE).sum())) / flips,
        (1 + int((means >= -_TIE).sum())) / flips,
    )


def _subset_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    if len(values) <= EXACT_UP_TO:
        sums, sizes = np.zeros(1), np.zeros(1, np.int8)
        for value in values:
            sums, sizes = np.concatenate([sums, sums + value]), np.concatenate([sizes, sizes + 1])
        return sums[1:] / sizes[1:]
    bits = np.random.PCG64(len(values))  # raw bits, unlike distributions, are the same in every NumPy
    sums, counts = np.zeros(DRAWN_FLIPS), np.zeros(DRAWN_FLIPS)
    for value in values:
        flipped = bits.random_raw(DRAWN_FLIPS) & np.uint64(1)
        sums += flipped * value
        counts += flipped
    return sums / np.maximum(counts, 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values corrected so that the chance of any false finding among them stays at the level."""
    corrected, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = corrected[index] = max(floor, min(1.0, (len(p_values) - rank) * p_values[index]))
    return corrected


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's interval for the mean, given at least two values."""
    if len(values) < 2:
        return None
    return _around(mean(values), stdev(values) / math.sqrt(len(values)), len(values) - 1, ALPHA)


def difference_interval(a: Sequence[float], b: Sequence[float], alpha: float = ALPHA) -> Interval | None:
    """Welch's interval for the mean of `a` minus the mean of `b`, with `alpha` in each tail."""
    if min(len(a), len(b)) < 2:
        return None
    errors = [stdev(values) / math.sqrt(len(values)) for values in (a, b)]
    error = math.hypot(*errors)
    if not error:
        return mean(a) - mean(b), mean(a) - mean(b)
    freedom = 1 / sum((e / error) ** 4 / (len(v) - 1) for e, v in zip(errors, (a, b), strict=True))
    return _around(mean(a) - mean(b), error, freedom, alpha)


def _around(centre: float, error: float, freedom: float, alpha: float) -> Interval:
    from scipy.special import stdtrit  # slow to import, and most runs never need it

    half_width = float(stdtrit(freedom, 1 - alpha)) * error
    return centre - half_width, centre + half_width
