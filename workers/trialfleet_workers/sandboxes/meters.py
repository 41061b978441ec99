"""What a supervisor's descendants use, read from /proc and from their folder."""

import errno
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_LEAST_ENTRY_BYTES = 4096  # so that endless empty files reach the limit too


class Task(NamedTuple):
    pid: int
    parent: int
    state: str
    threads: int
    cpu_seconds: float
    """Its own, and that of the children that it has waited for."""
    resident_bytes: int
    started: int


def task(pid: int) -> Task | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
        cpu_seconds = sum(map(int, fields[11:15])) / _TICKS_A_SECOND
        resident = int(fields[21]) * _PAGE_BYTES
    except (OSError, IndexError):
        return None
    return Task(
        pid, int(fields[1]), fields[0].decode(), int(fields[17]), cpu_seconds, resident, int(fields[19])
    )


class Descendants:
    """The processes below this one, which as a subreaper keeps even those that were orphaned."""

    def __init__(self) -> None:
        self._strangers: set[tuple[int, int]] = set()

    def __call__(self) -> list[Task]:
        if sys.platform != "linux":
            return []
        # The inode tells a process from an earlier one with the same id.
        listed = {(int(entry.name), entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
        self._strangers &= listed
        children = defaultdict(list)
        for pid, _ in listed - self._strangers:
            if found := task(pid):
                children[found.parent].append(found)
        ours = _below([os.getpid()], children)
        # One whose parent ended during the scan is neither, and is read again next time.
        others = {one.pid for one in _below([0, *(pid for pid, _ in self._strangers)], children)}
        self._strangers |= {key for key in listed if key[0] in others and key[0] != os.getpid()}
        return ours


def _below(roots: Iterable[int], children: dict[int, list[Task]]) -> list[Task]:
    found = [child for root in roots for child in children.pop(root, ())]
    for one in found:
        found += children.pop(one.pid, ())
    return found


def exceeds_memory(tasks: list[Task], limit_bytes: int) -> bool:
    """Pages that several processes share count once. That is slower to learn, so it is asked second."""
    return sum(one.resident_bytes for one in tasks) > limit_bytes and sum(map(_share, tasks)) > limit_bytes


def _share(one: Task) -> int:
    try:
        with open(f"/proc/{one.pid}/smaps_rollup", "rb") as file:
            return sum(int(line.split()[1]) << 10 for line in file if line.startswith(b"Pss:"))
    except PermissionError:
        return one.resident_bytes
    except OSError:
        return 0


def disk_bytes(folder: str, tasks: Iterable[Task] = ()) -> float:
    """The space under `folder`, and in files that were deleted but are still open."""
    try:
        sizes = {(one.st_dev, one.st_ino): one.st_blocks * 512 for one in (*_walk(folder), *_deleted(tasks))}
    except OSError:
        return float("inf")
    return sum(max(size, _LEAST_ENTRY_BYTES) for size in sizes.values())


def _walk(folder: str) -> Iterator[os.stat_result]:
    pending = [folder]
    while pending:
        try:
            for entry in list(os.scandir(pending.pop())):
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # nested too deep to be measured
                raise


def _deleted(tasks: Iterable[Task]) -> Iterator[os.stat_result]:
    for one in tasks:
        with suppress(OSError):
            for entry in list(os.scandir(f"/proc/{one.pid}/fd")):
                status = entry.stat()
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    yield status
