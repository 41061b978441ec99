"""The conformance suite that every evaluator must pass."""

from typing import ClassVar

from trialfleet.testing.suite import GRID, SCORE, BoundPlugin, Suite, Table, require_repeatable
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option
from trialfleet_workers.plugins.interfaces import EvaluateRequest


class EvaluatorSuite(Suite):
    role = "evaluator"
    options: ClassVar[Table] = GRID
    """The `[options]` of a study that it can measure."""
    metrics: ClassVar[Table] = SCORE
    """That study's `[metrics]`."""
    deterministic: ClassVar[bool] = True
    """Whether the same option and seed always give the same metrics."""

    def test_a_success_has_every_metric_and_a_failure_has_a_reason(self) -> None:
        with self._bound(self.options, self.metrics) as bound:
            outcomes = [_evaluate(bound, option, 1) for option in bound.sample(min(len(bound.options), 5))]
        for outcome in outcomes:
            if outcome.status == "ok":
                assert not (reason := Outcome.measured(outcome.metrics, list(self.metrics)).reason), reason
            else:
                assert outcome.status in ("failed", "timeout"), f"there is no status {outcome.status!r}"
                assert outcome.reason and not outcome.metrics, "a failure needs a reason, and has no metrics"
        assert any(outcome.status == "ok" for outcome in outcomes), f"nothing succeeded: {outcomes[0].reason}"

    def test_it_answers_a_request_alike_every_time_and_in_any_thread(self) -> None:
        if self.deterministic:
            with self._bound(self.options, self.metrics) as bound:
                options = list(bound.options)
                require_repeatable(lambda seed: _evaluate(bound, options[seed % len(options)], seed).metrics)


def _evaluate(bound: BoundPlugin, option: Option, seed: int) -> Outcome:
    request = EvaluateRequest(option, [metric.name for metric in bound.metrics], seed)
    outcome: Outcome = bound.plugin.evaluate(request, bound.context())
    return outcome
