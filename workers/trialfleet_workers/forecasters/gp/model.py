"""Version 1 of the forecast: the most probable Gaussian process for each metric, and one for success.

Recorded runs depend on every number that it gives. Version 2, in `ensemble.py`, shares the model of success.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from trialfleet_core.digests import shuffled
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_workers.forecasters.evidence import metric_table
from trialfleet_workers.forecasters.gp.features import Codes, Feature, Numbers, features_of
from trialfleet_workers.forecasters.gp.regression import fit, predict
from trialfleet_workers.forecasters.gp.warp import Warp
from trialfleet_workers.plugins.interfaces import ForecastRequest

MAX_FITTED = 128
"""The most observations used to fit the kernel's hyperparameters."""
MAX_PREDICTING = 512
"""The most observations that a prediction is conditioned on."""
_MIN_KEPT = 48
_FIT_CELLS = 2_000_000
_PREDICT_CELLS = 100_000_000
# A normal's p10 and p90 are at 1.28 standard deviations. These are wider, as the fit is itself uncertain.
_DECILES = np.array([-1.4, 0, 1.4])


def posterior_forecast(request: ForecastRequest, flat: Forecast) -> Forecast:
    """The forecast given the evidence. Parts that the evidence says nothing about are taken from `flat`."""
    features = features_of(request.options, [one.option for one in request.evidence])
    worked = np.array([one.outcome.status == "ok" for one in request.evidence])
    if not features:
        return flat
    if not worked.all():
        flat = replace(flat, success=chance_of_success(features, worked, request.seed))
    quantiles, table = flat.quantiles.copy(), metric_table(request.evidence, request.metrics)
    for index, metric in enumerate(request.metrics):
        known = ~np.isnan(table[:, index])
        if len(rows := np.flatnonzero(worked)[known]):
            own = [feature.with_evidence_rows(rows) for feature in features]
            deciles = _deciles(own, metric.sign * table[known, index], permutation(len(rows), request.seed))
            quantiles[:, index] = np.sort(metric.sign * deciles, axis=1)
    return replace(flat, quantiles=quantiles)


def _deciles(features: Sequence[Feature], values: Numbers, at_random: Codes) -> Numbers:
    warp = Warp.fit(values)
    scores = warp.to_scores(values)
    mean, variance = _regress(features, scores, subset_order(scores, at_random))
    return warp.to_values(mean[:, None] + np.sqrt(variance)[:, None] * _DECILES)


def chance_of_success(features: Sequence[Feature], worked: Codes, seed: int) -> Numbers:
    """Regress on 1 for success and -1 for failure, and take the chance that the score is positive."""
    rate = (worked.sum() + 1) / (len(worked) + 2)
    centre, spread = 2 * rate - 1, 2 * math.sqrt(rate * (1 - rate))
    scores = (2.0 * worked - 1 - centre) / spread
    mean, variance = _regress(features, scores, subset_order(np.abs(scores), permutation(len(scores), seed)))
    chance: Numbers = ndtr((mean + centre / spread) / np.sqrt(variance))
    return np.clip(chance, 1e-6, 1 - 1e-6)


def _regress(features: Sequence[Feature], scores: Numbers, order: Codes) -> tuple[Numbers, Numbers]:
    """The posterior mean and variance, from as many of the first rows of `order` as the cost limits allow."""
    fitted = order[: row_limit(math.isqrt(_FIT_CELLS // len(features)), MAX_FITTED)]
    kernel = fit([feature.with_evidence_rows(fitted) for feature in features], scores[fitted])
    kept = order[
        : row_limit(_PREDICT_CELLS // (len(features[0].options) * (len(features) + 4)), MAX_PREDICTING)
    ]
    return predict(kernel, [feature.with_evidence_rows(kept) for feature in features], scores[kept])


def row_limit(affordable: int, most: int) -> int:
    return max(_MIN_KEPT, min(affordable, most))


def permutation(count: int, seed: int) -> Codes:
    return np.array(shuffled(range(count), seed))


def subset_order(merit: Numbers, at_random: Codes) -> Codes:
    """Rows, alternating the best remaining with a random one, so any prefix covers the peak and the rest."""
    both = np.column_stack([at_random[np.argsort(-merit[at_random], kind="stable")], at_random]).ravel()
    return both[np.sort(np.unique(both, return_index=True)[1])]
