"""A ledger's database: opening and migrating it, and retrying transactions after transient errors."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar
from uuid import uuid4

import sqlalchemy as sa
from filelock import FileLock

from trialfleet.ledger import disk, schema
from trialfleet.ledger.engines import create_engine, parse_location
from trialfleet_broker.urls import masked
from trialfleet_core.errors import BadInput, Unreachable

T = TypeVar("T")

RETRY_SECONDS = 60
"""How long an operation is retried after transient errors, once the database has been opened."""
_PROBE_SECONDS = 2
"""How long the answer of `disk_is_full` is reused, since callers poll several times a second."""

_MIGRATION_LOCK = 0x747269616C  # any number that other users of the database are unlikely to lock
_LOCK_TIMEOUT = "55P03"  # PostgreSQL's error code

# In SQLite, a transaction that starts with a read cannot wait for the write lock later.
_BEGIN_SQLITE = "BEGIN IMMEDIATE"
# Without the timeout, a client that froze or vanished in a transaction would keep a run's row locked.
_BEGIN_POSTGRESQL = f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{RETRY_SECONDS // 2}s'"


class NoLedger(BadInput):
    """A command that does not create ledgers was given a SQLite file that does not exist."""


class Database:
    def __init__(self, location: str, create: bool) -> None:
        self.name = masked(location)
        url = parse_location(location)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.path = Path(url.database or "").absolute() if self.is_sqlite else None
        if self.path and self.path.is_dir():
            inside = self.path / "ledger.db"
            raise BadInput(f"the ledger {self.name} is a folder; name a file, such as {inside}")
        if self.path and not (create or self.path.exists()):
            raise NoLedger(f"there is no ledger at {self.path}; run a study here first, or set --ledger")
        if self.path:
            disk.require_local(self.path)
        self.engine = create_engine(url)
        self.format = schema.FORMAT
        """An older format only if this process was unable to migrate the ledger, and so can only read it."""
        self._migration_error: Unreachable | None = None
        self._probed_at, self._was_full = -math.inf, False
        try:
            with self._opening_lock():
                self.uuid = self._open(create)
        except (sa.exc.DBAPIError, OSError) as error:
            self.engine.dispose()
            if getattr(getattr(error, "orig", None), "sqlite_errorname", None) == "SQLITE_NOTADB":
                raise self._not_a_ledger("it is not a SQLite file") from None
            raise self._unreachable(error) from None
        except BadInput:
            self.engine.dispose()
            raise

    @property
    def lock_folder(self) -> Path:
        """Where embedded coordinators keep their file locks."""
        return self.path.resolve().parent if self.path else Path(gettempdir())

    def select(self, table: sa.Table) -> sa.Select[*tuple[Any, ...]]:
        """Select a table's columns, with null for those that the ledger's format does not have yet."""
        columns = (c if c.info.get("since", "") <= self.format else sa.null().label(c.name) for c in table.c)
        return sa.select(*columns)

    def insert_new(self, table: sa.Table) -> sa.Insert:
        """An insert that does nothing where a row with the same key exists."""
        # The engine has imported its own dialect, and importing the other would slow every command.
        dialect = import_module(f"sqlalchemy.dialects.{self.engine.name}")
        insert: sa.Insert = dialect.insert(table).on_conflict_do_nothing()
        return insert

    def insert_many(
        self, connection: sa.Connection, table: sa.Table, rows: Sequence[tuple[object, ...]]
    ) -> None:
        """Insert thousands of whole rows quickly. It bypasses `SafeText`, so pass only ids and digests."""
        names = ", ".join(f'"{column.name}"' for column in table.c)
        if self.is_sqlite:
            marks = ", ".join("?" * len(table.c))
            connection.exec_driver_sql(f"INSERT INTO {table.name} ({names}) VALUES ({marks})", list(rows))
            return
        arrays = ", ".join(f"%b::{column.type.compile(connection.dialect)}[]" for column in table.c)
        columns = tuple(map(list, zip(*rows, strict=True)))
        connection.exec_driver_sql(
            f"INSERT INTO {table.name} ({names}) SELECT * FROM unnest({arrays})", columns
        )

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql(_BEGIN_SQLITE if self.is_sqlite else _BEGIN_POSTGRESQL)
            yield connection

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in a transaction. If the reply to the commit is lost, `work` runs a second time."""
        if self._migration_error:
            raise self._migration_error
        return self._with_retries(self.writing, work)

    def read(self, query: sa.Select[Any] | sa.Select[*tuple[Any, ...]], **values: object) -> list[Any]:
        return self._with_retries(self.engine.connect, lambda one: list(one.execute(query, values).all()))

    def file_bytes(self) -> int | None:
        """The size of a SQLite ledger, with its write-ahead log."""
        if self.path is None:
            return None
        files = (self.path, self.path.with_name(f"{self.path.name}-wal"))
        return sum(file.stat().st_size for file in files if file.exists())

    def reclaim_space(self) -> None:
        """SQLite gives the space of deleted rows back to the disk. PostgreSQL makes it free for new rows."""
        statements = (
            ["VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"]
            if self.is_sqlite
            else [f"VACUUM {', '.join(schema.metadata.tables)}"]
        )
        for statement in statements:
            self._with_retries(self.engine.connect, partial(_execute, statement))

    def disk_is_full(self) -> bool:
        """Find out by a test write that changes nothing and waits for no other writer.

        A coordinator cannot record that the disk is full, so a reader has to check for itself.
        """
        if time.monotonic() - self._probed_at > _PROBE_SECONDS:
            self._was_full = disk.is_full(self.path.parent) if self.path else self._server_is_full()
            self._probed_at = time.monotonic()
        return self._was_full

    def _server_is_full(self) -> bool:
        """Try what a coordinator does to renew a run, with a longer row, and roll it back."""
        runs = schema.runs
        active = sa.select(runs.c.id).where(runs.c.state.in_(["queued", "running"])).limit(1)
        unlocked = runs.c.id.in_(active.with_for_update(skip_locked=True))
        try:
            with self.writing() as connection:
                connection.execute(sa.update(runs).where(unlocked).values(waiting=self.name))
                connection.rollback()
        except sa.exc.DBAPIError as error:
            return disk.means_full(error, None)
        return False

    def _with_retries(
        self, connect: Callable[[], AbstractContextManager[sa.Connection]], work: Callable[[sa.Connection], T]
    ) -> T:
        deadline = time.monotonic() + RETRY_SECONDS
        while True:
            try:
                with connect() as connection:
                    return work(connection)
            except sa.exc.DBAPIError as error:
                if not self._is_transient(error) or time.monotonic() > deadline:
                    raise self._unreachable(error) from None
                time.sleep(0.1)

    def _is_transient(self, error: sa.exc.DBAPIError) -> bool:
        """A full disk does not count: the caller must hear of it at once, so that it can tell the user."""
        if self.is_sqlite:
            return "locked" in str(error.orig)
        lost = error.connection_invalidated or isinstance(error, sa.exc.OperationalError)
        return lost and not disk.means_full(error, None)

    def _unreachable(self, error: Exception) -> Unreachable:
        if disk.means_full(error, self.path):
            return disk.LedgerFull(self.name)
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        if self.path and "unable to open" in cause:  # SQLite does not say why
            try:
                disk.write_probe_file(self.path.parent)
            except OSError as reason:
                cause += f" ({reason.strerror})"
            else:  # descriptors may have been freed since
                cause += " (its permissions forbid it, or there were too many open files; see `ulimit -n`)"
        return Unreachable(f"cannot use the ledger at {self.name}: {cause}")

    def _opening_lock(self) -> AbstractContextManager[object]:
        """SQLite fails rather than waits if two processes switch a new file to WAL, so they take turns."""
        if self.path is None:
            return nullcontext()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if (
            self.path.parent.name == ".trialfleet"
            and not (ignore := self.path.with_name(".gitignore")).exists()
        ):
            ignore.write_text("*\n")  # the folder is often inside a Git working tree
        return FileLock(f"{self.path}.lock")

    def _open(self, create: bool) -> str:
        """Return the ledger's UUID. Only a ledger that is new or old is locked for writing, to migrate it."""
        with self.engine.connect() as connection:
            found = self._stored_format(connection)
            if self.is_sqlite:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # the mode is stored in the file
            if found == schema.FORMAT:
                return _uuid(connection)
        try:
            self._migrate()
        except sa.exc.DBAPIError as error:
            if create or found is None:
                raise
            # A user who may only read, such as an auditor, must still be able to read an older ledger.
            self.format, self._migration_error = found, self._unreachable(error)
        with self.engine.connect() as connection:
            return _uuid(connection)

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        def upgrade(connection: sa.Connection) -> None:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                # Every query of a running coordinator queues behind an ALTER TABLE that waits for its lock.
                connection.exec_driver_sql("SET LOCAL lock_timeout = '500ms'")
            if self._stored_format(connection) != schema.FORMAT:  # another process may have been first
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", "trialfleet.ledger:migrations")
                command.upgrade(config, "head")
                connection.execute(self.insert_new(schema.meta), {"key": "uuid", "value": uuid4().hex})

        deadline = time.monotonic() + RETRY_SECONDS
        while True:
            try:
                with self.writing() as connection:
                    return upgrade(connection)
            except sa.exc.DBAPIError as error:
                if getattr(error.orig, "sqlstate", None) != _LOCK_TIMEOUT or time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def _stored_format(self, connection: sa.Connection) -> str | None:
        """`None` if there is no ledger yet and one can be created. PostgreSQL may hold other tables too."""
        tables = set(sa.inspect(connection).get_table_names())
        if {"alembic_version", "receipts"} <= tables:
            found = str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")))
            if found in schema.FORMATS:
                return found
            raise BadInput(
                f"the ledger at {self.name} has format {found}, from a newer release than this trialfleet "
                f"{version('trialfleet')}, which reads formats up to {schema.FORMAT}; upgrade trialfleet"
            )
        if others := tables if self.is_sqlite else tables & {"alembic_version", *schema.metadata.tables}:
            raise self._not_a_ledger(f'it has another program\'s table "{min(others)}"')
        return None

    def _not_a_ledger(self, why: str) -> BadInput:
        return BadInput(f"{self.name} is not a ledger: {why}; set --ledger to a ledger, or to a new place")


def _execute(statement: str, connection: sa.Connection) -> None:
    connection.exec_driver_sql(statement).close()


def _uuid(connection: sa.Connection) -> str:
    return str(connection.scalar(sa.select(schema.meta.c.value).where(schema.meta.c.key == "uuid")))
