"""The `random` forecaster: a control that cannot tell options apart."""

import numpy as np

from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.forecasters.evidence import metric_table
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import Forecaster, ForecastRequest
from trialfleet_workers.plugins.pinning import Pinning

# Up to these sizes, reading a request and encoding its forecast take under a millisecond.
_CHEAP_NUMBERS = 5000
_CHEAP_EVIDENCE = 100


class Random(Forecaster):
    """Gives every option the same forecast, so the allocator's seeded tie-breaking decides the picks."""

    version = "1"
    takes_unknown_metrics = True

    def bind(self, pinning: Pinning) -> Traits:
        # `rounds` must not decide a trait, or raising it would change the keys of finished tasks.
        study = pinning.study
        small = pinning.listed is not None and len(pinning.listed) * len(study.metrics) <= _CHEAP_NUMBERS
        return Traits(cheap=small and study.design.sample + study.design.batch <= _CHEAP_EVIDENCE)

    def forecast(self, request: ForecastRequest, context: Context) -> Forecast:
        return flat_forecast(request)


def flat_forecast(request: ForecastRequest) -> Forecast:
    """The same forecast for every option: the evidence's success rate and quantiles."""
    measured = metric_table(request.evidence, request.metrics)
    quantiles = np.tile([-1.0, 0.0, 1.0], (len(request.metrics), 1))
    for index, column in enumerate(measured.T):
        if known := len(values := np.sort(column[~np.isnan(column)])):
            quantiles[index] = values[[known // 10, known // 2, known * 9 // 10]]
    count = len(request.options)
    success = (len(measured) + 1) / (len(request.evidence) + 2)
    return Forecast(np.full(count, success), np.tile(quantiles, (count, 1, 1)))
