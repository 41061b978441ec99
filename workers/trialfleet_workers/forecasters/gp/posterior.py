"""The hyperparameters of version 2, their priors, and their posterior given the evidence.

A *point* holds every hyperparameter as a shift from its prior mean, in prior standard deviations:

- for each feature its relevance, and then for each feature its additive term's departure from that;
- the log weight of each member of the warp family;
- each observation's own noise level, which makes noise heavy-tailed, so that an outlier bends the fit less;
- the five of `_MEDIANS`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from trialfleet_workers.forecasters.gp.features import Feature, Numbers, categorical_weight
from trialfleet_workers.forecasters.gp.kernel import CONSTANT, Kernel, additive_correlation
from trialfleet_workers.forecasters.gp.warp_family import WarpFamily

# The log-normal priors of the total relevance, the joint, additive and noise variances, and the sparsity,
# which is the standard deviation of the features' log relevances. The first row is for a space of numbers
# and switches. The second is for one of categories, where few outcomes cannot rule a level out.
_MEDIANS = np.array([[1.0, 1.0, 0.3, 0.01, 1.6], [1.0, 1.0, 0.3, 0.01, 0.7]])
_STDS = np.array([[0.7, 0.7, 1.0, 1.5, 0.3], [0.42, 0.7, 1.0, 1.5, 0.3]])
_DEPARTURE_STD = 1.0
_WARP_STD = 2.0
_OWN_NOISE_STD = 1.0
_MIN_NOISE = 1e-8


@dataclass(frozen=True, eq=False)
class Model:
    """The Gaussian process at one point."""

    kernel: Kernel
    noises: Numbers
    """The noise variance of each observation."""
    warp_weights: Numbers


class Posterior:
    """Calling it gives the negative log density at a point, and its gradient."""

    def __init__(
        self, features: Sequence[Feature], warps: WarpFamily, values: Numbers, extra_noise: Numbers
    ) -> None:
        self._warps, self._extra_noise = warps, extra_noise
        self._scores, self._slopes = warps.scores(values), warps.slopes(values)
        self._weights = np.array([feature.length for feature in features]) ** -2.0 * len(features)
        categorical = categorical_weight(features)
        mixture = np.array([1 - categorical, categorical])
        self._log_medians, self._stds = np.log(mixture @ _MEDIANS), mixture @ _STDS

        ends = np.cumsum([0, len(features), len(features), len(warps.members), len(values), 5]).tolist()
        self.size: int = ends[-1]
        self._relevance, self._departure, self._warp, self._own_noise, self._shared = map(
            slice, ends, ends[1:]
        )

        # The covariance is symmetric, so only the cells below its diagonal are computed.
        rows, columns = np.tril_indices(len(values), -1)
        self._cells = columns * len(values) + rows  # in column-major order, as LAPACK stores it
        self._distances = np.array(
            [one.squared_distances(one.evidence, one.evidence).ravel()[self._cells] for one in features]
        )
        self._additive = np.array(list(map(additive_correlation, features, self._distances)))

    def model(self, point: Numbers) -> Model:
        total, joint, additive, noise, sparsity = np.exp(
            self._log_medians + self._stds * point[self._shared]
        ).tolist()
        shares = np.exp(sparsity * point[self._relevance])
        shares /= shares.sum()
        additive_shares = shares * np.exp(_DEPARTURE_STD * point[self._departure])
        additive_shares *= additive / additive_shares.sum()
        warp = np.exp(self._warps.prior + _WARP_STD * point[self._warp])
        return Model(
            Kernel(total * shares * self._weights, additive_shares, joint, noise + _MIN_NOISE),
            noise * np.exp(_OWN_NOISE_STD * point[self._own_noise]) + _MIN_NOISE,
            warp / math.sqrt(warp @ self._warps.covariance @ warp),
        )

    def __call__(self, point: Numbers) -> tuple[float, Numbers]:
        model = self.model(point)
        kernel, warp, count = model.kernel, model.warp_weights, len(model.noises)
        additive = float(kernel.additive_variances.sum())
        distances = kernel.weights @ self._distances
        root = np.sqrt(5 * distances)
        decay = kernel.joint * np.exp(-root)
        falling = (1 + root) * decay  # the Matérn term's derivative by distance is -5/6 of this
        joint = falling + distances * (5 / 3) * decay
        covariance = np.zeros(count * count)
        covariance[self._cells] = joint + kernel.additive_variances @ self._additive + CONSTANT
        covariance[:: count + 1] = model.noises + self._extra_noise + (kernel.joint + additive + CONSTANT)
        factor = lapack.dpotrf(covariance.reshape(count, count).T, lower=1, overwrite_a=1)[0]
        inverse_factor = lapack.dtrtri(factor, lower=1, overwrite_c=1)[0]
        precision = inverse_factor.T @ inverse_factor
        scores, slopes = warp @ self._scores, warp @ self._slopes
        weights = precision @ scores
        # The slopes are the warp's Jacobian, which makes the likelihoods of different warps comparable.
        value = (scores @ weights + point @ point) / 2 - np.log(inverse_factor.diagonal() * slopes).sum()

        # Each `by_x` is the gradient with respect to x: a cell of the covariance, or a log hyperparameter.
        by_covariance = (precision - weights[:, None] * weights).ravel()
        by_cell, by_diagonal = by_covariance[self._cells], by_covariance[:: count + 1] / 2
        trace = by_diagonal.sum()
        by_additive = kernel.additive_variances * (self._additive @ by_cell + trace)
        by_weight = kernel.weights * (self._distances @ (by_cell * falling)) * (-5 / 6)
        by_noise = (model.noises - _MIN_NOISE) * by_diagonal
        by_warp = warp * (self._scores @ weights - self._slopes @ (1 / slopes))

        # Shares and warp weights are normalised, so raising one lowers the others.
        by_total, by_total_additive = by_weight.sum(), by_additive.sum()
        shares = kernel.weights / self._weights
        by_additive -= kernel.additive_variances * (by_total_additive / additive)
        by_relevance = by_weight - shares * (by_total / shares.sum()) + by_additive
        by_warp -= warp * (self._warps.covariance @ warp) * by_warp.sum()
        sparsity = math.exp(self._log_medians[-1] + self._stds[-1] * point[-1])
        by_shared = (
            by_total,
            by_cell @ joint + trace * kernel.joint,
            by_total_additive,
            by_noise.sum(),
            sparsity * (by_relevance @ point[self._relevance]),
        )
        parts = (
            sparsity * by_relevance,
            _DEPARTURE_STD * by_additive,
            _WARP_STD * by_warp,
            _OWN_NOISE_STD * by_noise,
            self._stds * by_shared,
        )
        return float(value), np.concatenate(parts) + point
