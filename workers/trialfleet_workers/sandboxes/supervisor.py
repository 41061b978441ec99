"""The process that stands between a worker and its programs, one program at a time.

It enforces limits even while the worker is frozen, and ends every descendant when the program ends or the
worker's socket closes, as it does on `kill -9`. It imports only the standard library.
"""

import ctypes
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from trialfleet_workers.sandboxes import meters

START_SECONDS = 120
LOOK_SECONDS = 0.02
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STREAMS = 7
_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str
    seconds: float
    launched: bool = False
    """The program runs behind the launcher, and its time counts from the launcher's first word."""
    folder: str = ""
    disk_bytes: int | None = None
    memory_bytes: int | None = None
    processes: int | None = None
    cpus: float | None = None
    after: Sequence[Sequence[str]] = ()
    """Commands that take the sandbox down, run however the job ends."""


@dataclass
class Report:
    status: int | None = None
    """The exit code, or minus the signal; `None` if the supervisor ended it."""
    seconds: float = 0
    limit: str | None = None
    errno: int | None = None
    """Why `argv` could not be executed."""
    launcher: str = ""
    after: list[str] = field(default_factory=list)


class Watch:
    """One job, from its start until nothing is left of it."""

    def __init__(self, job: Job, control: socket.socket, wakeup: int, tree: meters.Descendants) -> None:
        self.job, self.control, self.wakeup, self.tree = job, control, wakeup, tree
        self.report = Report()
        self.pinned_bytes = meters.disk_bytes(job.folder) if job.disk_bytes else 0
        self.launcher, self.launcher_end = socket.socketpair()
        self.listening = [self.launcher.fileno()]
        self.began = self.heard = self.looked = self.disk_due = self.look_due = time.monotonic()
        self.peak_bytes = 0
        self.reaped_cpu_seconds = self.cpu_seconds = self.cpu_debt = 0.0

    def run(self, streams: list[int]) -> Report:
        with self.launcher:
            if self._start(streams):
                try:
                    self._follow()
                finally:
                    self._take_down()
                self._check_peaks()
        return self.report

    def _start(self, streams: list[int]) -> bool:
        placed = [*streams, self.launcher_end.fileno()] if self.job.launched else streams
        try:
            self.began = time.monotonic()
            self.child = subprocess.Popen(
                self.job.argv,
                env=self.job.env,
                cwd=self.job.cwd,
                close_fds=False,
                start_new_session=True,
                preexec_fn=lambda: _settle(placed),
            )
        except OSError as error:
            self.report.errno = error.errno
            return False
        finally:
            self.launcher_end.close()
            for stream in streams:
                os.close(stream)
        self.look_due = self.disk_due = time.monotonic() + LOOK_SECONDS
        _tell(self.control, self.child.pid)
        return True

    @property
    def _starting(self) -> bool:
        return self.job.launched and not self.report.launcher

    def _follow(self) -> None:
        while self.report.limit is None:
            deadline = self.began + (START_SECONDS if self._starting else self.job.seconds)
            unwanted = self._wait(min(deadline, self.look_due) - time.monotonic(), self.control.fileno())
            self._reap()
            now = time.monotonic()
            said_end = self.report.launcher.count("\n") > 1
            self.report.seconds = (self.heard if said_end else now) - self.began
            if self.child.returncode is not None or unwanted:
                self.report.status = self.child.returncode
                return
            if now - self.began > (START_SECONDS if self._starting else self.job.seconds):
                self.report.limit = "time"
            elif now >= self.look_due:
                self.report.limit = self._look(now)

    def _wait(self, seconds: float, *others: int) -> bool:
        """Sleep until something happens. True if one of `others` is ready."""
        ready = select.select([self.wakeup, *self.listening, *others], [], [], max(seconds, 0))[0]
        if self.wakeup in ready:
            os.read(self.wakeup, 4096)
        if self.launcher.fileno() in ready:
            self._hear()
        return any(other in ready for other in others)

    def _hear(self) -> None:
        if not (words := self.launcher.recv(4096)):
            self.listening = []
            return
        self.heard = time.monotonic()
        if self._starting:
            self.began = self.heard
        self.report.launcher = (self.report.launcher + words.decode(errors="replace"))[:4096]

    def _reap(self) -> bool:
        """Collect the children that have ended. True if any is left."""
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss << 10)
                self.reaped_cpu_seconds += usage.ru_utime + usage.ru_stime
                if pid == self.child.pid:
                    self.child.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False
        return True

    def _look(self, now: float) -> str | None:
        """The limit that has been passed, if any. Looks are spaced so that they cost little."""
        job, cost = self.job, time.process_time()
        if not (job.memory_bytes or job.processes or job.cpus or job.disk_bytes):
            self.look_due = float("inf")
            return None
        tasks = self.tree()
        if job.processes and sum(one.threads for one in tasks) > job.processes:
            return "processes"
        if job.memory_bytes and meters.exceeds_memory(tasks, job.memory_bytes):
            return "memory"
        self.look_due = now + max(LOOK_SECONDS, 20 * (time.process_time() - cost))
        if job.disk_bytes and now >= self.disk_due:
            if meters.disk_bytes(job.folder, tasks) - self.pinned_bytes > job.disk_bytes:
                return "disk"
            self.disk_due = now + max(LOOK_SECONDS, 50 * (time.process_time() - cost))
        if job.cpus:
            self._throttle(tasks, job.cpus, now)
        return None

    def _throttle(self, tasks: list[meters.Task], cpus: float, now: float) -> None:
        """Hold the program still while it has had more than its share, as a cgroup's quota would."""
        used = self.reaped_cpu_seconds + sum(one.cpu_seconds for one in tasks)
        held = self.cpu_debt > 0
        debt = self.cpu_debt + used - self.cpu_seconds - cpus * (now - self.looked)
        self.cpu_debt, self.cpu_seconds, self.looked = max(debt, -0.1 * cpus), used, now
        if held or self.cpu_debt > 0:
            _signal(tasks, signal.SIGSTOP if self.cpu_debt > 0 else signal.SIGCONT)

    def _take_down(self) -> None:
        if self.job.after:
            self._dismantle()
        with suppress(OSError):
            os.killpg(self.child.pid, signal.SIGKILL)
        while self._reap():
            _signal(self.tree(), signal.SIGKILL)
            self._wait(LOOK_SECONDS)
        self._wait(0)

    def _dismantle(self) -> None:
        # A container engine that is killed halfway through its work leaves debris, so it gets a moment.
        patience = time.monotonic() + 10
        while self._starting and self._reap() and self.child.returncode is None:
            if time.monotonic() > patience:
                self.child.kill()
            self._wait(LOOK_SECONDS)
        self.report.after = run_after(self.job)
        patience = time.monotonic() + 5
        while self._reap() and time.monotonic() < patience:
            self._wait(LOOK_SECONDS)

    def _check_peaks(self) -> None:
        """Catch a program that passed a limit and ended between two looks."""
        job, report = self.job, self.report
        if report.limit is None and report.status is not None:
            if job.memory_bytes and self.peak_bytes > job.memory_bytes:
                report.limit = "memory"
            elif job.disk_bytes and meters.disk_bytes(job.folder) - self.pinned_bytes > job.disk_bytes:
                report.limit = "disk"


