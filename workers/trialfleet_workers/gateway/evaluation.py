"""Runs an evaluation with the gateway, and adds the gateway's counts to its metrics."""

from dataclasses import replace

from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.gateway.session import serving
from trialfleet_workers.gateway.settings import METRICS
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.programs.first_stage import Measure, settled_by_first_stage
from trialfleet_workers.programs.program import Invocation


def through_gateway(
    measure: Measure, call: Invocation, request: EvaluateRequest, context: Context
) -> Outcome:
    """The program is asked only for the metrics that the gateway does not count.

    The caps cover a first stage too. The metrics do not, so that they compare with those of a retest.
    """
    own = replace(request, metrics=[name for name in request.metrics if name not in METRICS])
    with serving(context, request.seed, private=call.sealed) as gateway:
        call, earlier = gateway.attach(call), gateway.metrics
        if (outcome := settled_by_first_stage(measure, call, own, gateway.context)) is None:
            earlier = gateway.metrics
            outcome = measure(call, own, gateway.context)
    if outcome.status != "ok":
        return outcome
    counted = {name: value - earlier[name] for name, value in gateway.metrics.items()}
    return Outcome.measured({**outcome.returned, **counted}, request.metrics, outcome.notes)
