"""A run loop's side of the broker: reading reports, watching attempts and workers, and sending attempts."""

from collections.abc import Collection, Mapping
from typing import Protocol

from trialfleet.ledger.records import LedgerWrite
from trialfleet.scheduler.dispatch import Dispatch
from trialfleet.scheduler.outbox import Outbox
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_broker.interface import RECEIVED_AT_ONCE, Broker, Claim, WorkerProblem
from trialfleet_core.errors import Unreachable
from trialfleet_core.protocol.messages import Answer, AttemptMessage, Report, Update


class Clock(Protocol):
    """The functions of the `time` module that a run loop uses."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class BrokerLink:
    """No method raises `Unreachable`. An error of the broker becomes the run's waiting reason instead."""

    def __init__(
        self,
        broker: Broker,
        scope: str,
        dispatch: Dispatch,
        uploader: BlobUploader,
        clock: Clock,
        earlier_owner_died: bool,
    ) -> None:
        self._broker, self._scope, self._clock = broker, scope, clock
        self._dispatch, self._in_flight, self._uploader = dispatch, dispatch.in_flight, uploader
        self._outbox = Outbox(broker, uploader, dispatch.in_flight, clock.monotonic)
        self._workers_died = earlier_owner_died and broker.embedded
        self._generation: str | None = None
        self.outage: str | None = None
        self.worker_problems: list[WorkerProblem] = []

    @property
    def waiting_reason(self) -> str | None:
        return self.outage or self._outbox.waiting_reason

    def receive(self, wait_seconds: float) -> dict[str, Report | Update]:
        busy = self._outbox.uploading and not self.outage
        try:
            received = self._broker.receive(self._scope, 0 if busy else wait_seconds)
        except Unreachable as error:
            self._note_outage(error)
            self._clock.sleep(wait_seconds)
            return {}
        self._in_flight.reports_unread = len(received) >= RECEIVED_AT_ONCE
        return received

    def answer(self, answers: Mapping[int, Answer]) -> None:
        try:
            if answers and not self.outage:
                self._broker.answer(self._scope, answers)
        except Unreachable as error:
            self._note_outage(error)

    def watch(self, now: float, changes: LedgerWrite, withdrawing: bool, stopping: bool) -> None:
        """Close lost attempts. If `withdrawing`, take back unclaimed ones, and if `stopping`, end others."""
        dispatch = self._dispatch
        try:
            generation = self._broker.generation()
            if self._generation not in (None, generation.id):
                self._uploader.start_again()
                self._in_flight.allow_for_outage(now)
            self._generation, self.outage = generation.id, None
            dispatch.members, self.worker_problems = self._broker.members(), self._broker.problems()
            self._in_flight.admit(
                dispatch.epoch, (one.name for one in dispatch.members if one.queues), generation
            )
            for attempt, claim in self._in_flight.lost(now, generation):
                # Embedded workers die with their coordinator, and one of their tasks may have been the cause.
                dispatch.give_up(attempt, Claim.LAPSED if self._workers_died else claim, now, changes)
            for attempt in self._in_flight:
                outdated = dispatch.in_wrong_queue(attempt) or dispatch.lacks_steering(attempt)
                if (withdrawing or outdated) and self._in_flight.withdraw(attempt):
                    dispatch.give_up(attempt, Claim.OFFERED, now, changes)
            if stopping:
                self._broker.stop(self._scope, dispatch.last_number)
        except Unreachable as error:
            self._note_outage(error)

    def send(self, messages: list[tuple[str, AttemptMessage]]) -> None:
        """Send these attempts, which must be in the ledger, and any that could not be sent before."""
        self._outbox.add(messages)
        try:
            if not self.outage:
                self._outbox.flush()
        except Unreachable as error:
            self._note_outage(error)

    def forget(self, reports: Collection[str], attempts: Collection[int]) -> None:
        """Delete what the broker holds for reports and closed attempts that are now in the ledger."""
        try:
            self._broker.forget(self._scope, reports, attempts, self._uploader.take_unneeded())
        except Unreachable as error:
            self._note_outage(error)

    def close(self, stop_running: bool) -> None:
        try:
            self._broker.clear(self._scope)
            if stop_running and self._dispatch.has_unreported_attempts:
                self._broker.stop(self._scope, self._dispatch.last_number)
        except Unreachable as error:
            self._note_outage(error)

    def _note_outage(self, error: Unreachable) -> None:
        self.outage = str(error)
        self._in_flight.allow_for_outage(self._clock.monotonic())
