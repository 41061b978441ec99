"""Runs that wait for a worker. A coordinator keeps them without a thread, a run loop or a lease.

A parked run keeps its owner and its waiting reason in the ledger, and one statement renews many at once. Its
attempts stay in their queues. Because its lease is free, a command such as `cancel` can take it at any time.
Other coordinators leave it alone for as long as it is renewed.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trialfleet.ledger.records import RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.ledger.waiting_runs import (
    active_runs_except_waiting,
    release_runs,
    renew_runs,
    runs_with_requests,
)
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
    return active_runs_except_waiting(ledger, NO_WORKER)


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
            still_ours = renew_runs(self._ledger, self._epochs(self._runs), elapsed, self._lease_seconds)
            self._runs = {run: parked for run, parked in self._runs.items() if run in still_ours}
            self._renewed_at += elapsed

    def wake(self, members: Sequence[Member]) -> None:
        """Release the runs that have something to do again, so that any coordinator takes them."""
        if not self._runs or (now := time.monotonic()) < self._checked_at + _CHECK_SECONDS:
            return
        self._checked_at = now
        asked = runs_with_requests(self._ledger)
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
        release_runs(self._ledger, self._epochs(ids), time.monotonic() - self._renewed_at)
        for run in ids:
            del self._runs[run]

    def _epochs(self, ids: Iterable[str]) -> dict[str, int]:
        return {run: self._runs[run].epoch for run in ids}