def run_after(job: Job) -> list[str]:
    answers = [""] * len(job.after)
    for index, argv in enumerate(job.after):
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                argv, env=job.env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
            )
            answers[index] = done.stdout.decode(errors="replace")
    return answers


def _settle(streams: list[int]) -> None:
    """In the child, before it executes the program."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _signal(tasks: list[meters.Task], number: int) -> None:
    for one in tasks:
        with suppress(OSError):
            os.kill(one.pid, number)


def _tell(control: socket.socket, message: object) -> None:
    with suppress(OSError):
        control.sendall(json.dumps(message).encode() + b"\n")


def serve() -> None:
    """Do the jobs that arrive on standard input, which is a socket, until it closes."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for _ in range(3, _STREAMS):  # keep these numbers free for the streams of programs
        os.open(os.devnull, os.O_RDONLY)
    control = socket.socket(fileno=0)
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: control.shutdown(socket.SHUT_RD))
    tree, lines = meters.Descendants(), control.makefile("rb")
    with suppress(ConnectionError):
        while (streams := socket.recv_fds(control, 1, _STREAMS)[1]) and (line := lines.readline())[
            -1:
        ] == b"\n":
            for stream in streams:
                os.set_inheritable(stream, False)
            _tell(control, vars(Watch(Job(**json.loads(line)), control, wakeup, tree).run(streams)))
