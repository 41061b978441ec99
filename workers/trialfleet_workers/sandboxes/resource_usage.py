"""Measuring the CPU time, RAM and disk space that a supervisor's descendants use."""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from trialfleet_workers.platforms import uses_linux_calls

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_MIN_ENTRY_BYTES = 4096  # Empty files count as this much, so that they also reach the limit.


class ProcessInfo(NamedTuple):
    pid: int
    parent: int
    state: str
    threads: int
    cpu_seconds: float
    """The CPU time of the process and of the children that it has waited for."""
    resident_bytes: int
    started: int


def process_info(pid: int) -> ProcessInfo | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
        cpu_seconds = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND
        resident = int(fields[21]) * _PAGE_BYTES
    except (OSError, IndexError):
        return None
    return ProcessInfo(
        pid, int(fields[1]), fields[0].decode(), int(fields[17]), cpu_seconds, resident, int(fields[19])
    )


class Descendants:
    """Lists this process's descendants. That includes orphans, because the supervisor is a subreaper."""

    poll_seconds = 0.02
    """The least time between two checks of a program's limits."""
    keeps_orphans = True

    def __init__(self) -> None:
        self._unrelated: set[tuple[int, int]] = set()

    def follow(self, program: int) -> None:
        """A new program has started, in a session of its own."""

    def __call__(self) -> list[ProcessInfo]:
        # The inode distinguishes a process from an earlier one that had the same id.
        listed = {(int(entry.name), entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
        self._unrelated &= listed
        children = defaultdict(list)
        for pid, _ in listed - self._unrelated:
            if found := process_info(pid):
                children[found.parent].append(found)
        ours = _descendants_of([os.getpid()], children)
        # A process whose parent ended during the scan is in neither group, so the next scan reads it again.
        others = {one.pid for one in _descendants_of([0, *(pid for pid, _ in self._unrelated)], children)}
        self._unrelated |= {key for key in listed if key[0] in others and key[0] != os.getpid()}
        return ours


def descendants_of(root: int, processes: Iterable[ProcessInfo]) -> list[ProcessInfo]:
    children = defaultdict(list)
    for one in processes:
        children[one.parent].append(one)
    return _descendants_of([root], children)


def _descendants_of(roots: Iterable[int], children: dict[int, list[ProcessInfo]]) -> list[ProcessInfo]:
    found = [child for root in roots for child in children.pop(root, ())]
    for one in found:
        found += children.pop(one.pid, ())
    return found


def exceeds_memory(processes: list[ProcessInfo], limit_bytes: int) -> bool:
    """Shared pages count once. Reading them is slow, so it is done only if the plain sum is too high."""
    return (
        sum(one.resident_bytes for one in processes) > limit_bytes
        and sum(map(_proportional_bytes, processes)) > limit_bytes
    )


def _proportional_bytes(one: ProcessInfo) -> int:
    if not uses_linux_calls():
        return one.resident_bytes
    try:
        with open(f"/proc/{one.pid}/smaps_rollup", "rb") as file:
            return sum(int(line.split()[1]) << 10 for line in file if line.startswith(b"Pss:"))
    except PermissionError:
        return one.resident_bytes
    except OSError:
        return 0


def disk_bytes(folder: str, processes: Iterable[ProcessInfo] = ()) -> float:
    """The space under `folder`, and in files that were deleted but are still open."""
    try:
        sizes = {
            (one.st_dev, one.st_ino): one.st_blocks * 512 for one in (*_walk(folder), *_deleted(processes))
        }
    except OSError:
        return float("inf")
    return sum(max(size, _MIN_ENTRY_BYTES) for size in sizes.values())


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
            if error.errno == errno.ENAMETOOLONG:  # The folders are nested too deeply to measure.
                raise


def _deleted(processes: Iterable[ProcessInfo]) -> Iterator[os.stat_result]:
    for one in processes if uses_linux_calls() else ():
        with suppress(OSError):
            for entry in list(os.scandir(f"/proc/{one.pid}/fd")):
                status = entry.stat()
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    yield status
