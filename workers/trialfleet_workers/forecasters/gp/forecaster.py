"""The `gp` forecaster's plug-in class."""

from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_workers.forecasters.random import flat_forecast
from trialfleet_workers.forecasters.unfinished import with_stand_ins
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import Forecaster, ForecastRequest


class GaussianProcessV1(Forecaster):
    """Version 1, for the runs that began with it."""

    version = "1"
    takes_unknown_metrics = True

    def forecast(self, request: ForecastRequest, context: Context) -> Forecast:
        if not request.evidence:
            return flat_forecast(request)
        # SciPy takes half a second to import, and a coordinator loads this class only to check a study.
        from trialfleet_workers.forecasters.gp.model import posterior_forecast

        return posterior_forecast(request, flat_forecast(request))


class GaussianProcess(GaussianProcessV1):
    """The default forecaster. It has no settings: its priors are meant to serve every study."""

    version = "2"
    earlier_versions = (GaussianProcessV1,)

    def forecast(self, request: ForecastRequest, context: Context) -> Forecast:
        if not (request := with_stand_ins(request)).evidence:
            return flat_forecast(request)
        from trialfleet_workers.forecasters.gp.ensemble import ensemble_forecast

        return ensemble_forecast(request, flat_forecast(request))
