"""What a forecaster, an allocator or an evaluator of your own needs. See docs/plugins.md."""

from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.space.options import Catalogue, Column, Option
from trialfleet_core.study.spec import Metric
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import (
    AllocateRequest,
    Allocator,
    EvaluateRequest,
    Evaluator,
    Forecaster,
    ForecastRequest,
)
from trialfleet_workers.plugins.pinning import Pinning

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
