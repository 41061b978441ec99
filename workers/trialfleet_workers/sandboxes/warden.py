"""Holding a program to its limits by looking at it often, which needs no cgroup and no privilege."""

import math
import os
import resource
import signal
import time
from contextlib import suppress

from trialfleet_workers.sandboxes import meters
from trialfleet_workers.sandboxes.jobs import Job

LOOK_SECONDS = 0.02
_BURST_SECONDS = 0.1


class Warden:
    def __init__(self, job: Job, tree: meters.Descendants) -> None:
        self._job, self._tree = job, tree
        self._pinned_bytes = meters.disk_bytes(job.folder) if job.disk_bytes else 0
        self._looked = self._disk_due = time.monotonic()
        self._peak_bytes = 0
        self._reaped_cpu_seconds = self._cpu_seconds = self._cpu_debt = 0.0
        has_limits = job.memory_bytes or job.processes or job.cpus or job.disk_bytes
        self.due = self._looked + LOOK_SECONDS if has_limits else math.inf
        """When to look next. Looks that are costly are spaced more widely."""

    def account(self, usage: resource.struct_rusage) -> None:
        """Count a process that has ended."""
        self._peak_bytes = max(self._peak_bytes, usage.ru_maxrss << 10)
        self._reaped_cpu_seconds += usage.ru_utime + usage.ru_stime

    def look(self, now: float) -> str | None:
        """The limit that has been passed, if any."""
        job, before = self._job, time.process_time()
        tasks = self._tree()
        if job.processes and sum(one.threads for one in tasks) > job.processes:
            return "processes"
        if self._was_culled() or (job.memory_bytes and meters.exceeds_memory(tasks, job.memory_bytes)):
            return "memory"
        self.due = now + max(LOOK_SECONDS, 20 * (time.process_time() - before))
        if now >= self._disk_due:
            if self._exceeds_disk(tasks):
                return "disk"
            self._disk_due = now + 50 * (time.process_time() - before)
        if job.cpus:
            self._throttle(tasks, job.cpus, now)
        return None

    def last_look(self) -> str | None:
        """Catch a program that passed a limit and ended between two looks."""
        if self._job.memory_bytes and self._peak_bytes > self._job.memory_bytes:
            return "memory"
        return "disk" if self._exceeds_disk([]) else None

    def _was_culled(self) -> bool:
        """The rest of the program would otherwise wait for that process until its time is up."""
        return self._job.memory_sign is not None and os.path.exists(self._job.memory_sign)

    def _exceeds_disk(self, tasks: list[meters.Task]) -> bool:
        limit = self._job.disk_bytes
        return limit is not None and meters.disk_bytes(self._job.folder, tasks) > limit + self._pinned_bytes

    def _throttle(self, tasks: list[meters.Task], cpus: float, now: float) -> None:
        """Hold the program still while it has had more than its share, as a cgroup's quota would."""
        seen = self._reaped_cpu_seconds + sum(one.cpu_seconds for one in tasks)
        used = max(seen, self._cpu_seconds)  # a child that ends during a look is missed until the next
        was_held = self._cpu_debt > 0
        debt = self._cpu_debt + used - self._cpu_seconds - cpus * (now - self._looked)
        self._cpu_debt, self._cpu_seconds, self._looked = max(debt, -_BURST_SECONDS * cpus), used, now
        if was_held or self._cpu_debt > 0:
            signal_all(tasks, signal.SIGSTOP if self._cpu_debt > 0 else signal.SIGCONT)


def signal_all(tasks: list[meters.Task], number: int) -> None:
    for one in tasks:
        with suppress(OSError):
            os.kill(one.pid, number)
