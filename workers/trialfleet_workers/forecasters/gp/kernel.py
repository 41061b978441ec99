"""The covariance of two options: a Matérn term over all facets, a term for each alone, and a constant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from trialfleet_workers.forecasters.gp.facets import Codes, Facet, Numbers, disorder

Real = TypeVar("Real", bound=np.floating)

CONSTANT = 1.0
# Medians and deviations of the log-normal priors on the joint, additive and noise variances.
_VARIANCES = (1.0, 0.25, 0.01)
_VARIANCE_DOUBTS = (0.7, 1.0, 1.5)
# Among numbers and among categories. A few outcomes cannot show that a category's untried levels, or
# untried pairings of them, do not matter, so there the length scales are held nearer to the prior.
_LENGTH_DOUBTS = (0.9, 0.4)


def matern(gaps: NDArray[Real]) -> NDArray[Real]:
    """Matérn 5/2 of squared distances."""
    root = np.sqrt(5 * gaps)
    value: NDArray[Real] = (1 + root + gaps * (5 / 3)) * np.exp(-root)
    return value


def matern_slope(gaps: Numbers) -> Numbers:
    root = np.sqrt(5 * gaps)
    slope: Numbers = (1 + root) * np.exp(-root) * (-5 / 6)
    return slope


def alone(facet: Facet, gaps: Numbers) -> Numbers:
    """The correlation of the effect that one facet has by itself."""
    return 1 - gaps if facet.places is None else matern(gaps / facet.reach**2)


def doubts(facets: Sequence[Facet]) -> Numbers:
    """The prior's deviation for the logarithm of each relevance, and then of each variance."""
    length = _LENGTH_DOUBTS[0] + disorder(facets) * (_LENGTH_DOUBTS[1] - _LENGTH_DOUBTS[0])
    return np.array([*[2 * length] * len(facets), *_VARIANCE_DOUBTS])


@dataclass(frozen=True, eq=False)
class Kernel:
    weights: Numbers
    """For each facet, one over its squared length scale."""
    shares: Numbers
    """For each facet, the variance of its own effect. A facet that matters jointly also matters alone."""
    joint: float
    noise: float

    @classmethod
    def at(cls, facets: Sequence[Facet], shifts: Numbers | None = None) -> Self:
        """The kernel whose settings lie `shifts` deviations from the prior's medians."""
        factors = np.ones(len(facets) + 3) if shifts is None else np.exp(shifts * doubts(facets))
        relevance = factors[:-3]
        joint, additive, noise = (factors[-3:] * _VARIANCES).tolist()
        weights = relevance / np.array([facet.length for facet in facets]) ** 2
        return cls(weights, additive * relevance / relevance.sum(), joint, noise + 1e-8)

    @property
    def variance(self) -> float:
        """Of one outcome, before any evidence."""
        return self.joint + float(self.shares.sum()) + CONSTANT + self.noise

    def between(
        self, facets: Sequence[Facet], these: Sequence[Codes], those: Sequence[Codes], single: bool = False
    ) -> Numbers:
        """Covariances without noise, of options given by their codes in each facet."""
        precision = np.dtype("f4" if single else "f8")
        gaps, additive = np.zeros((2, len(these[0]), len(those[0])), precision)
        for index, facet in enumerate(facets):
            rows, back = _distinct(these[index])
            table = facet.gaps(rows, those[index])
            gaps += (self.weights[index] * table).astype(precision, copy=False)[back]
            additive += (self.shares[index] * alone(facet, table)).astype(precision, copy=False)[back]
        covariance: Numbers = self.joint * matern(gaps) + additive + CONSTANT
        return covariance


def _distinct(codes: Codes) -> tuple[Codes, Codes | slice]:
    """Codes to work out, and how to spread their rows back. Most facets have far fewer levels than rows."""
    top = int(codes.max()) + 1
    return (np.arange(top), codes) if 2 * top < len(codes) else (codes, slice(None))
