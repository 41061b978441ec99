"""Doing the tasks of an order, and turning whatever happens into a report."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.messages import AttemptMessage, Report, TaskError, TaskMessage
from trialfleet_core.protocol.tasks import Job
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.plugins.context import Context, Slot
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.runtime.actions import TaskCall, load_plugin
from trialfleet_workers.runtime.blobs import BlobCache, RunBlobs

log = logging.getLogger("trialfleet.worker")
MAX_MESSAGE = 2000


class Runner:
    """It knows no broker: blobs come from a function, and the report is returned."""

    def __init__(self, host: str, cache: BlobCache, limit_blas: bool = True) -> None:
        self._limit_blas = limit_blas
        self._host = host
        self._cache = cache
        self._limits: dict[type, Any] = {}

    def run(
        self, message: AttemptMessage, fetch: Callable[[str], bytes | None], slot: Slot, stop: threading.Event
    ) -> Report:
        report = Report(message.attempt, self._host, time.time())
        blobs = RunBlobs(self._cache, fetch)
        try:
            job, plugin = blobs.parsed(message.job, self._load)
        except Exception as error:
            report.task_errors = [_task_error(task, error, {}) for task in message.tasks]
        else:
            blobs = replace(blobs, pinned=job.needs)
            calls = (
                TaskCall(job, task, blobs, slot, plugin=plugin, secrets=message.secrets, stop=stop)
                for task in message.tasks
            )
            started = sum(_do(call, report) for call in calls)
            report.spent += Usage(evaluations=started if job.action == "evaluate" else 0)
        report.ended = time.time()
        return report

    def close(self) -> None:
        """Give the host program its BLAS threads back."""
        for limit in reversed(self._limits.values()):
            limit.restore_original_limits()

    def _load(self, payload: bytes) -> tuple[Job, Plugin]:
        job = Job.decode(payload)
        plugin = load_plugin(job)
        if self._limit_blas and job.role != "evaluator" and type(plugin) not in self._limits:
            # One thread a slot, for the libraries that the plug-in has just loaded. More would compete
            # with other slots, and would make sums depend on the number of cores.
            self._limits[type(plugin)] = threadpool_limits(1, "blas")
        return job, plugin


def _do(call: TaskCall, report: Report) -> bool:
    """Add one task's result or setback to the report, and say whether it got as far as running."""
    job, task, context = call.job, call.task, call.context
    try:
        if context.stop.is_set():
            report.task_errors.append(TaskError(task.key, FaultKind.STOPPED, "stopped before it started"))
            return False
        value = call.run()
        report.results[task.key] = encode(_with_records(value, context, report)).decode()
        return True
    except (Exception, SystemExit) as error:
        report.task_errors.append(task_error := _task_error(task, error, _attach(context, report)))
        return task_error.kind not in (FaultKind.FATAL, FaultKind.MISSING_BLOB)
    finally:
        if job.plugin.traits.metered:
            report.spent += context.spent
            report.models |= context.observed.get("models", {})


def _with_records(value: Json, context: Context, report: Report) -> Json:
    if context.observed:
        value["observed"] = context.observed
    if context.attachments:
        value["blobs"] = _attach(context, report)
    return value


def _attach(context: Context, report: Report) -> dict[str, str]:
    names = {name: digest(data) for name, data in context.attachments.items()}
    report.blobs |= {names[name]: data for name, data in context.attachments.items()}
    return names


def _task_error(task: TaskMessage, error: BaseException, blobs: dict[str, str]) -> TaskError:
    if not isinstance(error, Fault):
        log.warning("a plug-in raised an exception", exc_info=error)
        error = Fault(f"the plug-in raised {type(error).__name__}: {error}")
    # The message may become a run's reason, and a ledger's text holds no NUL and no lone surrogate.
    message = str(error)[:MAX_MESSAGE].encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return TaskError(task.key, error.kind, message, error.retry_seconds, blobs)
