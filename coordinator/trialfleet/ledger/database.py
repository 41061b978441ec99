"""Connecting to SQLite or PostgreSQL, migrating, and trying a transaction again when the database falters."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar
from uuid import uuid4

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

from trialfleet.ledger import schema
from trialfleet_broker.urls import masked
from trialfleet_core.errors import BadInput, Unreachable

T = TypeVar("T")

PATIENCE_SECONDS = 60
"""How long a database that has answered before may stay silent before an operation gives up."""

_MIGRATION_LOCK = 0x747269616C  # any number that other users of the database are unlikely to lock
_LOCK_TIMEOUT = "55P03"  # PostgreSQL's error code


class NoLedger(BadInput):
    """A command that only reads was pointed at a SQLite file that is not there."""


class Database:
    def __init__(self, url: str, create: bool) -> None:
        self.name = masked(url)
        self._url = _parse(url)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        self.path = Path(self._url.database or "").absolute() if self.is_sqlite else None
        if self.path and not (create or self.path.exists()):
            raise NoLedger(f"there is no ledger at {self.path}; run a study here first, or set --ledger")
        self.engine = _sqlite_engine(self._url) if self.is_sqlite else _postgresql_engine(self._url)
        self.format = schema.FORMAT
        """An older format only if this process was unable to migrate the ledger, and so can only read it."""
        self._migration_error: Unreachable | None = None
        try:
            with self._migration_lock():
                self.uuid = self._open(create)
        except (sa.exc.DBAPIError, OSError) as error:
            self.engine.dispose()
            if getattr(getattr(error, "orig", None), "sqlite_errorname", None) == "SQLITE_NOTADB":
                raise self._foreign("it is not a SQLite file") from None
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
        """An insert that leaves a row with the same key as it is."""
        return (sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)).on_conflict_do_nothing()

    def insert_many(
        self, connection: sa.Connection, table: sa.Table, rows: Sequence[tuple[object, ...]]
    ) -> None:
        """Insert whole rows of plain values by the driver's fastest way. Results come by the thousand."""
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
            if self.is_sqlite:  # a transaction that reads first cannot wait for the write lock later
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in a transaction. It may run again after its commit, if the answer was lost."""
        if self._migration_error:
            raise self._migration_error
        return self._patiently(self.writing, work)

    def read(self, query: sa.Select[Any] | sa.Select[*tuple[Any, ...]], **values: object) -> list[Any]:
        return self._patiently(self.engine.connect, lambda opened: list(opened.execute(query, values).all()))

    def _patiently(
        self, connect: Callable[[], AbstractContextManager[sa.Connection]], work: Callable[[sa.Connection], T]
    ) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with connect() as connection:
                    return work(connection)
            except sa.exc.DBAPIError as error:
                if not self._passing(error) or time.monotonic() > deadline:
                    raise self._unreachable(error) from None
                time.sleep(0.1)

    def _passing(self, error: sa.exc.DBAPIError) -> bool:
        if self.is_sqlite:
            return "locked" in str(error.orig)
        return error.connection_invalidated or isinstance(error, sa.exc.OperationalError)

    def _unreachable(self, error: Exception) -> Unreachable:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        return Unreachable(f"cannot use the ledger at {self.name}: {cause}")

    def _migration_lock(self) -> AbstractContextManager[object]:
        """SQLite cannot wait its turn to switch a new file to WAL, so openers queue outside it."""
        if self.path is None:
            return nullcontext()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if (
            self.path.parent.name == ".trialfleet"
            and not (ignore := self.path.with_name(".gitignore")).exists()
        ):
            ignore.write_text("*\n")  # it often lies in a working tree
        return FileLock(f"{self.path}.lock")

    def _open(self, create: bool) -> str:
        """Return the ledger's UUID. Only a ledger that is new or old is locked for writing, to migrate it."""
        with self.engine.connect() as connection:
            found = self._format(connection)
            if self.is_sqlite:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # the file remembers it
            if found == schema.FORMAT:
                return _meta(connection)["uuid"]
        if found not in (None, *schema.FORMATS):
            raise self._too_new(found)
        try:
            self._migrate()
        except sa.exc.DBAPIError as error:
            if create or found is None:
                raise
            # A user who may only read, such as an auditor, must still be able to read an older ledger.
            self.format, self._migration_error = found, self._unreachable(error)
        with self.engine.connect() as connection:
            return _meta(connection)["uuid"]

    def _migrate(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with self.writing() as connection:
                    if not self.is_sqlite:
                        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                        # Every query of a running coordinator queues behind a waiting ALTER TABLE.
                        connection.execute(sa.text("SET LOCAL lock_timeout = '500ms'"))
                    if (found := self._format(connection)) != schema.FORMAT:
                        self._upgrade(connection, found)
                    return
            except sa.exc.DBAPIError as error:
                if getattr(error.orig, "sqlstate", None) != _LOCK_TIMEOUT or time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def _format(self, connection: sa.Connection) -> str | None:
        """`None` if there is no ledger yet, and room for one. A server's database may hold other tables."""
        tables = set(sa.inspect(connection).get_table_names())
        if {"alembic_version", "receipts"} <= tables:
            return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")))
        if others := tables if self.is_sqlite else tables & {"alembic_version", *schema.metadata.tables}:
            raise self._foreign(f'it has another program\'s table "{min(others)}"')
        return None

    def _foreign(self, why: str) -> BadInput:
        return BadInput(f"{self.name} is not a ledger: {why}; set --ledger to a ledger, or to a new place")

    def _too_new(self, found: str) -> BadInput:
        return BadInput(
            f"the ledger at {self.name} has format {found}, from a newer release than this trialfleet "
            f"{version('trialfleet')}, which reads formats up to {schema.FORMAT}; upgrade trialfleet"
        )

    def _upgrade(self, connection: sa.Connection, found: str | None) -> None:
        from alembic import command
        from alembic.config import Config

        if found not in (None, *schema.FORMATS):
            raise self._too_new(found)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "trialfleet.ledger:migrations")
        command.upgrade(config, "head")
        connection.execute(self.insert_new(schema.meta), {"key": "uuid", "value": uuid4().hex})


def _meta(connection: sa.Connection) -> dict[str, str]:
    return {row.key: row.value for row in connection.execute(sa.select(schema.meta))}


def _parse(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = sa.make_url("unknown://")
    backend = parsed.get_backend_name()
    if backend in ("postgres", "postgresql") and "@" not in (parsed.host or ""):
        return parsed.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed.set(drivername="sqlite")
    raise BadInput(
        f"the ledger {masked(url)} is not a URL such as sqlite:///path/ledger.db or "
        "postgresql://user:password@host/database (percent-encode any @ in a password)"
    )


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 30}, max_overflow=-1, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # transactions are begun by hand, in `writing`
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA cache_size=-16000")

    return engine


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    defaults = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
    url = url.update_query_dict({key: value for key, value in defaults.items() if key not in url.query})
    engine = sa.create_engine(url, pool_size=8, max_overflow=-1, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # Otherwise a client that froze or vanished inside a transaction would keep a run's row locked.
        connection.autocommit = True
        connection.execute(f"SET idle_in_transaction_session_timeout = '{PATIENCE_SECONDS // 2}s'")
        connection.autocommit = False

    return engine
