"""The body of every Celery task: claim an order, keep the claim alive, do the work, publish the report."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from uuid import uuid4

from trialfleet_broker.interface import Broker, Claim
from trialfleet_core.errors import Unreachable
from trialfleet_core.protocol.messages import AttemptMessage, Report
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.runner import Runner
from trialfleet_workers.runtime.tracing import trace_attempt

T = TypeVar("T")

_TICK_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class _Held:
    message: AttemptMessage
    token: str = field(default_factory=lambda: uuid4().hex)
    stop: threading.Event = field(default_factory=threading.Event)


class TaskConsumer:
    """One for each process that runs tasks. It never retries a task: only the coordinator does."""

    def __init__(self, broker: Broker, runner: Runner, slot: Slot) -> None:
        self._broker = broker
        self._runner = runner
        self._slot = slot
        self._held: set[_Held] = set()
        self._unread: dict[str, tuple[AttemptMessage, Report]] = {}
        self._closed = threading.Event()
        self._generation = _patiently(broker.generation).id
        threading.Thread(target=self._keep, name="trialfleet-claims", daemon=True).start()

    def handle(self, message: AttemptMessage) -> str:
        held = _Held(message)
        if self._closed.is_set() or not _patiently(partial(self._broker.claim, message, held.token)):
            return "not offered"
        self._held.add(held)
        try:
            report = self._runner.run(message, partial(self._fetch, message.scope), self._slot, held.stop)
            self._unread[message.id] = message, report
            trace_attempt(message, report)
            _patiently(partial(self._broker.publish, message, report))
        finally:
            self._held.discard(held)
        return f"{len(report.results)} of {len(message.tasks)} done"

    def close(self) -> None:
        """Stop what is running, and take nothing more."""
        self._closed.set()
        for held in list(self._held):
            held.stop.set()

    def _fetch(self, scope: str, digest: str) -> bytes | None:
        return _patiently(partial(self._broker.fetch, scope, digest))

    def _keep(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with suppress(Unreachable):
                for held in list(self._held):
                    if not self._broker.renew(held.message, held.token):
                        held.stop.set()
                self._publish_again()

    def _publish_again(self) -> None:
        """Keep each report until a coordinator has recorded it, in case the broker is emptied first."""
        unread, read = list(self._unread.values()), set()
        for scope in {message.scope for message, _ in unread}:
            attempts = [message.attempt for message, _ in unread if message.scope == scope]
            claims = zip(attempts, self._broker.claims(scope, attempts), strict=True)
            read |= {(scope, attempt) for attempt, claim in claims if claim is Claim.UNKNOWN}
        # Asked after the claims: one that is gone was forgotten only if the broker is still the same.
        generation = self._broker.generation().id
        for message, report in unread:
            if generation != self._generation:
                self._broker.publish(message, report)
            elif (message.scope, message.attempt) in read:
                self._unread.pop(message.id, None)
        self._generation = generation


def _patiently(call: Callable[[], T]) -> T:
    """Finished work is worth more than a free slot, and without a broker there is nothing else to do."""
    while True:
        try:
            return call()
        except Unreachable:
            time.sleep(_TICK_SECONDS)
