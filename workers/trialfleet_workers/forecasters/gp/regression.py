"""Fitting a Gaussian process to scores, and predicting from it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from trialfleet_workers.forecasters.gp.features import Feature, Numbers
from trialfleet_workers.forecasters.gp.kernel import (
    CONSTANT,
    Kernel,
    additive_correlation,
    matern,
    matern_derivative,
    prior_stds,
)

_ITERATIONS = 15
_FARTHEST = 6.0  # in standard deviations of the prior
_CHUNK_CELLS = 2**15  # small enough that a chunk's arrays stay in the processor's cache
# Single precision halves the cost of very many options. It needs a noise of at least `_SINGLE_NOISE`.
_MANY_OPTIONS = 20_000
_SINGLE_NOISE = 1e-4


def fit(features: Sequence[Feature], scores: Numbers) -> Kernel:
    """The most probable kernel, given a score for each row of the features' evidence."""
    start = np.zeros(len(features) + 3)
    found = minimize(
        NegativeLogPosterior(features, scores),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-_FARTHEST, _FARTHEST)] * len(start),
        options={"maxiter": _ITERATIONS, "ftol": 1e-3},
    )
    return Kernel.at(features, found.x)


def predict(kernel: Kernel, features: Sequence[Feature], scores: Numbers) -> tuple[Numbers, Numbers]:
    """The mean and the variance of each option's score, noise included."""
    seen, count = [feature.evidence for feature in features], len(features[0].options)
    if single := count > _MANY_OPTIONS:
        kernel = replace(kernel, noise=max(kernel.noise, _SINGLE_NOISE))
    inverse_factor = _inverse_cholesky(kernel.between(features, seen, seen), kernel.noise)
    weights = inverse_factor @ scores
    inverse_factor = inverse_factor.astype("f4" if single else "f8")
    step = max(256, _CHUNK_CELLS // len(scores))
    mean, explained = np.empty(count), np.empty(count)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        codes = [feature.options[rows] for feature in features]
        projections = kernel.between(features, codes, seen, single) @ inverse_factor.T
        mean[rows], explained[rows] = projections @ weights, np.einsum("ij,ij->i", projections, projections)
    return mean, np.maximum(kernel.variance - explained, kernel.noise)


class NegativeLogPosterior:
    """The negative log posterior of a kernel's shifts from the prior, and its gradient."""

    def __init__(self, features: Sequence[Feature], scores: Numbers) -> None:
        self._features, self._scores, self._prior_stds = features, scores, prior_stds(features)
        self._distances = np.array(
            [feature.squared_distances(feature.evidence, feature.evidence).ravel() for feature in features]
        )
        self._additive = np.array(list(map(additive_correlation, features, self._distances)))

    def __call__(self, shifts: Numbers) -> tuple[float, Numbers]:
        kernel, count = Kernel.at(self._features, shifts), len(self._scores)
        distances = kernel.weights @ self._distances
        joint, additive = kernel.joint * matern(distances), kernel.additive_variances @ self._additive
        inverse_factor = _inverse_cholesky((joint + additive + CONSTANT).reshape(count, count), kernel.noise)
        precision = inverse_factor.T @ inverse_factor
        weights = precision @ self._scores
        value = (self._scores @ weights + shifts @ shifts) / 2 - np.log(inverse_factor.diagonal()).sum()

        # Each `by_x` is the gradient with respect to x: a cell of the covariance, or a log hyperparameter.
        by_cell = (precision - np.outer(weights, weights)).ravel() / 2
        by_additive = kernel.additive_variances * (self._additive @ by_cell)
        by_distance = by_cell * matern_derivative(distances)
        by_weight = kernel.joint * kernel.weights * (self._distances @ by_distance)
        fractions = kernel.additive_variances / kernel.additive_variances.sum()
        by_relevance = by_weight + by_additive - fractions * by_additive.sum()
        by_variance = [by_cell @ joint, by_additive.sum(), kernel.noise * by_cell[:: count + 1].sum()]
        return float(value), np.concatenate([by_relevance, by_variance]) * self._prior_stds + shifts


def _inverse_cholesky(covariance: Numbers, noise: float) -> Numbers:
    """The inverse of the Cholesky factor. The minimum noise keeps the matrix positive definite."""
    covariance.flat[:: len(covariance) + 1] += noise
    factor, _ = lapack.dpotrf(covariance, lower=1, clean=1)
    inverse: Numbers = lapack.dtrtri(factor, lower=1)[0]
    return inverse
