"""Parsing a ledger's path or URL, and configuring the connections to SQLite and PostgreSQL."""

import os
import re
from typing import Any

import sqlalchemy as sa

from trialfleet.ledger.schema import SafeText
from trialfleet_broker.urls import masked
from trialfleet_core.errors import BadInput

# A mistyped URL or a libpq connection string may hold a password, so it must not become a file's name.
_NOT_A_PATH = re.compile(r"[^/]*:|(host|hostaddr|port|dbname|user|password|service)\s*=|$|.*\0", re.DOTALL)


def parse_location(location: str) -> sa.URL:
    """Accept the path of a SQLite file, a SQLite URL or a PostgreSQL URL."""
    if not _NOT_A_PATH.match(location):
        return sa.URL.create("sqlite", database=os.path.abspath(os.path.expanduser(location)))
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.make_url("unknown://")
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql") and "@" not in (url.host or ""):
        return url.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and url.database not in (None, "", ":memory:") and "\0" not in str(url.database):
        return url.set(drivername="sqlite")
    raise BadInput(
        f'the ledger "{masked(location)}" is neither a path such as ./ledger.db nor a URL such as '
        "postgresql://user:password@host/database (percent-encode any @ in a password)"
    )


def create_engine(url: sa.URL) -> sa.Engine:
    """Its connections are in autocommit mode. `Database.writing` begins each transaction itself."""
    return _sqlite_engine(url) if url.get_backend_name() == "sqlite" else _postgresql_engine(url)


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 30}, max_overflow=-1, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA cache_size=-16000")

    return engine


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    """PgBouncer in transaction mode may give each transaction another session on the server.

    So nothing may rely on a session: no session lock, and no setting other than `client_encoding`, which
    PgBouncer carries over. Prepared statements, which make writes faster, are used only without a pooler.
    """
    defaults = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
    url = url.update_query_dict({key: value for key, value in defaults.items() if key not in url.query})
    engine = sa.create_engine(
        url,
        connect_args={"prepare_threshold": None},
        isolation_level="AUTOCOMMIT",
        pool_size=8,
        max_overflow=-1,
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "connect", insert=True)
    def use_the_encoding_of_the_database(connection: Any, _: object) -> None:
        """The server then converts no text, so it refuses none. SQL_ASCII stores any bytes, so UTF-8 too."""
        stored = connection.pgconn.parameter_status(b"server_encoding").replace(b"SQL_ASCII", b"UTF8")
        if connection.pgconn.parameter_status(b"client_encoding") != stored:
            connection.pgconn.exec_(b"SET client_encoding = '%s'" % stored)
        SafeText.encodings[engine.dialect] = connection.info.encoding

    @sa.event.listens_for(engine, "connect")
    def prepare_statements_unless_pooled(connection: Any, _: object) -> None:
        """A pooler tells its client a made-up process id, which differs from that of the real session."""
        if connection.execute("SELECT pg_backend_pid()").fetchone()[0] == connection.info.backend_pid:
            connection.prepare_threshold = 5  # psycopg's default

    return engine
