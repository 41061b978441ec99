"""Recognising that the disk under a ledger is full."""

import errno
import os
from pathlib import Path
from tempfile import TemporaryFile

import sqlalchemy as sa

from trialfleet_core.errors import Unreachable

PROBE_BYTES = 128 * 1024
"""The size of a test write, which is about that of one of a run's transactions."""


class LedgerFull(Unreachable):
    """A write failed for lack of disk space. Nothing of it was recorded, and it can be tried again."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the disk that holds the ledger at {name} is full; free some space on it")


def write_probe_file(folder: Path) -> None:
    """Raise `OSError` unless a file can be written in the folder. Nothing is left behind."""
    with TemporaryFile(dir=folder) as file:
        file.write(os.urandom(PROBE_BYTES))  # random, so that no file system can compress it


def is_full(folder: Path) -> bool:
    """Writing a file also detects an exhausted quota, which the figure for free space does not show."""
    try:
        write_probe_file(folder)
    except OSError as error:
        return means_full(error, None)
    return False


def means_full(error: Exception, sqlite_file: Path | None) -> bool:
    """Whether a database's or the operating system's error was caused by a full disk."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    cause = error.orig if isinstance(error, sa.exc.DBAPIError) else error
    if sqlite_file is None:
        # An error in connecting to PostgreSQL has no code, only the server's text.
        return getattr(cause, "sqlstate", None) == "53100" or os.strerror(errno.ENOSPC) in str(cause)
    # SQLite reports a full disk as a plain I/O error when it cannot create or extend its shared index.
    code = getattr(cause, "sqlite_errorname", "")
    unspecific = code.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN"))
    return code == "SQLITE_FULL" or (unspecific and is_full(sqlite_file.parent))
