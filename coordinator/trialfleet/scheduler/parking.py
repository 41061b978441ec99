"""Runs that wait for a worker. A coordinator keeps them without a thread, a run loop or a lease.

A parked run keeps its owner and its waiting reason in the ledger, and one statement renews many at once. Its
attempts stay in their queues. Because its lease is free, a command such as `cancel` can take it at any time.
Other coordinators leave it alone for as long as it is renewed.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.ledger.schema import inbox, runs
from trialfleet.ledger.store import Ledger, chunks
from trialfleet.scheduler.reasons import NO_WORKER
from trialfleet_broker.interface import Member, slots_serving

_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Stalled:
    """What a run is waiting for: a worker on one of `queues`, or the end of its `budget.minutes`."""

    queues: Sequence[str]
    seconds_left: float


@dataclass
class _ParkedRun:
    epoch: int
    queues: Sequence[str]
    wake_at: float


def runs_to_drive(ledger: Ledger) -> list[RunRow]:
    """The active runs, oldest first, apart from those that have a live owner and wait for a worker."""
    waits = sa.func.coalesce(runs.c.waiting, "").startswith(NO_WORKER)
    held = runs.c.owner.is_not(None) & (runs.c.held_until > time.time())
    query = ledger.db.select(runs).where(runs.c.state.in_([state.value for state in ACTIVE]), ~(waits & held))
    return [RunRow(*row) for row in ledger.db.read(query.order_by(runs.c.created_at, runs.c.id))]


class ParkedRuns:
    def __init__(self, ledger: Ledger, lease_seconds: float) -> None:
        self._ledger, self._lease_seconds = ledger, lease_seconds
        self._runs: dict[str, _ParkedRun] = {}
        self._checked_at = self._renewed_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, row: RunRow, stalled: Stalled) -> None:
        if not self._runs:
            self._renewed_at = time.monotonic()
        wake_at = time.monotonic() + stalled.seconds_left if stalled.seconds_left > 0 else math.inf
        self._runs[row.id] = _ParkedRun(row.epoch, stalled.queues, wake_at)

    def renew(self) -> None:
        """Show that this coordinator is alive, and count the time waited towards `budget.minutes`."""
        if (elapsed := time.monotonic() - self._renewed_at) >= self._lease_seconds / 4:
            held_until = time.time() + self._lease_seconds
            still_ours = self._update(self._runs, held_until=held_until, seconds=runs.c.seconds + elapsed)
            self._runs = {run: parked for run, parked in self._runs.items() if run in still_ours}
            self._renewed_at += elapsed

    def wake(self, members: Sequence[Member]) -> None:
        """Release the runs that have something to do again, so that any coordinator takes them."""
        if not self._runs or (now := time.monotonic()) < self._checked_at + _CHECK_SECONDS:
            return
        self._checked_at = now
        asked = {run for (run,) in self._ledger.db.read(sa.select(inbox.c.run).distinct())}
        queues = {queue for parked in self._runs.values() for queue in parked.queues}
        served = {queue for queue in queues if slots_serving(queue, members)}
        self._release(
            [
                run
                for run, parked in self._runs.items()
                if run in asked or now >= parked.wake_at or not served.isdisjoint(parked.queues)
            ]
        )

    def release_all(self) -> None:
        self._release(list(self._runs))

    def _release(self, ids: list[str]) -> None:
        self._update(
            ids, owner=None, waiting=None, seconds=runs.c.seconds + (time.monotonic() - self._renewed_at)
        )
        for run in ids:
            del self._runs[run]

    def _update(self, ids: Collection[str], **values: object) -> set[str]:
        """Update those of the runs that nobody has taken since they were parked, and return their ids."""
        by_epoch = defaultdict(list)
        for run in sorted(ids):
            by_epoch[self._runs[run].epoch].append(run)
        updates = [
            sa.update(runs)
            .where(runs.c.id.in_(some), runs.c.epoch == epoch, runs.c.owner.is_not(None))
            .values(**values)
            .returning(runs.c.id)
            for epoch, same_epoch in by_epoch.items()
            for some in chunks(same_epoch)
        ]
        if not updates:
            return set()
        return self._ledger.db.write(
            lambda connection: {run for update in updates for run in connection.scalars(update)}
        )
