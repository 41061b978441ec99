"""Reading the ledger, and the few writes that need no ownership of a run."""

import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import sqlalchemy as sa

from trialfleet.ledger.database import Database
from trialfleet.ledger.disk import LedgerFull
from trialfleet.ledger.records import ACTIVE, ENDED, Attempt, LiveRow, Request, RunRow, State, read_attempts
from trialfleet.ledger.schema import (
    SafeText,
    attempts,
    inbox,
    live_records,
    meta,
    payloads,
    receipts,
    results,
    runs,
)
from trialfleet_core.digests import Json, digest
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.plan import Plan, RunConfig
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Result

T = TypeVar("T")

_RESULT = (results.c.key, results.c.body, results.c.digest, results.c.attempt, results.c.source)
# These queries are built once, because each run's owner runs them several times a second.
_REQUESTS = (
    sa.select(inbox.c.id, inbox.c.kind, inbox.c.body)
    .where(inbox.c.run == sa.bindparam("run"))
    .order_by(inbox.c.id)
)
_PAYLOADS = sa.select(payloads.c.digest, sa.cast(payloads.c.body, sa.LargeBinary)).where(
    payloads.c.digest.in_(sa.bindparam("digests", expanding=True))
)


def chunks(items: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def tombstone_key(run: str) -> str:
    return f"deleted:{digest(run.encode(errors='replace'))[:32]}"


class Ledger:
    def __init__(self, location: str, create: bool = True) -> None:
        """`location` is the path of a SQLite file, or a SQLite or PostgreSQL URL."""
        self.db = Database(location, create)
        self.uuid = self.db.uuid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.db.engine.dispose()

    def create(
        self, plan: Plan, config: RunConfig, blobs: Mapping[str, bytes], first: Receipt, inherited: int = 0
    ) -> bool:
        """Record a run, queued, with its first receipt. Return false if it was there already.

        `inherited` is the number of evaluations that it starts with.
        """
        from trialfleet_core.designs.registry import design_of  # slow to import, and `status` needs none

        for name in (plan.name, *(arm.name for arm in plan.arms), config.queue or ""):
            if SafeText.escaped(name, self.db.engine.dialect) != name:
                raise BadInput(
                    f'the encoding of the database at {self.db.name} cannot store the name "{name}"; '
                    "use a name in ASCII, or a database created with ENCODING 'UTF8'"
                )
        row: Json = {
            "id": plan.run_id,
            "name": plan.name,
            "plan": first.input,
            "config": config.to_json(),
        }
        row |= {"state": State.QUEUED.value, "created_at": time.time(), "head": first.hash, "tested": False}
        counters = dict.fromkeys(("writes", "held_until", "seconds"), 0) | {"evaluations": inherited}
        deleted = self.tombstone(plan.run_id)
        counters |= {"epoch": deleted.get("epoch", 0), "retries_reset_after": deleted.get("attempts", 0)}
        counters["bytes"] = sum(map(len, blobs.values()))
        row |= {"planned": design_of(plan).evaluations, "last_run_at": _after_every_run_of(plan.name)}
        insert = self.db.insert_new(runs).values(**row, **counters).returning(runs.c.id)

        def work(connection: sa.Connection) -> bool:
            if new := connection.scalar(insert) is not None:
                self.store(connection, blobs)
                connection.execute(sa.insert(receipts), {"run": plan.run_id, **first.to_json()})
            return new

        return self.db.write(work)

    def has_run(self, run: str) -> bool:
        return bool(self.db.read(sa.select(runs.c.id).where(runs.c.id == run)))

    def tombstone(self, run: str) -> Json:
        """What is left of a deleted run with this id, if there was one. See `deletion.py`."""
        rows = self.db.read(sa.select(meta.c.value).where(meta.c.key == tombstone_key(run)))
        return json.loads(rows[0].value) if rows else {}

    def store(self, connection: sa.Connection, blobs: Mapping[str, bytes]) -> None:
        """Insert payloads in order of digest, so that two writers of the same payloads cannot deadlock."""
        rows = [{"digest": name, "body": blobs[name]} for name in sorted(blobs)]
        if rows:
            connection.execute(self.db.insert_new(payloads), rows)

    def ask(self, run: str, kind: str, body: Json) -> bool:
        """Leave a request for the run's owner, and queue the run if it has halted.

        Return false if the run is finished, unless the request is a sheet, which amends even such a run. An
        owner that halts a run checks the inbox under the same row lock that this takes, so none is missed.
        """
        update = sa.update(runs).where(runs.c.id == run)
        if kind != "sheet":
            update = update.where(runs.c.state != State.FINISHED.value)

        def work(connection: sa.Connection) -> bool:
            at = _after_every_run_of(runs.c.name) if kind == "resume" else runs.c.last_run_at
            state = connection.scalar(update.values(last_run_at=at).returning(runs.c.state))
            if state is None:
                return False
            if state not in ACTIVE:
                connection.execute(update.values(state=State.QUEUED.value, reason=None))
            request = {"run": run, "kind": kind, "body": {**body, "halted": state not in ACTIVE}}
            connection.execute(sa.insert(inbox), request)
            return True

        return self.db.write(work)

    def leave_message(self, run: str, kind: str, body: Json) -> bool:
        """Like `ask`, but a paused run stays paused. Return false if the run has ended."""
        going_on = runs.c.state.not_in([state.value for state in ENDED])
        lock = sa.update(runs).where(runs.c.id == run, going_on).values(state=runs.c.state)

        def work(connection: sa.Connection) -> bool:
            if accepted := connection.execute(lock).rowcount == 1:
                connection.execute(sa.insert(inbox), {"run": run, "kind": kind, "body": body})
            return accepted

        return self.db.write(work)

    def mark_last_run(self, run: str) -> None:
        """Record that the run was submitted or run again just now, so that its study's name means it."""
        update = sa.update(runs).where(runs.c.id == run).values(last_run_at=_after_every_run_of(runs.c.name))
        self.db.write(lambda connection: connection.execute(update))

    def reconfigure_finished(self, run: str, config: Json) -> None:
        update = sa.update(runs).where(runs.c.id == run, runs.c.state == State.FINISHED.value)
        self.db.write(lambda connection: connection.execute(update.values(config=config)))

    def restore_domain(self, run: str, domain: str | None) -> None:
        """Put back the lease domain after a cancel: it decides whether `resume` runs the run embedded."""
        unowned = sa.update(runs).where(runs.c.id == run, runs.c.owner.is_(None)).values(lease_domain=domain)
        self.db.write(lambda connection: connection.execute(unowned))

    def requests(self, run: str) -> list[Request]:
        return [Request(*row) for row in self.db.read(_REQUESTS, run=run)]

    def runs(self, name: str | None = None, active: bool = False) -> list[RunRow]:
        """All runs, or those of one study, or the active ones, in the order of their creation."""
        query = self.db.select(runs).order_by(runs.c.created_at, runs.c.id)
        if name is not None:
            query = query.where(runs.c.name == name)
        if active:
            query = query.where(runs.c.state.in_([state.value for state in ACTIVE]))
        rows = [RunRow(*row) for row in self.db.read(query)]
        # Only coordinators ask for the active runs, and they learn of a full disk from their own writes.
        return rows if active else [self._diagnosed(row) for row in rows]

    def _diagnosed(self, row: RunRow) -> RunRow:
        """On a full disk a coordinator can neither take nor renew a run, and so looks absent or dead."""
        if row.unattended and self.db.disk_is_full():
            return replace(row, ledger_error=str(LedgerFull(self.db.name)))
        return row

    def runs_by_last_run(self, name: str) -> list[RunRow]:
        """A study's runs, ending with the one that was last submitted, run or resumed."""
        return sorted(self.runs(name), key=lambda row: row.last_run_at or row.created_at)

    def run(self, reference: str) -> RunRow:
        """Find a run by its id, by its study's name (which means the one last run), or by an id's prefix."""
        for row in self.db.read(self.db.select(runs).where(runs.c.id == reference)):
            return self._diagnosed(RunRow(*row))
        if named := self.runs_by_last_run(reference):
            return named[-1]
        every = self.runs()
        starting = [row for row in every if reference and row.id.startswith(reference)]
        if len(starting) == 1:
            return starting[0]
        if starting:
            raise BadInput(
                f'"{reference}" is the start of several runs: {", ".join(r.id for r in starting[:10])}'
            )
        hint = suggestion(reference, [row.id for row in every])
        raise BadInput(f'the ledger at {self.db.name} has no run "{reference}"{hint}')

    def receipts(self, run: str, last: bool = False) -> list[Receipt]:
        query = sa.select(*list(receipts.c)[1:]).where(receipts.c.run == run)
        query = query.order_by(receipts.c.seq.desc()).limit(1) if last else query.order_by(receipts.c.seq)
        return [Receipt(*row) for row in self.db.read(query)]

    def receipts_after(self, run: str, seq: int) -> list[Receipt]:
        query = sa.select(*list(receipts.c)[1:]).where(receipts.c.run == run, receipts.c.seq > seq)
        return [Receipt(*row) for row in self.db.read(query.order_by(receipts.c.seq))]

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]:
        """The payloads with these digests. Any that is not stored is left out."""
        return dict(row for some in chunks(list(digests)) for row in self.db.read(_PAYLOADS, digests=some))

    def results(self, run: str) -> list[tuple[Result, int]]:
        """In the order of arrival, each with the number of the last receipt that was committed then."""
        return self.results_after(run, 0)[0]

    def results_after(self, run: str, arrival: int) -> tuple[list[tuple[Result, int]], int]:
        """The `results` that came after the one with this number, and the number of the last.

        Results that an earlier format recorded have no number. They come first, and only if `arrival` is 0.
        """
        number = self.db.select(results).selected_columns.arrival
        query = sa.select(*_RESULT, results.c.second_look, results.c.after_seq, number)
        query = query.where(results.c.run == run, number > arrival if arrival else sa.true())
        rows = self.db.read(
            _as_bytes(query.order_by(number.nulls_first(), results.c.after_seq, results.c.key))
        )
        return [(Result(*row[:-2]), row[-2]) for row in rows], (rows[-1][-1] if rows else 0) or arrival

    def results_by_attempt(self, run: str) -> dict[int | None, int]:
        """How many results each attempt gave. Those that were reused or told count under `None`."""
        query = sa.select(results.c.attempt, sa.func.count()).where(results.c.run == run)
        return dict(self.db.read(query.group_by(results.c.attempt)))

    def reusable(
        self, others: Sequence[RunRow], keys: Sequence[str], holds: Callable[[Result], bool] = lambda _: True
    ) -> list[Result]:
        """Results that other runs hold for these keys, each naming the run that made it."""
        tested = {row.id for row in others if row.tested}
        found: dict[str, Result] = {}
        for some in chunks(keys):
            query = sa.select(*_RESULT, results.c.run).where(results.c.run.in_([row.id for row in others]))
            rows = self.db.read(query.where(results.c.key.in_(some)).order_by(results.c.run))
            for key, body, hashed, _, source, run in sorted(rows, key=lambda row: row.run in tested):
                if holds(result := Result(key, body, hashed, None, source or run, run in tested)):
                    found[key] = result
        return list(found.values())

    def live_records(self, run: str, after: int = 0, name: str | None = None) -> list[LiveRow]:
        """Those whose id is above `after`, in order. Steps are here only while their task has no result."""
        if self.db.format < live_records.info["since"]:
            return []
        rows = live_records.c
        query = sa.select(*(rows[field] for field in LiveRow._fields)).where(rows.run == run, rows.id > after)
        query = query if name is None else query.where(rows.name == name)
        return [LiveRow(*row) for row in self.db.read(query.order_by(rows.id))]

    def last_live_records(self, run: str, key: str, name: str, most: int) -> list[LiveRow]:
        """The newest of one task, in order."""
        if self.db.format < live_records.info["since"]:
            return []
        rows = live_records.c
        query = sa.select(*(rows[field] for field in LiveRow._fields))
        query = query.where(rows.run == run, rows.key == key, rows.name == name)
        return [LiveRow(*row) for row in self.db.read(query.order_by(rows.id.desc()).limit(most))][::-1]

    def live_counts(self, run: str) -> dict[int, int]:
        """How many records each attempt has sent, up to the last that is still here."""
        rows = live_records.c
        query = sa.select(rows.attempt, sa.func.max(rows.number) + 1).where(rows.run == run)
        return dict(self.db.read(query.group_by(rows.attempt)))

    def attempts(self, run: str) -> list[Attempt]:
        return self._attempts(run, sa.true())

    def attempts_after(self, run: str, number: int, also: Sequence[int] = ()) -> list[Attempt]:
        """The attempts numbered in `also`, and then those that were opened after attempt `number`."""
        named = (self._attempts(run, attempts.c.number.in_(some)) for some in chunks(also))
        return [one for some in named for one in some] + self._attempts(run, attempts.c.number > number)

    def _attempts(self, run: str, which: sa.ColumnElement[bool]) -> list[Attempt]:
        columns = (sa.cast(c, sa.Text) if isinstance(c.type, sa.JSON) else c for c in list(attempts.c)[1:])
        query = sa.select(*columns).where(attempts.c.run == run, which).order_by(attempts.c.number)
        return read_attempts(self.db.read(query))


def _after_every_run_of(name: str | sa.ColumnElement[str]) -> sa.ColumnElement[float]:
    """The present time, or just after the study's last run if another machine's clock put that later."""
    other = runs.alias("other")
    latest = sa.func.max(sa.func.coalesce(other.c.last_run_at, other.c.created_at))
    now = time.time()
    return (
        sa.select(sa.case((latest >= now, latest + 0.001), else_=now))
        .where(other.c.name == name)
        .scalar_subquery()
    )


def _as_bytes(query: sa.Select[*tuple[object, ...]]) -> sa.Select[*tuple[object, ...]]:
    """SQLite returns text if someone has edited a body as text, and `verify` must still read it."""
    columns = [sa.cast(c, sa.LargeBinary) if c.name == "body" else c for c in query.selected_columns]
    return query.with_only_columns(*columns)
