"""How much of the budget an attempt reserves for models. See `Traits.reserves`.

An attempt that reserves less than its worst case is told so, and its gateway keeps it within that allowance.
"""

from collections.abc import Iterable
from dataclasses import replace

from trialfleet.ledger.records import Attempt
from trialfleet.scheduler.retries import Retries
from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.messages import Report, TaskMessage
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Budget


class Reservations:
    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self._calls_models: dict[str, bool] = {}
        """For each phase in which an attempt has ended, whether any has called a model or asked to."""
        self._allowances: dict[str, Usage] = {}

    def amount(
        self, task: Task, worst: Usage, budget: Budget, committed: Usage, in_flight: Iterable[Attempt]
    ) -> Usage:
        """What to reserve for the task. If that does not fit in the budget, the task waits."""
        fits, amount = not (committed + worst).exceeds(budget), worst
        match task.job.plugin.traits.reserves:
            case _ if self._retries.count(task.key, FaultKind.BUDGET):
                pass  # an allowance was too small for it, and the run has not been resumed since
            case "once it calls" if _limits_models(budget) and not self._calls_models.get(task.phase, fits):
                amount = Usage()
            case "what is left" if not fits and not any(one.reserved.model_calls for one in in_flight):
                amount = _what_is_left(worst, budget, committed) or worst
        self._allowances.pop(task.key, None)
        if amount != worst:
            self._allowances[task.key] = amount
        return amount

    def with_allowance(self, message: TaskMessage) -> TaskMessage:
        allowance = self._allowances.pop(message.key, None)
        return message if allowance is None else message._replace(allowance=allowance.to_json())

    def learn(self, attempt: Attempt, report: Report) -> None:
        if report.spent.model_calls or any(error.kind is FaultKind.BUDGET for error in report.task_errors):
            self._calls_models[attempt.phase] = True
        elif not report.task_errors:
            self._calls_models.setdefault(attempt.phase, False)


def _limits_models(budget: Budget) -> bool:
    return (budget.usd, budget.tokens, budget.model_calls) != (None, None, None)


def _what_is_left(worst: Usage, budget: Budget, committed: Usage) -> Usage | None:
    """`worst`, lowered to what the budget still covers; `None` if that is nothing."""
    left = {}
    for key in ("usd", "tokens", "model_calls"):
        left[key] = getattr(worst, key)
        if (limit := getattr(budget, key)) is not None and left[key]:
            left[key] = min(left[key], limit - getattr(committed, key))
            if left[key] <= 0:
                return None
    output_tokens = min(worst.output_tokens, left["tokens"])
    return replace(
        worst,
        usd=left["usd"],
        model_calls=left["model_calls"],
        input_tokens=left["tokens"] - output_tokens,
        output_tokens=output_tokens,
    )
