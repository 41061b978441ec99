"""Telling a problem of the worker's machine from a task's failure, and taking no tasks while there is one."""

import errno
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

_MACHINE_ERRORS = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
}
_MAX_REST_SECONDS = 30
_MAX_NOTICE_BYTES = 2000


def caused_by_machine(error: BaseException | None) -> bool:
    """Whether this error or an underlying one shows a broken disk, or no space, descriptors or RAM."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _MACHINE_ERRORS:
            return True
        error = error.__context__
    return False


def disk_problem(folder: Path) -> str | None:
    """Why programs cannot work in this folder. A disk is full with under 64 MB and under 5% of it free."""
    try:
        folder.mkdir(0o700, exist_ok=True)  # a cleaner of temporary files may have removed it
        disk = shutil.disk_usage(folder)
        if disk.free < min(64 * 2**20, disk.total // 20):
            return f"the disk of {folder.parent} is full ({disk.free >> 20} MB free)"
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(4096))
    except OSError as error:
        return f"cannot write in {folder.parent}: {error.strerror}"
    return None


def _send_notice(writer: socket.socket, message: str) -> None:
    with suppress(OSError):  # the buffer is full, so other slots have said so already
        writer.send(message.encode()[:_MAX_NOTICE_BYTES], socket.MSG_DONTWAIT)


class HealthMonitor:
    """Make it before the slots are started. They call `task_failed`, and the main process calls `check`."""

    def __init__(self, scratch: Path, free_space: Callable[[], None]) -> None:
        self.problem: str | None = None
        """Why the worker should take no tasks, as of the last `check`."""
        self._scratch, self._free_space = scratch, free_space
        self._reader, writer = socket.socketpair(type=socket.SOCK_DGRAM)
        self.task_failed = partial(_send_notice, writer)
        """Says that the machine made a task fail. It can be pickled for a spawned slot."""
        self._task_error: str | None = None
        self._rest_seconds = self._rest_until = 0.0

    def check(self, wait_seconds: float = 0) -> None:
        """Bring `problem` up to date, after waiting at most this long for a slot to report a failure."""
        self._reader.settimeout(wait_seconds)
        with suppress(TimeoutError, BlockingIOError):
            self._rest(self._reader.recv(_MAX_NOTICE_BYTES).decode(errors="ignore"))
        if problem := disk_problem(self._scratch):
            self._free_space()
            problem = disk_problem(self._scratch)
        self.problem = problem or (self._task_error if time.monotonic() < self._rest_until else None)

    def _rest(self, task_error: str) -> None:
        """The probe can pass while tasks fail, as when the disk has room for it but not for their files.

        Only another task can show whether that is over, so the worker takes none for a time that doubles
        with each failure in a row.
        """
        self._free_space()
        if (now := time.monotonic()) >= self._rest_until:
            in_a_row = now < self._rest_until + _MAX_REST_SECONDS
            self._rest_seconds = min(max(2 * self._rest_seconds * in_a_row, 2), _MAX_REST_SECONDS)
            self._task_error, self._rest_until = task_error, now + self._rest_seconds
