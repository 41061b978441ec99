"""The body of every Celery task: claim an attempt, renew the claim, do the work, and publish the report."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from uuid import uuid4

from trialfleet_broker.interface import Broker, Claim, WorkerProblem
from trialfleet_core.errors import FaultKind, Refused, Unreachable
from trialfleet_core.protocol.messages import AttemptMessage, Report
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.leaving import SlotSignals
from trialfleet_workers.runtime.live_sender import LiveSender
from trialfleet_workers.runtime.runner import Runner
from trialfleet_workers.runtime.task_result import task_result
from trialfleet_workers.runtime.tracing import trace_attempt

T = TypeVar("T")

_TICK_SECONDS = 0.25
_ADMISSION_POLL_SECONDS = 0.05
_GENERATION_SECONDS = 4
"""How often a slot with no unrecorded report asks whether the broker has been emptied."""
_MAX_BACKOFF_SECONDS = 30
_RUNS_CHECKED_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class _RunningAttempt:
    message: AttemptMessage
    live: LiveSender
    token: str = field(default_factory=lambda: uuid4().hex)
    stop: threading.Event = field(default_factory=threading.Event)
    began: float = field(default_factory=time.monotonic)
    handing_back: threading.Event = field(default_factory=threading.Event)

    def hand_back(self) -> None:
        """Saving takes time, so it has a thread of its own while the claim is still renewed."""

        def save_and_end() -> None:
            try:
                self.live.channel.save_work()
            finally:
                self.end()

        if not self.handing_back.is_set():
            self.handing_back.set()
            threading.Thread(target=save_and_end, name="trialfleet-hand-back", daemon=True).start()

    def end(self) -> None:
        self.stop.set()
        self.live.channel.stop_waiting()


class TaskConsumer:
    """Each process that runs tasks has one. It never retries a task: only the coordinator does."""

    def __init__(
        self,
        broker: Broker,
        runner: Runner,
        slot: Slot,
        on_unhealthy: Callable[[str], None] = lambda _: None,
        signals: SlotSignals | None = None,
    ) -> None:
        """`on_unhealthy` is given the error of each task that the worker's machine made fail."""
        self._broker, self._runner, self._slot, self._on_unhealthy = broker, runner, slot, on_unhealthy
        self._signals = signals or SlotSignals()
        self._running: set[_RunningAttempt] = set()
        self._unrecorded: dict[str, tuple[AttemptMessage, Report]] = {}
        """Published reports that no coordinator is known to have recorded yet."""
        self._closed = threading.Event()
        self._generation = self._with_retries(broker.generation).id
        threading.Thread(target=self._renew_claims, name="trialfleet-claims", daemon=True).start()

    def handle(self, message: AttemptMessage) -> str:
        attempt = _RunningAttempt(message, LiveSender(self._broker, message))
        if self._closed.is_set() or not self._claim(attempt):
            return "not offered"
        self._running.add(attempt)
        try:
            report = self._runner.run(
                message, partial(self._fetch, attempt), self._slot, attempt.stop, attempt.live.channel
            )
            attempt.live.close()
            self._signals.excuse(report, attempt.began)
            for task_error in report.task_errors:
                if task_error.kind is FaultKind.UNHEALTHY:
                    self._on_unhealthy(task_error.message)
            self._unrecorded[message.id] = message, report
            trace_attempt(message, report)
            self._with_retries(partial(self._publish, attempt, report), attempt)
        finally:
            attempt.live.close()
            self._running.discard(attempt)
        return task_result(message, report)

    def close(self) -> None:
        """Stop what is running, and take nothing more."""
        self._closed.set()
        for attempt in list(self._running):
            attempt.end()

    def _claim(self, attempt: _RunningAttempt) -> bool:
        """A worker that has just joined waits until the run's owner has seen it, which takes a moment.

        If it gives up, the owner withdraws the offer and sends the tasks again, which costs nothing.
        """
        claim = partial(self._broker.claim, attempt.message, attempt.token, self._runner.host)
        while (claimed := self._with_retries(claim, attempt)) is None:
            waited = time.monotonic() - attempt.began
            if waited > attempt.message.lease_seconds or self._signals.hand_back_at >= attempt.began:
                return False
            time.sleep(_ADMISSION_POLL_SECONDS)
        return claimed

    def _publish(self, attempt: _RunningAttempt, report: Report) -> None:
        with suppress(Refused):  # the report matters more, and it has the steps too
            attempt.live.flush()
        self._broker.publish(attempt.message, report)

    def _fetch(self, attempt: _RunningAttempt, digest: str) -> bytes | None:
        return self._with_retries(partial(self._broker.fetch, attempt.message.scope, digest), attempt)

    def _with_retries(self, call: Callable[[], T], attempt: _RunningAttempt | None = None) -> T:
        """Repeat a call to the broker until it succeeds, because giving up would lose finished work.

        If the broker refuses the call, the wait doubles, and `status` shows why. Only then does stopping the
        attempt end the wait, because the refusal may be permanent.
        """
        backoff_seconds = _TICK_SECONDS
        while True:
            try:
                return call()
            except Refused as error:
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
                if attempt is None:
                    time.sleep(backoff_seconds)
                    continue
                problem = WorkerProblem(self._runner.host, (), str(error), attempt.message.run)
                with suppress(Unreachable):
                    self._broker.announce_problem(problem, backoff_seconds + 2)
                if attempt.stop.wait(backoff_seconds):
                    raise
            except Unreachable:
                time.sleep(_TICK_SECONDS)

    def _renew_claims(self) -> None:
        renewed_at = checked_at = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            for attempt in list(self._running):
                if self._signals.hand_back_at >= attempt.began:
                    attempt.hand_back()
            with suppress(Unreachable):
                running = list(self._running)
                if any(now >= renewed_at + self._renew_seconds(attempt) for attempt in running):
                    for attempt in running:
                        if not self._broker.renew(attempt.message, attempt.token):
                            attempt.end()
                    renewed_at = now
                if self._unrecorded or now >= checked_at + _GENERATION_SECONDS:
                    self._keep_reports_published()
                    checked_at = now

    def _renew_seconds(self, attempt: _RunningAttempt) -> float:
        """A renewal also tells of a request to stop. With hundreds of slots, one at each tick costs cores."""
        return 0 if self._broker.embedded else min(attempt.message.lease_seconds / 10, 1) - _TICK_SECONDS / 2

    def _keep_reports_published(self) -> None:
        """Keep each report until it is recorded, and publish it again if the broker is emptied first.

        A coordinator deletes an attempt's claim once it has recorded the report. An emptied broker has lost
        the claim too, so the generation is read after the claims, to tell the two apart.
        """
        unrecorded = self._unrecorded.copy()
        scopes = list(dict.fromkeys(message.scope for message, _ in unrecorded.values()))[
            :_RUNS_CHECKED_AT_ONCE
        ]
        checked = {name: kept for name, kept in unrecorded.items() if kept[0].scope in scopes}
        deleted = set()
        for scope in scopes:
            messages = [message for message, _ in checked.values() if message.scope == scope]
            claims = self._broker.claims(scope, [message.attempt for message in messages])
            deleted |= {one.id for one, claim in zip(messages, claims, strict=True) if claim is Claim.UNKNOWN}
        if (generation := self._broker.generation().id) != self._generation:
            for message, report in list(self._unrecorded.values()):
                with suppress(Refused):  # its attempt is then found to be lost, and is sent again
                    self._broker.publish(message, report)
            for attempt in list(self._running):
                attempt.live.send_all_again()
            self._generation = generation
            return
        for name, kept in checked.items():
            del self._unrecorded[name]
            if name not in deleted:
                self._unrecorded[name] = kept  # at the end, so that the others are checked first
