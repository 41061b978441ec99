"""Statements about many waiting runs at once, for a coordinator that owns them without driving them."""

import time
from collections import defaultdict
from collections.abc import Mapping

import sqlalchemy as sa

from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.ledger.schema import inbox, runs
from trialfleet.ledger.store import Ledger, chunks


def active_runs_except_waiting(ledger: Ledger, reason: str) -> list[RunRow]:
    """Oldest first. A run is left out if it has a live owner and its waiting reason starts with `reason`."""
    waits = sa.func.coalesce(runs.c.waiting, "").startswith(reason)
    held = runs.c.owner.is_not(None) & (runs.c.held_until > time.time())
    query = ledger.db.select(runs).where(runs.c.state.in_([state.value for state in ACTIVE]), ~(waits & held))
    return [RunRow(*row) for row in ledger.db.read(query.order_by(runs.c.created_at, runs.c.id))]


def runs_with_requests(ledger: Ledger) -> set[str]:
    return {run for (run,) in ledger.db.read(sa.select(inbox.c.run).distinct())}


def renew_runs(ledger: Ledger, epochs: Mapping[str, int], waited: float, lease_seconds: float) -> set[str]:
    """Keep the runs for another lease, and return the ids of those that nobody else has taken."""
    return _update(ledger, epochs, waited, held_until=time.time() + lease_seconds)


def release_runs(ledger: Ledger, epochs: Mapping[str, int], waited: float) -> None:
    _update(ledger, epochs, waited, owner=None, waiting=None)


def _update(ledger: Ledger, epochs: Mapping[str, int], waited: float, **values: object) -> set[str]:
    """Update each run that still has its epoch and an owner, and add `waited` to its active seconds."""
    by_epoch = defaultdict(list)
    for run in sorted(epochs):
        by_epoch[epochs[run]].append(run)
    updates = [
        sa.update(runs)
        .where(runs.c.id.in_(some), runs.c.epoch == epoch, runs.c.owner.is_not(None))
        .values(seconds=runs.c.seconds + waited, **values)
        .returning(runs.c.id)
        for epoch, same_epoch in by_epoch.items()
        for some in chunks(same_epoch)
    ]
    if not updates:
        return set()
    return ledger.db.write(lambda connection: {run for one in updates for run in connection.scalars(one)})
