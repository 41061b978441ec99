"""An evaluator that does nothing and is not marked cheap, so each of its tasks travels alone."""

from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator


class Empty(Evaluator):
    version = "1"

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        return Outcome("ok", {"score": 0.0})
