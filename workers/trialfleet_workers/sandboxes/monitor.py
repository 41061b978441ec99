"""Enforcing a program's limits by polling, which needs no cgroup and no privilege."""

import math
import os
import resource
import signal
import sys
import time
from contextlib import suppress

from trialfleet_workers.sandboxes import resource_usage
from trialfleet_workers.sandboxes.supervisor_messages import ProcessSpec

POLL_SECONDS = 0.02
_BURST_SECONDS = 0.1
_LIST_SECONDS = 1
"""How often a program without limits has its processes listed, where that is the only way to know orphans."""
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class ResourceMonitor:
    def __init__(self, spec: ProcessSpec, tree: resource_usage.Descendants) -> None:
        self._spec, self._tree = spec, tree
        self._pinned_bytes = resource_usage.disk_bytes(spec.folder) if spec.disk_bytes else 0
        self._last_poll = self._disk_due = time.monotonic()
        self._peak_bytes = 0
        self.throttles = True
        self._reaped_cpu_seconds = self._cpu_seconds = self._cpu_debt = 0.0
        has_limits = spec.memory_bytes or spec.processes or spec.cpus or spec.disk_bytes
        without_limits = math.inf if tree.keeps_orphans else _LIST_SECONDS
        self._interval = tree.poll_seconds if has_limits else without_limits
        self.due = self._last_poll + self._interval
        """When to poll next. A slow poll is followed by a longer wait, which bounds the CPU cost."""

    def record_exit(self, usage: resource.struct_rusage) -> None:
        """Record the resource usage of a process that has ended."""
        self._peak_bytes = max(self._peak_bytes, usage.ru_maxrss * _MAXRSS_BYTES)
        self._reaped_cpu_seconds += usage.ru_utime + usage.ru_stime

    def poll(self, now: float) -> str | None:
        """Return the limit that the program has exceeded, if any, and throttle its CPU use."""
        spec, before = self._spec, time.process_time()
        processes = self._tree()
        if spec.processes and sum(one.threads for one in processes) > spec.processes:
            return "processes"
        if self._was_oom_killed() or (
            spec.memory_bytes and resource_usage.exceeds_memory(processes, spec.memory_bytes)
        ):
            return "memory"
        self.due = now + max(self._interval, 20 * (time.process_time() - before))
        if now >= self._disk_due:
            if self._exceeds_disk(processes):
                return "disk"
            self._disk_due = now + 50 * (time.process_time() - before)
        if spec.cpus and self.throttles:
            self._throttle(processes, spec.cpus, now)
        return None

    def final_check(self) -> str | None:
        """Return a limit that the program exceeded between the last poll and its end, if any."""
        if self._spec.memory_bytes and self._peak_bytes > self._spec.memory_bytes:
            return "memory"
        return "disk" if self._exceeds_disk([]) else None

    def _was_oom_killed(self) -> bool:
        """After such a kill, the other processes might wait for the dead one until the timeout."""
        return self._spec.oom_file is not None and os.path.exists(self._spec.oom_file)

    def _exceeds_disk(self, processes: list[resource_usage.ProcessInfo]) -> bool:
        limit = self._spec.disk_bytes
        return (
            limit is not None
            and resource_usage.disk_bytes(self._spec.folder, processes) > limit + self._pinned_bytes
        )

    def _throttle(self, processes: list[resource_usage.ProcessInfo], cpus: float, now: float) -> None:
        """Pause the program while it has used more than its share of CPU time, as a cgroup quota would."""
        seen = self._reaped_cpu_seconds + sum(one.cpu_seconds for one in processes)
        # A child that ends during a poll is missed until the next poll, so the total can appear to fall.
        used = max(seen, self._cpu_seconds)
        was_paused = self._cpu_debt > 0
        debt = self._cpu_debt + used - self._cpu_seconds - cpus * (now - self._last_poll)
        self._cpu_debt, self._cpu_seconds, self._last_poll = max(debt, -_BURST_SECONDS * cpus), used, now
        if was_paused or self._cpu_debt > 0:
            signal_all(processes, signal.SIGSTOP if self._cpu_debt > 0 else signal.SIGCONT)


def signal_all(processes: list[resource_usage.ProcessInfo], number: int) -> bool:
    """Return whether any of them got the signal."""
    signalled = False
    for one in processes:
        with suppress(OSError):
            os.kill(one.pid, number)
            signalled = True
    return signalled
