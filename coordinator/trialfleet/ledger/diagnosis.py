"""What `doctor` does to find out whether a run could be recorded in a ledger."""

import os
from pathlib import Path
from uuid import uuid4

import sqlalchemy as sa

from trialfleet.ledger import disk
from trialfleet.ledger.database import Database
from trialfleet.ledger.engines import parse_location
from trialfleet.ledger.schema import attempts, inbox, payloads, receipts, results, runs
from trialfleet_core.errors import TrialfleetError, Unreachable

_REMEDIES = {
    "is full": "free some space on its disk; waiting runs then continue by themselves",
    "read-only transaction": "use the primary server, with default_transaction_read_only off",
    "permission denied for": (
        "grant this user SELECT, INSERT, UPDATE and DELETE on the ledger's tables and USAGE on their "
        "sequence; to create a ledger it needs CREATE on the schema"
    ),
    "must be owner": "open the ledger once as the owner of its tables, which migrates it to this release",
    "readonly database": "give this user write access to the file and its folder, or set --ledger",
    "read-only file system": "set --ledger to a place that can be written",
    "permission denied": "give this user write access to the file and its folder, or set --ledger",
    "codec not available": "use a database created with ENCODING 'UTF8'",
    "connection": "check that the server is running, and the host, port, database and login in the URL",
}


def check_writable(db: Database) -> None:
    """Make each kind of write that a run makes, and roll it back. Raises `Unreachable`."""

    def work(connection: sa.Connection) -> None:
        # Statements that touch no row are enough to check the user's privileges.
        for table in (runs, receipts, results, attempts):
            connection.execute(
                sa.insert(table).from_select(list(table.c), sa.select(table).where(sa.false()))
            )
        for table in (runs, attempts):
            connection.execute(sa.update(table).where(sa.false()).values(state=table.c.state))
        connection.execute(sa.insert(inbox), {"run": "", "kind": "doctor", "body": {}})
        connection.execute(sa.delete(inbox).where(sa.false()))
        connection.execute(sa.insert(payloads), {"digest": uuid4().hex, "body": os.urandom(disk.PROBE_BYTES)})
        connection.rollback()

    db.write(work)
    if db.disk_is_full():  # SQLite writes nothing to its disk before a commit
        raise disk.LedgerFull(db.name)


def check_creatable(location: str) -> None:
    """Raise `Unreachable` unless a SQLite ledger could be created at this location."""
    path = Path(parse_location(location).database or "").absolute()
    disk.require_local(path)
    folder = next(folder for folder in path.parents if folder.exists())
    try:
        disk.write_probe_file(folder)
    except OSError as error:
        if disk.means_full(error, None):
            raise disk.LedgerFull(str(path)) from None
        raise Unreachable(f"cannot create a ledger in {folder}: {error.strerror}") from None


def remedy_for(error: TrialfleetError) -> str | None:
    return next((remedy for words, remedy in _REMEDIES.items() if words in str(error).lower()), None)
