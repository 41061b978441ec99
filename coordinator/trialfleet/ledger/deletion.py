"""Deleting runs in one transaction, with the payloads that no other run refers to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from trialfleet.ledger.artifact_folders import Folder, mark_removed, read_folder
from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.ledger.references import References, tables_of_runs
from trialfleet.ledger.schema import artifact_folders, attempts, meta, payloads, runs
from trialfleet.ledger.sealed_uses import TOMBSTONE_FIELD, uses_of
from trialfleet.ledger.store import Ledger, chunks, tombstone_key
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput

_ACTIVE = [state.value for state in ACTIVE]


@dataclass(frozen=True)
class Deleted:
    unneeded: list[Folder]
    """Artifact folders that no run refers to now. They are marked as removed, and may still hold files."""
    shared_payload_bytes: int
    """What the deleted runs referred to and other runs still do."""
    shared_artifact_bytes: int


def require_halted(run: str, state: str) -> None:
    if state in ACTIVE:
        raise BadInput(
            f"{run} is {state}, so it cannot be deleted; stop it first with `trialfleet cancel {run}`"
        )


def delete_rows(ledger: Ledger, rows: Sequence[RunRow], remembered: Mapping[str, list[Json]]) -> Deleted:
    """`remembered` has the outcomes to keep of each run that another study's `[memory]` names."""
    doomed, own, others = {row.id for row in rows}, References(), References()
    uses = [asdict(use) for use in uses_of(ledger)]
    kept = {run: _kept_of(ledger, run, remembered.get(run), uses) for run in doomed}
    # Reading every run takes long, so it is done first. Under the lock, only changed runs are read again.
    read = {(row.id, row.created_at, row.writes) for row in ledger.runs()}
    for run, *_ in read:
        (own if run in doomed else others).add_run(ledger.db, run)

    def work(connection: sa.Connection) -> Deleted:
        if not ledger.db.is_sqlite:  # every writer begins with its run's row
            connection.exec_driver_sql("LOCK TABLE runs IN EXCLUSIVE MODE")
        current = connection.execute(
            sa.select(runs.c.id, runs.c.created_at, runs.c.writes, runs.c.state)
        ).all()
        for run, created_at, writes, state in current:
            if run in doomed:
                require_halted(run, state)
            if (run, created_at, writes) not in read:
                (own if run in doomed else others).add_run(connection, run)
        for run in doomed.intersection(row.id for row in current):
            _leave_tombstone(connection, run, kept[run])
            for table in tables_of_runs():
                connection.execute(sa.delete(table).where(table.c.run == run))
            connection.execute(sa.delete(runs).where(runs.c.id == run))
        for some in chunks(sorted(own.payload_bytes.keys() - others.digests)):
            connection.execute(sa.delete(payloads).where(payloads.c.digest.in_(some)))
        _reload_active_runs(connection)
        folders = [read_folder(ledger, row) for row in connection.execute(sa.select(artifact_folders))]
        unneeded = [folder for folder in folders if folder.id not in others.digests]
        mark_removed(connection, [folder.id for folder in unneeded])
        shared = own.digests & others.digests
        return Deleted(
            unneeded,
            sum(size for digest, size in own.payload_bytes.items() if digest in shared),
            sum(folder.bytes for folder in folders if folder.id in shared and not folder.removed),
        )

    return ledger.db.write(work)


def _kept_of(ledger: Ledger, run: str, outcomes: list[Json] | None, uses: Sequence[Json]) -> Json:
    own = [*ledger.tombstone(run).get(TOMBSTONE_FIELD, ()), *(use for use in uses if use["run"] == run)]
    return {"outcomes": outcomes} | ({TOMBSTONE_FIELD: own} if own else {})


def _leave_tombstone(connection: sa.Connection, run: str, kept: Json) -> None:
    """The same study can be run again under the same id. It then counts its epochs and attempts on from
    these, so that nothing that a worker or the broker still holds of the deleted run is taken for its own."""
    last = connection.scalar(sa.select(sa.func.max(attempts.c.number)).where(attempts.c.run == run))
    epoch, first = connection.execute(
        sa.select(runs.c.epoch, runs.c.retries_reset_after).where(runs.c.id == run)
    ).one()
    value = {"epoch": epoch, "attempts": last or first, **kept}
    connection.execute(sa.delete(meta).where(meta.c.key == tombstone_key(run)))
    connection.execute(sa.insert(meta), {"key": tombstone_key(run), "value": json.dumps(value)})


def _reload_active_runs(connection: sa.Connection) -> None:
    """Make each owner take its run again, which stores the payloads of its open tasks again.

    Until a receipt names such a payload, nothing shows that the run needs it, so it may have been deleted.
    """
    owned = sa.update(runs).where(runs.c.state.in_(_ACTIVE), runs.c.owner.is_not(None))
    connection.execute(owned.values(epoch=runs.c.epoch + 1, owner=None, waiting=None))
