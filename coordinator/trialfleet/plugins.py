"""What a forecaster, an allocator or an evaluator of your own needs. See docs/plugins.md."""

from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.forecasts import Forecast
from trialfleet_core.options import Catalogue, Column, Option
from trialfleet_core.outcomes import Observation, Outcome
from trialfleet_core.plan import Traits
from trialfleet_core.study import Metric
from trialfleet_workers.context import Context
from trialfleet_workers.pinning import Pinning
from trialfleet_workers.plugins import (
    AllocateRequest,
    Allocator,
    EvaluateRequest,
    Evaluator,
    Forecaster,
    ForecastRequest,
)

__all__ = [
    "AllocateRequest",
    "Allocator",
    "BadInput",
    "Catalogue",
    "Column",
    "Context",
    "EvaluateRequest",
    "Evaluator",
    "Fault",
    "FaultKind",
    "Forecast",
    "ForecastRequest",
    "Forecaster",
    "Metric",
    "Observation",
    "Option",
    "Outcome",
    "Pinning",
    "Traits",
]
