"""Approximate samples from a posterior, by Langevin dynamics with momentum."""

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri

from trialfleet_core.space.drawing import Rng
from trialfleet_workers.forecasters.gp.features import Numbers
from trialfleet_workers.forecasters.gp.posterior import Posterior

_FARTHEST = 6.0  # in standard deviations of the prior
_START_ITERATIONS = 6
_BURN_IN = 8
_STEP = 0.7
_MOMENTUM_KEPT = 0.85


def sample(posterior: Posterior, steps: int, count: int, seed: int) -> list[Numbers]:
    """`count` evenly spaced points of a chain that starts near the mode and takes `steps` steps.

    No step is rejected. That biases the samples a little, and lets so short a chain move far enough.
    """
    point = _near_mode(posterior)
    normals = ndtri(Rng(seed).uniform(steps + 1, posterior.size)).clip(-5, 5)
    velocity, curvature, chain = normals[-1], np.full(posterior.size, 2.0), []
    for kick in normals[:-1] * math.sqrt(1 - _MOMENTUM_KEPT**2):
        gradient = posterior(point)[1]
        # The mean squared gradient estimates the curvature, so well determined coordinates take short steps.
        curvature = 0.9 * curvature + 0.1 * gradient * gradient
        step = _STEP / np.sqrt(np.maximum(curvature, 2) + 2)
        pushed = velocity - step * gradient
        velocity = _MOMENTUM_KEPT * pushed + kick
        point = (point + step * (pushed + velocity) / 2).clip(-_FARTHEST, _FARTHEST)
        chain.append(point)
    return [chain[index] for index in np.linspace(steps - 1, _BURN_IN, count).round().astype(int).tolist()]


def _near_mode(posterior: Posterior) -> Numbers:
    """The last coordinate, the sparsity, is held at its median, since the mode would exaggerate it."""

    def held(point: Numbers) -> tuple[float, Numbers]:
        value, gradient = posterior(np.append(point.clip(-_FARTHEST, _FARTHEST), 0))
        return value, gradient[:-1]

    start = np.zeros(posterior.size - 1)
    found = minimize(held, start, jac=True, method="L-BFGS-B", options={"maxiter": _START_ITERATIONS})
    return np.append(found.x.clip(-_FARTHEST, _FARTHEST), 0)
