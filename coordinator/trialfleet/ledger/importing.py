"""Recording a whole run that was made elsewhere, in one transaction."""

from collections.abc import Collection, Sequence
from typing import Protocol

import sqlalchemy as sa

from trialfleet.ledger.artifact_folders import Folder, record_folders
from trialfleet.ledger.records import ACTIVE, Attempt, LedgerWrite, RunRow
from trialfleet.ledger.references import tables_of_runs
from trialfleet.ledger.schema import attempts, receipts, results, runs
from trialfleet.ledger.store import Ledger
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Result

_BATCH_BYTES = 16 * 2**20


class Records(Protocol):
    def receipts(self, run: str) -> list[Receipt]: ...

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]: ...

    def results(self, run: str) -> list[tuple[Result, int]]: ...

    def attempts(self, run: str) -> list[Attempt]: ...


def insert_run(
    ledger: Ledger,
    row: Json,
    replaces: RunRow | None,
    records: Records,
    digests: Sequence[str],
    folders: Sequence[Folder],
) -> None:
    """`replaces` is an earlier import of the same run, and `digests` are those of the run's payloads."""
    run, found = row["id"], records.results(row["id"])
    whole = LedgerWrite(results=[result for result, _ in found], receipts=records.receipts(run))
    whole.opened = records.attempts(run)
    counters = {"writes": 0, "held_until": 0, "retries_reset_after": 0, "bytes": whole.size}
    rows = {
        receipts: [receipt.to_json() for receipt in whole.receipts],
        attempts: [attempt.to_row() for attempt in whole.opened],
        results: [
            {name: getattr(result, name) for name in Result.__slots__}
            | {"after_seq": after, "arrival": arrival}
            for arrival, (result, after) in enumerate(found, 1)
        ],
    }

    def work(connection: sa.Connection) -> None:
        if replaces:
            same = (
                runs.c.id == run,
                runs.c.head == replaces.head,
                runs.c.state.not_in(list(map(str, ACTIVE))),
            )
            if connection.execute(sa.delete(runs).where(*same)).rowcount:
                for table in tables_of_runs():
                    connection.execute(sa.delete(table).where(table.c.run == run))
        insert = ledger.db.insert_new(runs).values(
            **row, **counters, last_run_at=_before_own_runs(connection, row)
        )
        if connection.scalar(insert.returning(runs.c.id)) is None:
            raise BadInput(f"{run} was changed in the ledger during the import; try again")
        added = _store_payloads(ledger, connection, records, digests)
        connection.execute(sa.update(runs).where(runs.c.id == run).values(bytes=runs.c.bytes + added))
        for table, some in rows.items():
            if some:
                connection.execute(sa.insert(table), [{"run": run, **one} for one in some])
        record_folders(ledger, connection, folders)

    ledger.db.write(work)


def _before_own_runs(connection: sa.Connection, row: Json) -> float:
    """A study's name goes on meaning the user's own last run, from which a changed study inherits."""
    times = sa.select(runs.c.config, sa.func.coalesce(runs.c.last_run_at, runs.c.created_at))
    same_name = connection.execute(times.where(runs.c.name == row["name"]))
    own = [when - 1 for config, when in same_name if not config.get("imported")]
    return float(min(row["created_at"], *own, float("inf")))


def _store_payloads(
    ledger: Ledger, connection: sa.Connection, records: Records, digests: Sequence[str]
) -> int:
    batch, held, total = dict[str, bytes](), 0, 0
    for digest in digests:
        batch |= records.payloads([digest])
        if (held := held + len(batch[digest])) > _BATCH_BYTES or digest == digests[-1]:
            ledger.store(connection, batch)
            batch, held, total = {}, 0, total + held
    return total
