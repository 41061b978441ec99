"""The text that a Celery task returns. It is only shown, in Flower: outcomes travel in the report."""

import json
import os
from collections.abc import Iterator

from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.messages import FAILED_PREFIX, AttemptMessage, Report, TaskMessage
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.sandboxes.output import Mask

_IN_FULL, _BY_ID = 10, 250
"""So many of a batch's failures are described, and so many more are named."""
_MAX_PART = 250
_NO_FAILURES = (FaultKind.STOPPED, FaultKind.MISSING_BLOB)


def task_result(message: AttemptMessage, report: Report) -> str:
    if not (causes := dict(_failures(report))):
        return f"{len(report.results)} of {len(message.tasks)} done"
    mask = Mask(os.environ.get(name, "") for name in message.secrets)
    failed = [task for task in message.tasks if task.key in causes]
    parts = [_described(task, causes[task.key], mask) for task in failed[:_IN_FULL]]
    if rest := failed[_IN_FULL:]:
        options = " ".join(task.args.get("option", "") for task in rest[:_BY_ID])
        parts.append(f"and {len(rest)} more: {options}")
    share = f"{len(failed)} of {len(message.tasks)}: " * (len(message.tasks) > 1)
    return f"{FAILED_PREFIX}{share}{'; '.join(parts)}"


def _failures(report: Report) -> Iterator[tuple[str, str]]:
    """Each failed task's key and cause. Most results are successes, and are not parsed."""
    for key, body in report.results.items():
        if '"status":"failed"' in body or '"status":"timeout"' in body:
            value = json.loads(body)
            if "metrics" in value and "status" in value and (outcome := Outcome.from_json(value)).is_failure:
                yield key, outcome.cause or outcome.status
    for error in report.task_errors:
        if error.kind not in _NO_FAILURES:
            yield error.key, error.message.partition("\n")[0]


def _described(task: TaskMessage, cause: str, mask: Mask) -> str:
    cause = mask.text(cause)[:_MAX_PART]
    if "option" not in task.args:
        return cause
    params = ", ".join(f"{name} = {value}" for name, value in task.args["params"].items())
    return f"{cause} (option {task.args['option']}: {mask.text(params)[:_MAX_PART]})"
