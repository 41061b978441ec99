"""How a worker leaves: when it has been idle, after finishing its tasks, or by handing them back."""

import json
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from celery.worker import state

from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.messages import Report, TaskError

log = logging.getLogger("trialfleet.worker")

HAND_BACK_SIGNAL = signal.SIGUSR1
_POLL_SECONDS = 0.1
_SIGNAL_TAKES_SECONDS = 5
"""A program that fails this soon after its worker was signalled may have been signalled too."""
_HANDED_BACK = "its worker was told to leave, and handed it back"


class Departure:
    """Decides, in the worker's main process, when to stop taking tasks and when slots must hand them back."""

    def __init__(self, idle_seconds: float | None, stop_seconds: float | None) -> None:
        self._idle_seconds = math.inf if idle_seconds is None else idle_seconds
        self._stop_seconds = math.inf if stop_seconds is None else stop_seconds
        signal.signal(HAND_BACK_SIGNAL, self._leave_now)

    def start(self, slots: Callable[[], Iterable[int]]) -> None:
        """`slots` gives their process ids. Call this after Celery has installed its signal handlers."""
        signal.signal(HAND_BACK_SIGNAL, self._leave_now)
        threading.Thread(target=self._watch, args=(slots,), name="trialfleet-departure", daemon=True).start()

    def _leave_now(self, *_: object) -> None:
        self._stop_seconds = 0
        os.kill(os.getpid(), signal.SIGTERM)

    def _watch(self, slots: Callable[[], Iterable[int]]) -> None:
        self._await_shutdown()
        began = time.monotonic()
        # The signal is repeated, because a slot may have been given a task that it has not started yet.
        while True:
            if time.monotonic() - began >= self._stop_seconds:
                for pid in slots():
                    with suppress(ProcessLookupError):
                        os.kill(pid, HAND_BACK_SIGNAL)
            time.sleep(_POLL_SECONDS)

    def _await_shutdown(self) -> None:
        taken, busy_at = 0, time.monotonic()
        while state.should_stop is None:
            if state.reserved_requests or taken != state.all_total_count[0]:
                taken, busy_at = state.all_total_count[0], time.monotonic()
            elif time.monotonic() - busy_at >= self._idle_seconds:
                log.warning("Leaving, after %g seconds without a task", self._idle_seconds)
                os.kill(os.getpid(), signal.SIGTERM)
                return
            time.sleep(_POLL_SECONDS)


class SlotSignals:
    """When a slot last got each signal. Its handlers only note the time, since they interrupt a task."""

    def __init__(self) -> None:
        self._any_at = self.hand_back_at = -math.inf

    def note(self, number: int, _: object) -> None:
        self._any_at = time.monotonic()
        if number == HAND_BACK_SIGNAL:
            self.hand_back_at = self._any_at

    def excuse(self, report: Report, began: float) -> None:
        """Mark as stopped what went wrong in an attempt that was signalled, so that it costs no retry.

        Slurm sends SIGTERM to every process of a job, so the program dies of it, or exits with an error.
        """
        if self._any_at < began:
            return
        excused = (FaultKind.TRANSIENT, FaultKind.KILLED, FaultKind.STOPPED)
        report.task_errors = [
            TaskError(one.key, FaultKind.STOPPED, _HANDED_BACK, 0, one.blobs) if one.kind in excused else one
            for one in report.task_errors
        ]
        if time.monotonic() - self._any_at < _SIGNAL_TAKES_SECONDS:
            for key, text in list(report.results.items()):
                if (value := json.loads(text)).get("status") == "failed":
                    del report.results[key]
                    blobs = value.get("blobs", {})
                    report.task_errors.append(TaskError(key, FaultKind.STOPPED, _HANDED_BACK, 0, blobs))
