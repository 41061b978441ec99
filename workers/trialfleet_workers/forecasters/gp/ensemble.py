"""Version 2 of the forecast: for each metric, an average of Gaussian processes drawn from the posterior."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.evidence import metric_table
from trialfleet_workers.forecasters.gp.averaging import predict
from trialfleet_workers.forecasters.gp.encoding import encoded, with_smooth_trends
from trialfleet_workers.forecasters.gp.features import Codes, Feature, Numbers
from trialfleet_workers.forecasters.gp.langevin import sample
from trialfleet_workers.forecasters.gp.model import (
    MAX_FITTED,
    MAX_PREDICTING,
    chance_of_success,
    permutation,
    row_limit,
    subset_order,
)
from trialfleet_workers.forecasters.gp.posterior import Posterior
from trialfleet_workers.forecasters.gp.warp_family import WarpFamily
from trialfleet_workers.forecasters.unfinished import StandIn
from trialfleet_workers.plugins.interfaces import ForecastRequest

# A cell is one pair of options in one feature.
_FIT_CELLS = 2_000_000
_PREDICT_CELLS = 100_000_000
_MIN_MODELS, _MAX_MODELS = 2, 8
_MIN_STEPS, _MAX_STEPS = 24, 72
# A normal's p10 and p90 are at 1.28 standard deviations. Options are picked where the model errs on the
# hopeful side, so their outcomes fall below a forecast more often than above it.
_DECILES = np.array([-1.5, 0, 1.4])
# A training that starts slowly can end well, so an estimate from its steps counts for less than a result.
_STAND_IN_NOISE = 0.1


def ensemble_forecast(request: ForecastRequest, flat: Forecast) -> Forecast:
    """The forecast given the evidence. Parts that the evidence says nothing about are taken from `flat`."""
    features = encoded(request.options, [one.option for one in request.evidence])
    worked = np.array([one.outcome.status == "ok" for one in request.evidence])
    if not features:
        return flat
    if not worked.all():
        flat = replace(flat, success=chance_of_success(features, worked, request.seed))
    quantiles, table = flat.quantiles.copy(), metric_table(request.evidence, request.metrics)
    extra_noise = _STAND_IN_NOISE * np.array([isinstance(one.outcome, StandIn) for one in request.evidence])
    for index, metric in enumerate(request.metrics):
        known = ~np.isnan(table[:, index])
        if len(rows := np.flatnonzero(worked)[known]):
            own = [feature.with_evidence_rows(rows) for feature in features]
            quantiles[:, index] = deciles(own, metric, table[known, index], extra_noise[rows], request.seed)
    return replace(flat, quantiles=quantiles)


def deciles(
    features: Sequence[Feature], metric: Metric, measured: Numbers, extra_noise: Numbers, seed: int
) -> Numbers:
    """Each option's p10, p50 and p90, given a `measured` value for each row of the features' evidence.

    `extra_noise` is added to each row's noise variance, as a share of the variance of all the values.
    """
    values, options = metric.sign * measured, len(features[0].options)
    features = with_smooth_trends(features)
    # A target or a limit lies among the values, where a linear scale locates it best.
    warps = WarpFamily.of(values, prefer_linear=metric.goal is None)
    order = subset_order(_merit(metric, measured), permutation(len(values), seed))
    fitted = order[: row_limit(math.isqrt(_FIT_CELLS // len(features)), MAX_FITTED)]
    kept = order[: row_limit(_PREDICT_CELLS // (options * (len(features) + 4)), MAX_PREDICTING)]

    posterior = Posterior(_with_rows(features, fitted), warps, values[fitted], extra_noise[fitted])
    # More rows make each model dearer, and the models more alike.
    count = max(_MIN_MODELS, min(MAX_PREDICTING // len(kept), _MAX_MODELS))
    steps = _steps(len(features), len(fitted))
    models = [posterior.model(point) for point in sample(posterior, steps, count, seed)]

    warp = warps.blend(np.mean([model.warp_weights for model in models], axis=0))
    # Both sets of rows are prefixes of one order. Rows that were not fitted get the typical noise.
    noises = np.array([np.full(len(kept), model.kernel.noise) for model in models])
    noises[:, : len(fitted)] = [model.noises[: len(kept)] for model in models]
    mean, variance = predict(
        [model.kernel for model in models],
        noises + extra_noise[kept],
        _with_rows(features, kept),
        warp.to_scores(values[kept]),
    )
    return np.sort(
        metric.sign * warp.to_values(mean[:, None] + np.sqrt(variance)[:, None] * _DECILES), axis=1
    )


def _merit(metric: Metric, measured: Numbers) -> Numbers:
    """Which rows to keep first when there are too many: the best, or else those nearest to the limit."""
    if metric.goal:
        return metric.sign * measured
    aim = next(one for one in (metric.target, metric.at_most, metric.at_least, 0.0) if one is not None)
    return -np.abs(measured / 2 - aim / 2)


def _steps(features: int, rows: int) -> int:
    """More features need a longer chain. More rows make each step dearer, and the posterior narrower."""
    return max(_MIN_STEPS, round(min(_MIN_STEPS + 2 * features, _MAX_STEPS) * min(1, 64 / rows)))


def _with_rows(features: Sequence[Feature], rows: Codes) -> list[Feature]:
    return [feature.with_evidence_rows(rows) for feature in features]
