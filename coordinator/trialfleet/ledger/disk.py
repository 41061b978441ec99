"""Recognising that the disk under a ledger is full, or is a network file system."""

import errno
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import sqlalchemy as sa

from trialfleet_core.errors import BadInput, Unreachable
from trialfleet_workers.platforms import uses_linux_calls

PROBE_BYTES = 128 * 1024
"""The size of a test write, which is about that of one of a run's transactions."""
_MOUNTS = Path("/proc/self/mountinfo")
_NETWORK_TYPES = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "smbfs", "afpfs", "webdav"),
}
_ONE_MACHINE = "TRIALFLEET_LEDGER_ON_ONE_MACHINE"


class LedgerFull(Unreachable):
    """A write failed for lack of disk space. Nothing of it was recorded, and it can be tried again."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the disk that holds the ledger at {name} is full; free some space on it")


def require_local(sqlite_file: Path) -> None:
    """SQLite's write-ahead log is indexed in shared memory, which two machines cannot share."""
    kind = _file_system(sqlite_file)
    if kind in _NETWORK_TYPES and os.environ.get(_ONE_MACHINE) != "1":
        raise BadInput(
            f"the ledger {sqlite_file} is on a network file system ({kind}), where SQLite breaks if two "
            "machines open it. Set TRIALFLEET_LEDGER to a PostgreSQL URL, or to a file on a local disk; an "
            "existing ledger can be moved there with the files beside it while nothing uses it. If no other "
            f"machine will ever open it, set {_ONE_MACHINE}=1"
        )


def _file_system(path: Path) -> str | None:
    """The type of the file system on which the path is, or would be created."""
    with suppress(OSError):
        path = Path(os.path.realpath(path))
        if not uses_linux_calls():
            mount = subprocess.run(["mount"], capture_output=True, check=False, env={"PATH": "/sbin:/bin"})
            return listed_file_system(path, os.fsdecode(mount.stdout))
        device = next(one for one in (path, *path.parents) if one.exists()).stat().st_dev
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return None


def listed_file_system(path: Path, mounts: str) -> str | None:
    """`mount` prints "SOURCE on FOLDER (TYPE, ...)" on macOS, and "... FOLDER type TYPE (...)" on Linux."""
    listed = re.findall(r" on (/.*?) (?:type |\()([\w.-]+)(?: \(|,|\)$)", mounts, re.MULTILINE)
    types = {Path(folder): kind for folder, kind in listed}
    return next((types[folder] for folder in path.parents if folder in types), None)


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
