"""Writing as a run's owner.

Taking a run raises its epoch, and every write checks the epoch (a fencing token), so a coordinator
that has been replaced can no longer change the run.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from trialfleet.ledger.artifact_folders import new_folders, record_folders
from trialfleet.ledger.disk import LedgerFull
from trialfleet.ledger.records import ACTIVE, TOLD, LedgerWrite, RunRow, State
from trialfleet.ledger.schema import attempts, inbox, live_records, receipts, results, runs
from trialfleet.ledger.store import Ledger, chunks
from trialfleet_core.errors import TrialfleetError, Unreachable
from trialfleet_core.protocol.conversations import ANSWER, STEER
from trialfleet_core.protocol.messages import OUTPUT
from trialfleet_core.protocol.steps import STEP

T = TypeVar("T")

log = logging.getLogger("trialfleet.ledger")

FULL_DISK_SECONDS = 5
"""How long a write waits for disk space. After that the owner gives the run up, and takes it again later.

Nothing is lost by that, because reports stay in the broker until they are recorded.
"""
_WARNING_SECONDS = 60
_warned_at = WeakKeyDictionary[Ledger, float]()

# A frozen coordinator may hold the lock on the run's row in an open transaction, which would block the
# coordinator that takes over. This ends the session that holds the lock.
_END_LOCK_HOLDER = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE backend_xid = (SELECT xmax FROM runs WHERE id = :run) AND usename = current_user"
)
# Another transaction of the frozen coordinator may get the lock next. After this timeout the takeover is
# retried, which ends that session too.
_SHORT_LOCK_TIMEOUT = sa.text("SET LOCAL lock_timeout = '250ms'")
_MINE = (runs.c.id == sa.bindparam("run_id"), runs.c.epoch == sa.bindparam("my_epoch"))
_FENCE = (
    sa.update(runs)
    .where(*_MINE, runs.c.head == sa.bindparam("my_head"), runs.c.writes == sa.bindparam("my_writes"))
    .values(bytes=runs.c.bytes + sa.bindparam("added"))
)
_CLOSE = sa.update(attempts).where(
    attempts.c.run == sa.bindparam("run_id"), attempts.c.number == sa.bindparam("n")
)
_LAST_ARRIVAL = sa.select(sa.func.max(results.c.arrival)).where(results.c.run == sa.bindparam("run_id"))
_INSERT = {table: sa.insert(table) for table in (attempts, live_records, receipts)}

Listener = Callable[[LedgerWrite], None]
"""Called with each write after its commit. It must neither raise nor block."""


class Fenced(TrialfleetError):
    """Another coordinator has taken the run. It will find whatever this one had recorded."""

    def __init__(self, run: str) -> None:
        super().__init__(f"another coordinator has taken over {run}")


class FencedWriter:
    """Writes to one run for one coordinator, for as long as that coordinator owns it."""

    def __init__(self, ledger: Ledger, row: RunRow) -> None:
        self.ledger = ledger
        self.row = row
        self.listeners: list[Listener] = []
        self._head = row.head
        self._writes = row.writes
        self._waiting: str | None = None
        self._last_arrival: int | None = None
        """The number of the run's last result, once it has been read."""
        self._mine = {"run_id": row.id, "my_epoch": row.epoch}

    @classmethod
    def take(cls, ledger: Ledger, run: str, owner: str, domain: str, lease_seconds: float) -> Self | None:
        """Become the owner of an active run. The caller must hold the run's lease in `domain`.

        A lease domain is where leases are kept: one Redis, or one folder of file locks. The caller cannot
        see a lease in another domain, so such an owner keeps the run until it stops renewing `held_until`.
        """

        def work(connection: sa.Connection) -> RunRow | None:
            now = time.time()
            gone = runs.c.owner.is_(None) | (runs.c.lease_domain == domain) | (runs.c.held_until < now)
            free = (runs.c.id == run, runs.c.state.in_([state.value for state in ACTIVE]), gone)
            if connection.scalar(sa.select(runs.c.id).where(*free)) is None:
                return None
            if not ledger.db.is_sqlite:
                connection.execute(_SHORT_LOCK_TIMEOUT)
                connection.execute(_END_LOCK_HOLDER, {"run": run})
            mine = {"owner": owner, "lease_domain": domain, "held_until": now + lease_seconds}
            taken = (
                sa.update(runs).where(*free).values(epoch=runs.c.epoch + 1, state=State.RUNNING.value, **mine)
            )
            row: sa.Row[*tuple[Any, ...]] | None = connection.execute(taken.returning(*runs.c)).first()
            return None if row is None else RunRow(*row)

        row = _transact(ledger, work)
        return None if row is None else cls(ledger, row)

    def renew(self, domain: str, lease_seconds: float) -> bool:
        """Extend `held_until`. Return false if the run now has another owner, or none."""
        return self._update(lease_domain=domain, held_until=time.time() + lease_seconds)

    def release(self) -> None:
        self._update(owner=None, waiting=None)

    def _update(self, **values: object) -> bool:
        update = sa.update(runs).where(*_MINE, runs.c.owner.is_not(None)).values(**values)
        return _transact(self.ledger, lambda connection: connection.execute(update, self._mine).rowcount == 1)

    def write(self, changes: LedgerWrite, after_seq: int) -> None:
        """Record `changes` exactly once, or raise `Fenced`. `after_seq` is the last receipt before them."""
        head = changes.receipts[-1].hash if changes.receipts else self._head
        expected = {**self._mine, "my_head": self._head, "my_writes": self._writes, "added": changes.size}
        values = {**changes.run, "head": head, "writes": self._writes + 1}
        if self._last_arrival is None:
            self._last_arrival = self.ledger.db.read(_LAST_ARRIVAL, run_id=self.row.id)[0][0] or 0

        def work(connection: sa.Connection) -> None:
            if connection.execute(_FENCE, {**expected, **values}).rowcount == 1:
                return self._record(connection, changes, after_seq)
            committed = sa.select(runs.c.id).where(
                *_MINE, runs.c.writes == values["writes"], runs.c.head == head
            )
            if connection.scalar(committed, self._mine) is None:
                raise Fenced(self.row.id)
            return None  # an earlier try was committed, and only its acknowledgement was lost

        self._waiting = changes.run.get("waiting", self._waiting)
        deadline = time.monotonic() + FULL_DISK_SECONDS
        while True:
            try:
                _transact(self.ledger, work)
                break
            except LedgerFull as error:
                with suppress(Unreachable):  # there may still be room for this small update
                    self._update(waiting=str(error))
                if time.monotonic() > deadline:
                    raise
                values["waiting"] = self._waiting  # so that the write, when it succeeds, removes the message
                time.sleep(0.25)
        self._head, self._writes = head, self._writes + 1
        self._last_arrival += len(changes.results)
        for listener in self.listeners:
            listener(changes)

    def _record(self, connection: sa.Connection, changes: LedgerWrite, after_seq: int) -> None:
        run = self.row.id
        self.ledger.store(connection, changes.payloads)
        if changes.results:
            rows = [
                (run, r.key, r.body, r.digest, r.attempt, r.source, r.second_look, after_seq, arrival)
                for arrival, r in enumerate(changes.results, (self._last_arrival or 0) + 1)
            ]
            self.ledger.db.insert_many(connection, results, rows)
            record_folders(self.ledger, connection, new_folders(run, changes.results))
        if changes.receipts:
            connection.execute(_INSERT[receipts], [{"run": run, **r.to_json()} for r in changes.receipts])
        if changes.opened:
            connection.execute(_INSERT[attempts], [{"run": run, **a.to_row()} for a in changes.opened])
        if changes.closed:
            connection.execute(_CLOSE, [{"run_id": run, "n": a.number, **a.ending()} for a in changes.closed])
        _record_live(connection, run, changes)
        if changes.applied:
            connection.execute(sa.delete(inbox).where(inbox.c.id.in_(changes.applied)))
        if (state := changes.run.get("state")) == State.FINISHED:
            connection.execute(
                sa.delete(inbox).where(inbox.c.run == run, inbox.c.kind.not_in(["sheet", STEER]))
            )
        if state is not None:
            asked = sa.exists().where(inbox.c.run == run, inbox.c.kind.not_in([STEER, ANSWER]))
            if state == State.FAILED:  # results told by hand cannot fix a failed run, so they wait
                asked = asked.where(inbox.c.kind.not_in(TOLD))
            connection.execute(
                sa.update(runs).where(runs.c.id == run, asked).values(state=State.QUEUED.value, reason=None)
            )


def _record_live(connection: sa.Connection, run: str, changes: LedgerWrite) -> None:
    if rows := [{"run": run, **row._asdict()} for row in changes.live]:
        connection.execute(_INSERT[live_records], [{k: row[k] for k in row if k != "id"} for row in rows])
    for keys in chunks(changes.live_ended):
        ended = sa.delete(live_records).where(
            live_records.c.run == run, live_records.c.name.in_([STEP, OUTPUT])
        )
        connection.execute(ended.where(live_records.c.key.in_(keys)))


def _transact(ledger: Ledger, work: Callable[[sa.Connection], T]) -> T:
    """Write, and log a full disk once a minute. Callers keep trying, and would otherwise do so silently."""
    try:
        return ledger.db.write(work)
    except LedgerFull as error:
        if time.monotonic() - _warned_at.get(ledger, -math.inf) > _WARNING_SECONDS:
            _warned_at[ledger] = time.monotonic()
            log.warning("Waiting: %s. Runs continue as soon as there is room.", error)
        raise
