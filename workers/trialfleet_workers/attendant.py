"""The body of every Celery task: claim an order, keep the claim alive, do the work, publish the report."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from uuid import uuid4

from trialfleet_broker.interface import Broker
from trialfleet_core.errors import Unreachable
from trialfleet_core.messages import Order, Report
from trialfleet_workers.context import Slot
from trialfleet_workers.runner import Runner
from trialfleet_workers.tracing import trace_attempt

T = TypeVar("T")

_TICK_SECONDS = 0.25
_RECENT_REPORTS = 64


@dataclass(frozen=True, eq=False)
class _Held:
    order: Order
    token: str = field(default_factory=lambda: uuid4().hex)
    stop: threading.Event = field(default_factory=threading.Event)


class Attendant:
    """One for each process that runs tasks. It never retries a task: only the coordinator does."""

    def __init__(self, broker: Broker, runner: Runner, slot: Slot) -> None:
        self._broker = broker
        self._runner = runner
        self._slot = slot
        self._held: set[_Held] = set()
        self._recent: deque[tuple[float, Order, Report]] = deque(maxlen=_RECENT_REPORTS)
        self._closed = threading.Event()
        self._generation = _patiently(broker.generation).id
        threading.Thread(target=self._keep, name="trialfleet-claims", daemon=True).start()

    def handle(self, order: Order) -> str:
        held = _Held(order)
        if self._closed.is_set() or not _patiently(partial(self._broker.claim, order, held.token)):
            return "not offered"
        self._held.add(held)
        try:
            report = self._runner.run(order, partial(self._fetch, order.scope), self._slot, held.stop)
            self._recent.append((time.monotonic() + 2 * order.lease_seconds, order, report))
            trace_attempt(order, report)
            _patiently(partial(self._broker.publish, order, report))
        finally:
            self._held.discard(held)
        return f"{len(report.results)} of {len(order.items)} done"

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
                    if not self._broker.renew(held.order, held.token):
                        held.stop.set()
                self._publish_again()

    def _publish_again(self) -> None:
        """A broker that was emptied may have lost reports that the coordinator had not yet read."""
        if not self._recent:
            return
        generation = self._broker.generation().id
        if generation != self._generation:
            for _, order, report in list(self._recent):
                self._broker.publish(order, report)
            self._generation = generation
        while self._recent and self._recent[0][0] < time.monotonic():
            self._recent.popleft()


def _patiently(call: Callable[[], T]) -> T:
    """Finished work is worth more than a free slot, and without a broker there is nothing else to do."""
    while True:
        try:
            return call()
        except Unreachable:
            time.sleep(_TICK_SECONDS)
