"""Running the tasks of one attempt, and turning whatever happens into a report."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from threadpoolctl import threadpool_limits

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.messages import AttemptMessage, Report, TaskError, TaskMessage
from trialfleet_core.protocol.tasks import Job
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.artifacts.storage import Storage
from trialfleet_workers.forecasters.gp.forecaster import GaussianProcessV1
from trialfleet_workers.plugins.context import Context, Slot
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.plugins.live import LiveChannel
from trialfleet_workers.runtime.actions import TaskCall, load_plugin
from trialfleet_workers.runtime.blobs import BlobCache, RunBlobs
from trialfleet_workers.runtime.health import caused_by_machine, disk_problem
from trialfleet_workers.runtime.tracing import traceparent_of

log = logging.getLogger("trialfleet.worker")
MAX_MESSAGE = 2000


class Runner:
    """It does not use the broker: a function supplies the blobs, and the report is returned."""

    def __init__(self, host: str, cache: BlobCache, limit_blas: bool = True) -> None:
        self._limit_blas = limit_blas
        self.host = host
        self._cache = cache
        self._blas_limits: dict[type, Any] = {}
        self._limiting = threading.Lock()

    def run(
        self,
        message: AttemptMessage,
        fetch: Callable[[str], bytes | None],
        slot: Slot,
        stop: threading.Event,
        channel: LiveChannel | None = None,
    ) -> Report:
        report = Report(message.attempt, self.host, time.time())
        blobs = RunBlobs(self._cache, fetch)
        try:
            job, plugin = blobs.parsed(message.job, self._load)
        except Exception as error:
            report.task_errors = [_task_error(task, error, {}) for task in message.tasks]
        else:
            blobs = replace(blobs, pinned=job.needs)
            calls = (
                TaskCall(
                    job,
                    task,
                    blobs,
                    slot,
                    plugin=plugin,
                    secrets=message.secrets,
                    stop=stop,
                    channel=channel,
                )
                for task in message.tasks
            )
            started, traceparent = 0, traceparent_of(message)
            for position, call in enumerate(calls):
                call.context.channel.task = position
                call.context.traceparent = traceparent
                if message.store and not call.context.sealed:
                    place = (message.ledger, message.run, call.task.key, message.attempt)
                    call.context.storage = Storage(message.store, *place, stop)
                started += _run_task(call, report)
            report.spent += Usage(evaluations=started if job.action == "evaluate" else 0)
        report.ended = time.time()
        return report

    def close(self) -> None:
        """Restore the host program's number of BLAS threads."""
        for limit in reversed(self._blas_limits.values()):
            limit.restore_original_limits()

    def _load(self, payload: bytes) -> tuple[Job, Plugin]:
        job = Job.decode(payload)
        plugin = load_plugin(job)
        if self._limit_blas and job.role != "evaluator":
            self._use_one_blas_thread(plugin)
        return job, plugin

    def _use_one_blas_thread(self, plugin: Plugin) -> None:
        """More would compete with other slots, and make floating-point sums depend on the number of cores."""
        with self._limiting:
            if type(plugin) not in self._blas_limits:
                # Only a library that is loaded can be limited, and `gp` loads SciPy's when it first needs it.
                if isinstance(plugin, GaussianProcessV1):
                    import_module("scipy.linalg")
                self._blas_limits[type(plugin)] = threadpool_limits(1, "blas")


def _run_task(call: TaskCall, report: Report) -> bool:
    """Add one task's result or error to the report. Return whether it started, and so has to be paid for."""
    job, task, context = call.job, call.task, call.context
    try:
        if context.stop.is_set():
            report.task_errors.append(TaskError(task.key, FaultKind.STOPPED, "stopped before it started"))
            return False
        if context.storage:
            context.storage.check()
        value = call.run()
        if value.get("status") in ("failed", "timeout"):
            _require_working_disk(context)
        report.results[task.key] = encode(_with_records(value, context, report)).decode()
        return True
    except (Exception, SystemExit) as error:
        report.task_errors.append(task_error := _task_error(task, error, _attach(context, report)))
        if task_error.kind is FaultKind.UNHEALTHY:
            return _ran_program(context)
        return task_error.kind not in (FaultKind.FATAL, FaultKind.MISSING_BLOB)
    finally:
        if job.plugin.traits.metered:
            report.spent += context.spent
            report.models |= context.observed.get("models", {})


def _ran_program(context: Context) -> bool:
    return "seconds" in context.observed


def _require_working_disk(context: Context) -> None:
    """A program that failed on a full disk says nothing about its option.

    Its own folder has been removed by now, so a program that filled the disk itself still counts as failed.
    """
    if _ran_program(context) and (problem := disk_problem(context.slot.scratch)):
        raise Fault(problem, FaultKind.UNHEALTHY)


def _with_records(value: Json, context: Context, report: Report) -> Json:
    if context.observed:
        value["observed"] = context.observed
    if context.storage and context.storage.artifacts:
        value["artifacts"] = context.storage.artifacts.to_json()
    if context.attachments:
        value["blobs"] = _attach(context, report)
    return value


def _attach(context: Context, report: Report) -> dict[str, str]:
    names = {name: digest(data) for name, data in context.attachments.items()}
    report.blobs |= {names[name]: data for name, data in context.attachments.items()}
    return names


def _task_error(task: TaskMessage, error: BaseException, blobs: dict[str, str]) -> TaskError:
    if caused_by_machine(error):
        error = Fault(str(error), FaultKind.UNHEALTHY)
    elif not isinstance(error, Fault):
        log.warning("a plug-in raised an exception", exc_info=error)
        error = Fault(f"the plug-in raised {type(error).__name__}: {error}")
    # The message may become a run's reason, and a ledger cannot store NUL or a lone surrogate as text.
    message = str(error)[:MAX_MESSAGE].encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return TaskError(task.key, error.kind, message, error.retry_seconds, blobs)
