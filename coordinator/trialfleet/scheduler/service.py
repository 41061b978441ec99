"""The coordinator service. It drives active runs that have no live owner, and shares them with its peers."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from trialfleet.ledger.fence import Listener
from trialfleet.ledger.records import RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler.owner import Owner, process_name
from trialfleet.scheduler.parking import ParkedRuns, runs_to_drive
from trialfleet.scheduler.run_loop import TICK_SECONDS
from trialfleet_broker.interface import Broker, Member, slots_serving
from trialfleet_broker.queues import queue_name
from trialfleet_core.errors import Unreachable

log = logging.getLogger("trialfleet.coordinator")

MAX_RUNS = 64
"""How many runs one coordinator drives at once. Further ones stay queued. Parked runs do not count."""
_MAX_UNSERVED_RUNS = 16
"""How many of those may lack a worker for their evaluations. Most such runs are parked a moment later."""
_NO_PARKING_UP_TO = 4
"""With this few active runs none is parked, because waking a run means rebuilding it from the ledger."""
_MOST_TICKS_A_SECOND = 40
"""With many runs each reads its requests and claims less often. Reports still wake a run at once."""
_POLL_SECONDS = 0.1
_PAUSE_PER_CPU_SECOND = 10
"""Listing a thousand queued runs is slow, and must leave the CPU to those that are being driven."""


def coordinate(
    ledger: Ledger,
    broker: Broker,
    lease_seconds: float,
    stop: threading.Event,
    listeners: Sequence[Listener] = (),
    released: Callable[[RunRow], None] = lambda _: None,
) -> None:
    """Serve until `stop` is set, then hand over every run. `released` is called when driving a run ends."""
    service = _Service(ledger, broker, lease_seconds, listeners, released)
    failing, poll_cpu_seconds = False, 0.0
    while not stop.wait(min(max(_POLL_SECONDS, _PAUSE_PER_CPU_SECOND * poll_cpu_seconds), lease_seconds / 8)):
        began = time.thread_time()
        try:
            service.poll()
            failing = False
        except Unreachable as error:
            if not failing:
                log.warning("%s", error)
            failing = True
        poll_cpu_seconds = time.thread_time() - began
    service.hand_over()


class _Service:
    def __init__(
        self,
        ledger: Ledger,
        broker: Broker,
        lease_seconds: float,
        listeners: Sequence[Listener],
        released: Callable[[RunRow], None],
    ) -> None:
        self._ledger, self._broker, self._lease_seconds = ledger, broker, lease_seconds
        self._listeners, self._released = listeners, released
        self._me = Member(process_name())
        self._owners: dict[str, Owner] = {}
        self._parked = ParkedRuns(ledger, lease_seconds)

    def poll(self) -> None:
        self._collect_ended()
        self._parked.renew()
        self._broker.announce(self._me, self._lease_seconds)
        members = self._broker.members()
        self._parked.wake(members)
        rows = runs_to_drive(self._ledger)
        unparked = len({row.id for row in rows}.union(self._owners))
        coordinators = max(sum(not member.queues for member in members), 1)
        self._take_runs(rows, members, share=-(-unparked // coordinators))
        for owner in self._owners.values():
            owner.tick_seconds = max(TICK_SECONDS, len(self._owners) / _MOST_TICKS_A_SECOND)
            owner.may_park = unparked + len(self._parked) > _NO_PARKING_UP_TO

    def hand_over(self) -> None:
        for owner in self._owners.values():
            owner.leave()
        for owner in self._owners.values():
            owner.ended.wait(self._lease_seconds)
        self._collect_ended()
        with suppress(Unreachable):
            self._parked.release_all()
        with suppress(Unreachable):
            self._broker.announce(self._me, 0)

    def _take_runs(self, rows: list[RunRow], members: list[Member], share: int) -> None:
        """Take a fair share of the runs at once, and beyond it those that no peer has taken for a while.

        Runs whose evaluations have a worker come first, so that no number of others can delay them.
        """

        def unserved(row: RunRow) -> bool:
            return not slots_serving(queue_name("evaluate", row.config.get("queue")), members)

        room = _MAX_UNSERVED_RUNS - sum(unserved(owner.row) for owner in self._owners.values())
        deadline = time.monotonic() + self._lease_seconds / 4  # parked runs are renewed between polls
        for row in sorted(rows, key=unserved):
            passed_over = time.time() - max(row.created_at, row.held_until) > self._lease_seconds / 4
            if row.id in self._owners or len(self._owners) >= (
                MAX_RUNS if passed_over else min(share, MAX_RUNS)
            ):
                continue
            if unserved(row) and room <= 0:
                return
            if owner := Owner.take(self._ledger, self._broker, row.id, self._lease_seconds, self._listeners):
                self._owners[row.id] = owner
                room -= unserved(row)
                log.info("took %s", row.id)
                if time.monotonic() > deadline:
                    return

    def _collect_ended(self) -> None:
        for run in [run for run, owner in self._owners.items() if owner.ended.is_set()]:
            owner = self._owners.pop(run)
            if owner.error:
                log.warning("left %s: %s", run, owner.error)
            elif owner.parked:
                self._parked.add(owner.row, owner.parked)
                log.info("%s waits for a worker on %s", run, ", ".join(owner.parked.queues))
            else:
                with suppress(Unreachable):
                    row = self._ledger.run(run)
                    log.info("%s is %s%s", run, row.state, f": {row.reason}" if row.reason else "")
                    self._released(row)
