"""Asking a program to end with SIGTERM, and waiting while it saves its work."""

import os
import signal
import time

from trialfleet_workers.sandboxes.monitor import signal_all
from trialfleet_workers.sandboxes.resource_usage import Descendants, ProcessInfo, descendants_of


class Termination:
    """Each process of the program gets SIGTERM once its parent has ended, so the main process is first.

    A training script can then save while its data loaders are still alive, and one that a shell script
    started is also told.
    """

    def __init__(self, tree: Descendants, launcher: int | None, grace_seconds: float) -> None:
        """`launcher` is the process that started the program inside a sandbox."""
        self.deadline = time.monotonic() + grace_seconds
        self._tree, self._launcher = tree, launcher
        self._parent = os.getpid() if launcher is None else None
        self._signalled: set[tuple[int, int]] = set()
        for one in tree():
            if one.pid == launcher:
                # A sandbox ends with its launcher, which would end as soon as the main process does.
                signal_all([one], signal.SIGSTOP)
                self._parent = one.parent
        signal_all(self._processes(), signal.SIGCONT)  # The limit on CPU time may have paused them.

    def poll(self) -> bool:
        """Signal the processes whose turn it is. Return whether any process of the program is left."""
        # A process whose parent ends during one scan is missed by it, so an empty scan is repeated.
        processes = self._processes() or self._processes()
        alive = {one.pid for one in processes}
        due = [
            one
            for one in processes
            if one.parent not in alive and (one.pid, one.started) not in self._signalled
        ]
        self._signalled |= {(one.pid, one.started) for one in due}
        signal_all(due, signal.SIGTERM)
        return bool(processes)

    def _processes(self) -> list[ProcessInfo]:
        inside = [] if self._parent is None else descendants_of(self._parent, self._tree())
        return [one for one in inside if one.pid != self._launcher and one.state != "Z"]
