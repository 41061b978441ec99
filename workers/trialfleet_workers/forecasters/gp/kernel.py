"""The covariance of two options: a joint Matérn term, an additive term for each feature, and a constant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from trialfleet_workers.forecasters.gp.features import Codes, Feature, Numbers, categorical_weight

Real = TypeVar("Real", bound=np.floating)

CONSTANT = 1.0
# Medians and standard deviations of the log-normal priors on the joint, additive and noise variances.
_VARIANCES = (1.0, 0.25, 0.01)
_VARIANCE_PRIOR_STDS = (0.7, 1.0, 1.5)
# For a numeric space and for a categorical one. A few outcomes cannot show that a category's untried levels
# or their combinations do not matter, so a categorical space keeps its length scales closer to the prior.
_LENGTH_PRIOR_STDS = (0.9, 0.4)


def matern(distances: NDArray[Real]) -> NDArray[Real]:
    """Matérn 5/2 of squared distances."""
    root = np.sqrt(5 * distances)
    value: NDArray[Real] = (1 + root + distances * (5 / 3)) * np.exp(-root)
    return value


def matern_derivative(distances: Numbers) -> Numbers:
    root = np.sqrt(5 * distances)
    slope: Numbers = (1 + root) * np.exp(-root) * (-5 / 6)
    return slope


def additive_correlation(feature: Feature, distances: Numbers) -> Numbers:
    """The correlation in one feature's additive term, given squared distances."""
    return 1 - distances if feature.coordinates is None else matern(distances / feature.additive_length**2)


def prior_stds(features: Sequence[Feature]) -> Numbers:
    """The prior standard deviations of the log of each feature's relevance, and then of each variance."""
    length = _LENGTH_PRIOR_STDS[0] + categorical_weight(features) * (
        _LENGTH_PRIOR_STDS[1] - _LENGTH_PRIOR_STDS[0]
    )
    return np.array([*[2 * length] * len(features), *_VARIANCE_PRIOR_STDS])


@dataclass(frozen=True, eq=False)
class Kernel:
    weights: Numbers
    """For each feature, one over its squared length scale."""
    additive_variances: Numbers
    """For each feature, the variance of its additive term, which is proportional to its relevance."""
    joint: float
    noise: float

    @classmethod
    def at(cls, features: Sequence[Feature], shifts: Numbers | None = None) -> Self:
        """The kernel whose log hyperparameters lie `shifts` standard deviations from the prior medians."""
        factors = np.ones(len(features) + 3) if shifts is None else np.exp(shifts * prior_stds(features))
        relevance = factors[:-3]
        joint, additive, noise = (factors[-3:] * _VARIANCES).tolist()
        weights = relevance / np.array([feature.length for feature in features]) ** 2
        return cls(weights, additive * relevance / relevance.sum(), joint, noise + 1e-8)

    @property
    def variance(self) -> float:
        """The prior variance of one outcome, noise included."""
        return self.joint + float(self.additive_variances.sum()) + CONSTANT + self.noise

    def between(
        self,
        features: Sequence[Feature],
        these: Sequence[Codes],
        those: Sequence[Codes],
        single: bool = False,
    ) -> Numbers:
        """Covariances without noise, of options given by their codes in each feature."""
        precision = np.dtype("f4" if single else "f8")
        distances, additive = np.zeros((2, len(these[0]), len(those[0])), precision)
        for index, feature in enumerate(features):
            rows, back = _distinct(these[index])
            table = feature.squared_distances(rows, those[index])
            distances += (self.weights[index] * table).astype(precision, copy=False)[back]
            additive += (self.additive_variances[index] * additive_correlation(feature, table)).astype(
                precision, copy=False
            )[back]
        covariance: Numbers = self.joint * matern(distances) + additive + CONSTANT
        return covariance


def _distinct(codes: Codes) -> tuple[Codes, Codes | slice]:
    """The codes to compute, and an index that expands them to `codes`. Levels are often fewer than rows."""
    top = int(codes.max()) + 1
    return (np.arange(top), codes) if 2 * top < len(codes) else (codes, slice(None))
