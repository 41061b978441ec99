"""The `manual` evaluator: a person measures, with `trialfleet ask` and `trialfleet tell`."""

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.outcomes import Outcome
from trialfleet_core.plan import Traits
from trialfleet_workers.context import Context
from trialfleet_workers.pinning import Pinning
from trialfleet_workers.plugins import EvaluateRequest, Evaluator


class ManualEvaluator(Evaluator):
    version = "1"

    def bind(self, pinning: Pinning) -> Traits:
        return Traits(manual=True)

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        raise Fault("no worker can make a manual measurement; `trialfleet tell` takes it", FaultKind.FATAL)
