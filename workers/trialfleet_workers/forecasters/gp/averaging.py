"""Predictions that are averaged over several kernels, which share the work of comparing options."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from trialfleet_workers.forecasters.gp.features import Codes, Feature, Numbers
from trialfleet_workers.forecasters.gp.kernel import CONSTANT, Kernel

_CHUNK_CELLS = 2**13  # small enough that a chunk's arrays stay in the processor's cache
_MIN_CHUNK_ROWS = 32
_MAX_TABULATED_LEVELS = 256
# Single precision halves the cost of many options. It needs a noise of at least `_SINGLE_NOISE`.
_MANY_OPTIONS = 4096
_SINGLE_NOISE = 1e-4

Reals = NDArray[np.floating]


def predict(
    kernels: Sequence[Kernel], noises: Numbers, features: Sequence[Feature], scores: Numbers
) -> tuple[Numbers, Numbers]:
    """The mean and the variance of each option's score, noise included, in the mixture of the kernels.

    `noises` has a row for each kernel, with the noise variance of each observation.
    """
    count, seen = len(features[0].options), len(scores)
    precision, floor = (np.dtype("f4"), _SINGLE_NOISE) if count > _MANY_OPTIONS else (np.dtype("f8"), 0.0)
    of_evidence = _Covariances(
        kernels, [replace(one, options=one.evidence) for one in features], np.dtype("f8")
    )
    among = np.concatenate([of_evidence(rows) for rows in _chunks(seen, seen)], axis=1)
    among[:, range(seen), range(seen)] += np.maximum(noises, floor)
    inverse_factors = np.array(
        [lapack.dtrtri(lapack.dpotrf(one, lower=1, clean=1)[0], lower=1)[0].T for one in among]
    )
    weights = (scores @ inverse_factors)[:, :, None].astype(precision)
    inverse_factors = inverse_factors.astype(precision)

    of_options = _Covariances(kernels, features, precision)
    means, explained = np.empty((2, len(kernels), count))
    for rows in _chunks(count, seen):
        projections = of_options(rows) @ inverse_factors
        means[:, rows] = (projections @ weights)[:, :, 0]
        explained[:, rows] = np.einsum("kij,kij->ki", projections, projections)
    prior, noise = np.array([[one.variance, max(one.noise, floor)] for one in kernels]).T[:, :, None]
    return means.mean(axis=0), np.maximum(prior - explained, noise).mean(axis=0) + means.var(axis=0)


def _chunks(count: int, seen: int) -> list[slice]:
    step = max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // seen)
    return [slice(start, start + step) for start in range(0, count, step)]


class _Covariances:
    """Calling it with rows of the options gives each kernel's covariances with the evidence.

    A kernel's distances and additive term are both weighted sums of the same *layers*: the squared distances
    in each feature, followed by the additive correlations of the features that have coordinates.
    """

    def __init__(self, kernels: Sequence[Kernel], features: Sequence[Feature], precision: np.dtype) -> None:
        self._features, self._precision = features, precision
        placed = np.array([one.coordinates is not None for one in features])
        self._second_layers = (len(features) + np.cumsum(placed) - 1).tolist()
        additive = np.array([one.additive_variances for one in kernels])
        self._weights = np.array([one.weights for one in kernels], precision)
        self._joint = np.array([[one.joint] for one in kernels], precision)
        # A category's additive correlation is 1 less its squared distance, so it needs no second layer.
        self._additive = np.hstack([-additive * ~placed, additive[:, placed]]).astype(precision)
        self._constant = (CONSTANT + additive @ ~placed)[:, None].astype(precision)
        # A feature with few levels is compared with the evidence once for each level, not for each option.
        tops = [int(one.options.max()) + 1 for one in features]
        self._tables = [
            self._layers(one, np.arange(top)) if top <= _MAX_TABULATED_LEVELS else None
            for one, top in zip(features, tops, strict=True)
        ]

    def __call__(self, rows: slice) -> Reals:
        codes = [feature.options[rows] for feature in self._features]
        shape = len(codes[0]), len(self._features[0].evidence)
        layers = np.empty((self._additive.shape[1], *shape), self._precision)
        for index, (feature, tables) in enumerate(zip(self._features, self._tables, strict=True)):
            places = index, self._second_layers[index]
            if tables is None:
                for place, layer in zip(places, self._layers(feature, codes[index]), strict=False):
                    layers[place] = layer
            else:
                for place, table in zip(places, tables, strict=False):
                    table.take(codes[index], axis=0, out=layers[place], mode="clip")
        flat = layers.reshape(len(layers), -1)
        covariances = _matern_in_place(self._weights @ flat[: len(self._features)])
        covariances *= self._joint
        covariances += self._additive @ flat
        covariances += self._constant
        return covariances.reshape(-1, *shape)

    def _layers(self, feature: Feature, codes: Codes) -> list[Reals]:
        distances = feature.squared_distances(codes, feature.evidence).astype(self._precision, copy=False)
        if feature.coordinates is None:
            return [distances]
        return [distances, _matern_in_place(distances / feature.additive_length**2)]


def _matern_in_place(distances: Reals) -> Reals:
    """`kernel.matern` with fewer temporary arrays. It overwrites `distances`."""
    distances *= 5
    root = np.sqrt(distances)
    distances *= 1 / 3
    distances += root
    distances += 1
    distances *= np.exp(np.negative(root, out=root), out=root)
    return distances
