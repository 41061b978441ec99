"""Finding a program's processes with `ps`, on systems that have neither /proc nor subreapers."""

import os
import subprocess
from collections import defaultdict
from contextlib import suppress

from trialfleet_workers.sandboxes.resource_usage import Descendants, ProcessInfo, descendants_of

# These columns are the same in the `ps` of macOS and of Linux. The start time has spaces, so it is last.
_COMMAND = ["ps", "-A", *(f"-o{column}=" for column in ("pid", "ppid", "state", "rss", "time", "lstart"))]


class PsDescendants(Descendants):
    """Lists the processes in the program's session, their descendants, and any that it has listed before.

    An orphan is adopted by the system's first process, so one that has also left the session is found only
    if it was listed while its parent lived. Orphans are listed as children of this process, as on Linux.
    """

    poll_seconds = 0.2
    keeps_orphans = False

    def __init__(self) -> None:
        self.follow(0)

    def follow(self, program: int) -> None:
        self._session = program
        self._known: dict[int, ProcessInfo] = {}
        self._ended_cpu_seconds: dict[int, float] = defaultdict(float)

    def __call__(self) -> list[ProcessInfo]:
        try:
            listing = subprocess.run(_COMMAND, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):  # the program may have used up the user's processes
            return []
        everything = [parse(line) for line in listing.stdout.decode(errors="replace").splitlines()]
        members = {one.pid for one in everything if self._is_member(one)}
        rooted = [one._replace(parent=0) if one.pid in members else one for one in everything if one.parent]
        ours = {one.pid for one in descendants_of(0, rooted)}
        # `ps` leaves out the CPU time of children that have ended, which /proc adds to their parent's.
        for one in self._known.values():
            if one.pid not in ours:
                self._ended_cpu_seconds[one.parent] += one.cpu_seconds
        self._known = {
            one.pid: one._replace(
                parent=one.parent if one.parent in ours else os.getpid(),
                cpu_seconds=one.cpu_seconds + self._ended_cpu_seconds[one.pid],
            )
            for one in everything
            if one.pid in ours and one.state != "Z"
        }
        return list(self._known.values())

    def _is_member(self, one: ProcessInfo) -> bool:
        if (known := self._known.get(one.pid)) and known.started == one.started:
            return True
        with suppress(OSError):
            return 0 < self._session == os.getsid(one.pid)
        return False


def parse(line: str) -> ProcessInfo:
    """CPU time is "minutes:seconds.hundredths" on macOS, and "days-hours:minutes:seconds" on Linux."""
    pid, parent, state, kilobytes, cpu_time, *started = line.split()
    parts = reversed(cpu_time.replace("-", ":").split(":"))
    seconds = sum(float(part or 0) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
    return ProcessInfo(
        int(pid), int(parent), state[0], 1, seconds, int(kilobytes) << 10, hash(tuple(started))
    )
