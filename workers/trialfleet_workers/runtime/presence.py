"""Telling the fleet that a worker is able to take tasks, or why it is not."""

import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from celery import signals
from celery.worker import state

from trialfleet_broker.interface import Broker, Member, WorkerProblem
from trialfleet_broker.received import ReceivedLog
from trialfleet_core.errors import Refused, Unreachable
from trialfleet_workers.runtime.health import HealthMonitor

log = logging.getLogger("trialfleet.worker")

_ANNOUNCE_SECONDS = 0.5
_SETTLE_SECONDS = 1.5
"""After an error, the worker counts as live again only once it has read its queues for this long without one.
Celery reconnects after every error, so having connected proves nothing."""


class Presence:
    def __init__(
        self,
        broker: Broker,
        member: Member,
        health: HealthMonitor,
        lease_seconds: float,
        status_file: Path | None = None,
    ) -> None:
        self._status_file = status_file
        self._broker, self._member, self._health = broker, member, health
        self._listed_seconds = max(lease_seconds, 4 * _ANNOUNCE_SECONDS)
        self._consumer_error, self._consumer_error_until = "", 0.0
        self._announced: WorkerProblem | None = None
        self._received, self._generation = ReceivedLog(member.name), ""
        signals.task_received.connect(lambda request, **_: self._received.add(request.id), weak=False)
        self._thread = threading.Thread(target=self._keep_announcing, name="trialfleet-presence", daemon=True)

    def consuming(self) -> None:
        """Celery has connected, and begins to read the queues."""
        self._consumer_error_until = min(self._consumer_error_until, time.monotonic() + _SETTLE_SECONDS)
        self._start()

    def cannot_consume(self, error: Exception) -> None:
        self._consumer_error = f"it cannot read its queues: {error}"
        self._consumer_error_until = math.inf
        self._start()

    def leave(self) -> None:
        self._write_status("leaving")
        with suppress(Unreachable):
            self._broker.announce(self._member, 0)
            self._announce_problem(None)

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _keep_announcing(self) -> None:
        while state.should_stop is None and state.should_terminate is None:
            problem = self._health.problem
            if time.monotonic() < self._consumer_error_until:
                problem = self._consumer_error
            with suppress(Unreachable):
                self._announce_problem(problem)
                self._account_for_messages()
                self._broker.announce(self._member, 0 if problem else self._listed_seconds)
            self._write_status(problem or "ready")
            self._health.check(_ANNOUNCE_SECONDS)
        self.leave()

    def _account_for_messages(self) -> None:
        """After the broker was emptied, this lets coordinators refund the attempts that nobody received."""
        with suppress(Refused):  # the worker must stay listed in a Redis that is full
            generation = self._broker.generation()
            if generation.id != self._generation and (received := self._received.update(generation)):
                self._broker.publish_received(received)
            self._generation = generation.id

    def _write_status(self, text: str) -> None:
        """It is renamed into place, so that a probe never reads it empty."""
        if self._status_file:
            with suppress(OSError):
                (partial := Path(f"{self._status_file}.new")).write_text(text + "\n", errors="replace")
                partial.replace(self._status_file)

    def _announce_problem(self, text: str | None) -> None:
        problem = WorkerProblem(self._member.name, self._member.queues, text) if text else None
        if problem:
            self._broker.announce_problem(problem, self._listed_seconds)
        if self._announced and self._announced != problem:
            self._broker.announce_problem(self._announced, 0)
        if bool(problem) != bool(self._announced):
            log.warning("%s", problem or f"the worker {self._member.name} takes tasks again")
        self._announced = problem
