"""Fitting a Gaussian process to scores, and predicting from it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from trialfleet_workers.forecasters.gp.facets import Facet, Numbers
from trialfleet_workers.forecasters.gp.kernel import CONSTANT, Kernel, alone, doubts, matern, matern_slope

_ITERATIONS = 15
_FARTHEST = 6.0  # in deviations of the prior
_CHUNK_CELLS = 2**15  # small enough that a chunk's arrays stay in the processor's cache
# Single precision halves the cost of very many options. It is accurate above this much noise.
_MANY_OPTIONS = 20_000
_SINGLE_NOISE = 1e-4


def fit(facets: Sequence[Facet], scores: Numbers) -> Kernel:
    """The most probable kernel, given a score for each row of the facets' evidence."""
    start = np.zeros(len(facets) + 3)
    found = minimize(
        Surprise(facets, scores),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-_FARTHEST, _FARTHEST)] * len(start),
        options={"maxiter": _ITERATIONS, "ftol": 1e-3},
    )
    return Kernel.at(facets, found.x)


def predict(kernel: Kernel, facets: Sequence[Facet], scores: Numbers) -> tuple[Numbers, Numbers]:
    """The mean and the variance of each option's score, noise included."""
    seen, count = [facet.evidence for facet in facets], len(facets[0].options)
    if single := count > _MANY_OPTIONS:
        kernel = replace(kernel, noise=max(kernel.noise, _SINGLE_NOISE))
    whiten = _whitener(kernel.between(facets, seen, seen), kernel.noise)
    pull = whiten @ scores
    whiten, step = whiten.astype("f4" if single else "f8"), max(256, _CHUNK_CELLS // len(scores))
    mean, explained = np.empty(count), np.empty(count)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        links = kernel.between(facets, [facet.options[rows] for facet in facets], seen, single) @ whiten.T
        mean[rows], explained[rows] = links @ pull, np.einsum("ij,ij->i", links, links)
    return mean, np.maximum(kernel.variance - explained, kernel.noise)


class Surprise:
    """The negative log posterior of a kernel's shifts from the prior, and its gradient."""

    def __init__(self, facets: Sequence[Facet], scores: Numbers) -> None:
        self._facets, self._scores, self._doubts = facets, scores, doubts(facets)
        self._gaps = np.array([facet.gaps(facet.evidence, facet.evidence).ravel() for facet in facets])
        self._alone = np.array([alone(facet, gaps) for facet, gaps in zip(facets, self._gaps, strict=True)])

    def __call__(self, shifts: Numbers) -> tuple[float, Numbers]:
        kernel, count = Kernel.at(self._facets, shifts), len(self._scores)
        gaps = kernel.weights @ self._gaps
        joint, additive = kernel.joint * matern(gaps), kernel.shares @ self._alone
        whiten = _whitener((joint + additive + CONSTANT).reshape(count, count), kernel.noise)
        precision = whiten.T @ whiten
        pull = precision @ self._scores
        value = (self._scores @ pull + shifts @ shifts) / 2 - np.log(whiten.diagonal()).sum()

        by_cell = (precision - np.outer(pull, pull)).ravel() / 2
        by_share = kernel.shares * (self._alone @ by_cell)
        by_weight = kernel.joint * kernel.weights * (self._gaps @ (by_cell * matern_slope(gaps)))
        by_relevance = by_weight + by_share - kernel.shares / kernel.shares.sum() * by_share.sum()
        by_variance = [by_cell @ joint, by_share.sum(), kernel.noise * by_cell[:: count + 1].sum()]
        return float(value), np.concatenate([by_relevance, by_variance]) * self._doubts + shifts


def _whitener(covariance: Numbers, noise: float) -> Numbers:
    """The inverse of the Cholesky factor. The floor under the noise keeps the matrix positive."""
    covariance.flat[:: len(covariance) + 1] += noise
    factor, _ = lapack.dpotrf(covariance, lower=1, clean=1)
    inverse: Numbers = lapack.dtrtri(factor, lower=1)[0]
    return inverse
