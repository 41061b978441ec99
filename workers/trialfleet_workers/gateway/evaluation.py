"""Runs an evaluation with the gateway, and adds the gateway's counts to its metrics."""

from collections.abc import Callable
from dataclasses import replace

from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.gateway.session import serving
from trialfleet_workers.gateway.settings import METRICS
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.programs.program import Invocation

Measure = Callable[[Invocation, EvaluateRequest, Context], Outcome]


def through_gateway(
    measure: Measure, call: Invocation, request: EvaluateRequest, context: Context
) -> Outcome:
    """The program is asked only for the metrics that the gateway does not count."""
    own = replace(request, metrics=[name for name in request.metrics if name not in METRICS])
    with serving(context, request.seed, private=call.sealed) as gateway:
        outcome = measure(gateway.attach(call), own, gateway.context)
    if outcome.status != "ok":
        return outcome
    return Outcome.measured({**outcome.returned, **gateway.metrics}, request.metrics, outcome.notes)
