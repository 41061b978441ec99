"""The `manual` evaluator: a person measures, with `trialfleet ask` and `trialfleet tell`."""

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator
from trialfleet_workers.plugins.pinning import Pinning


class ManualEvaluator(Evaluator):
    version = "1"

    def bind(self, pinning: Pinning) -> Traits:
        return Traits(manual=True)

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        raise Fault("a worker cannot make a manual measurement; use `trialfleet tell`", FaultKind.FATAL)
