"""The coordinator service: it takes submitted and orphaned runs, and shares them with its peers."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from trialfleet.ledger.fence import Listener
from trialfleet.ledger.records import RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler.owner import Owner, process_name
from trialfleet_broker.interface import Broker, Member
from trialfleet_core.errors import Unreachable

log = logging.getLogger("trialfleet.coordinator")

MAX_RUNS = 64
"""How many runs one coordinator drives at once. Further ones stay queued."""
_POLL_SECONDS = 0.1


def coordinate(
    ledger: Ledger,
    broker: Broker,
    lease_seconds: float,
    stop: threading.Event,
    listeners: Sequence[Listener] = (),
    released: Callable[[RunRow], None] = lambda _: None,
) -> None:
    """Serve until `stop` is set, then hand over every run. `released` gets each run as it is let go."""
    owned: dict[str, Owner] = {}
    me = Member(process_name())
    complaint = None
    while not stop.wait(_POLL_SECONDS):
        _let_go(ledger, owned, released)
        try:
            broker.announce(me, lease_seconds)
            _take_runs(ledger, broker, lease_seconds, owned, listeners)
            complaint = None
        except Unreachable as error:
            if complaint is None:
                log.warning("%s", complaint := error)
    for owner in owned.values():
        owner.leave()
    for owner in owned.values():
        owner.ended.wait(lease_seconds)
    _let_go(ledger, owned, released)
    with suppress(Unreachable):
        broker.announce(me, 0)


def _take_runs(
    ledger: Ledger,
    broker: Broker,
    lease_seconds: float,
    owned: dict[str, Owner],
    listeners: Sequence[Listener],
) -> None:
    """Take up to a fair share of the active runs at once, and beyond it only those that peers have left."""
    active = ledger.runs(active=True)
    share = -(-len(active) // max(sum(not member.queues for member in broker.members()), 1))
    for row in active:
        left = time.time() - max(row.created_at, row.held_until) > lease_seconds / 4
        if row.id in owned or len(owned) >= (MAX_RUNS if left else min(share, MAX_RUNS)):
            continue
        if owner := Owner.take(ledger, broker, row.id, lease_seconds, listeners):
            owned[row.id] = owner
            log.info("took %s", row.id)


def _let_go(ledger: Ledger, owned: dict[str, Owner], released: Callable[[RunRow], None]) -> None:
    for run in [run for run, owner in owned.items() if owner.ended.is_set()]:
        if error := owned.pop(run).error:
            log.warning("left %s: %s", run, error)
            continue
        with suppress(Unreachable):
            row = ledger.run(run)
            log.info("%s is %s%s", run, row.state, f": {row.reason}" if row.reason else "")
            released(row)
