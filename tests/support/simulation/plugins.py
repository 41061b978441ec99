"""Plug-ins for simulated runs. They spend money, and raise the faults that the simulation injects."""

import math
from decimal import Decimal

import numpy as np

from trialfleet.plugins import Evaluator, Forecast, Forecaster, Outcome, Traits
from trialfleet_core.digests import derive_seed
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.evaluators.table import TableEvaluator


class _Priced:
    def worst_case(self, request, context):
        return Usage(usd=Decimal("0.03"))


def simulated_plugins(simulator):
    """Each plug-in's role, kind and class."""

    def spend_or_fail(context):
        sim = simulator.current
        context.spent += Usage(usd=Decimal(sim.random.randint(1, 3)) / 100)
        if sim.injects("plugin", 3):
            raise Fault("an injected fault", sim.random.choice(list(FaultKind)))

    class Table(_Priced, TableEvaluator):
        def evaluate(self, request, context):
            spend_or_fail(context)
            return super().evaluate(request, context)

    class Bowl(_Priced, Evaluator):
        """It takes ranges too, and a quarter of its options fail."""

        version = "1"

        def evaluate(self, request, context):
            spend_or_fail(context)
            x, y = request.option.params["x"], request.option.params["y"]
            if request.option.id[-1] in "0123":
                return Outcome("failed", {}, reason="it always does")
            return Outcome("ok", {"score": -((x - 3) ** 2) - (y - 2) ** 2})

    class Training(Bowl):
        """It reports eight steps, which come nearer and nearer to its score."""

        def evaluate(self, request, context):
            outcome, start = super().evaluate(request, context), int(request.option.id[:2], 16) / 32
            for step in range(1, 9):
                context.report_step(step, {"score": outcome.metrics.get("score", math.nan) - start / step})
            return outcome

    class Guess(_Priced, Forecaster):
        """Any change in its evidence, or in the picks in flight, gives other picks."""

        version = "1"
        paid: bool = False

        def bind(self, pinning):
            return Traits(metered=self.paid)

        def forecast(self, request, context):
            spend_or_fail(context)
            known = (
                [one.to_json() for one in (*request.evidence, *request.unfinished)],
                [one.id for one in request.pending],
            )
            guess = request.options.tie_break_keys(derive_seed(request.seed, *known)) / 2.0**64
            return Forecast(np.ones(len(guess)), guess[:, None, None] + np.array([-1.0, 0.0, 1.0]))

    return [
        ("evaluator", "table", Table),
        ("evaluator", "bowl", Bowl),
        ("evaluator", "training", Training),
        ("forecaster", "guess", Guess),
    ]
