"""The process that stands between a worker and its programs, one program at a time.

It enforces limits even while the worker is frozen, and ends every descendant when the program ends or the
worker's socket closes, as it does on `kill -9`. It imports only the standard library.
"""

import ctypes
import errno
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from trialfleet_workers.sandboxes import meters
from trialfleet_workers.sandboxes.jobs import START_SECONDS, Job, Report, run_after
from trialfleet_workers.sandboxes.warden import LOOK_SECONDS, Warden, signal_all

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STREAMS = 7
_LIBC = ctypes.CDLL(None)


class Watch:
    """One job, from its start until nothing is left of it."""

    def __init__(self, job: Job, control: socket.socket, wakeup: int, tree: meters.Descendants) -> None:
        self.job, self.control, self.wakeup, self.tree = job, control, wakeup, tree
        self.report = Report()
        self.warden = Warden(job, tree)
        self.launcher, self.launcher_end = socket.socketpair()
        self.listening = [self.launcher.fileno()]
        self.began = self.heard = time.monotonic()

    def run(self, streams: list[int]) -> Report:
        with self.launcher:
            if self._start(streams):
                try:
                    self._follow()
                finally:
                    self._take_down()
                if self.report.status is not None:
                    self.report.limit = self.warden.last_look()
        return self.report

    def _start(self, streams: list[int]) -> bool:
        try:
            self.began = time.monotonic()
            self.child = _spawn(
                self.job, [*streams, self.launcher_end.fileno()] if self.job.launched else streams
            )
        except (OSError, ValueError) as error:  # the second is an argument that holds NUL
            self.report.errno = getattr(error, "errno", errno.EINVAL)
            return False
        finally:
            self.launcher_end.close()
            for stream in streams:
                os.close(stream)
        _tell(self.control, self.child.pid)
        return True

    @property
    def _starting(self) -> bool:
        return self.job.launched and not self.report.launcher

    @property
    def _ending(self) -> bool:
        return self.report.launcher.count("\n") > 1

    @property
    def _deadline(self) -> float:
        """The time that a sandbox takes to come up and go down is not the program's."""
        return self.heard + START_SECONDS if self._starting or self._ending else self.began + self.job.seconds

    def _follow(self) -> None:
        while self.report.limit is None:
            due = min(self._deadline, self.warden.due)
            unwanted = self._wait(due - time.monotonic(), self.control.fileno())
            self._reap()
            now = time.monotonic()
            self.report.seconds = (self.heard if self._ending else now) - self.began
            if self.child.returncode is not None or unwanted:
                self.report.status = self.child.returncode
                return
            if now > self._deadline:
                self.report.limit = "time"
            elif now >= self.warden.due:
                self.report.limit = self.warden.look(now)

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
                self.warden.account(usage)
                if pid == self.child.pid:
                    self.child.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False
        return True

    def _take_down(self) -> None:
        if self.job.after:
            self._dismantle()
        with suppress(OSError):
            os.killpg(self.child.pid, signal.SIGKILL)
        while self._reap():
            signal_all(self.tree(), signal.SIGKILL)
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


def _spawn(job: Job, streams: list[int]) -> "subprocess.Popen[bytes]":
    """Start the job with `streams` as its descriptors from 0 upwards."""
    further = range(3, len(streams))
    for number in further:
        os.dup2(streams[number], number)
    try:
        return subprocess.Popen(
            job.argv,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=further,
            env=job.env,
            cwd=job.cwd,
            start_new_session=True,
            # A sandbox has its own way not to outlive us, and without this Python can use vfork.
            preexec_fn=None if job.launched else lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    finally:
        for number in further:
            os.dup2(1, number, inheritable=False)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _tell(control: socket.socket, message: object) -> None:
    with suppress(OSError):
        control.sendall(json.dumps(message).encode() + b"\n")


def serve() -> None:
    """Do the jobs that arrive on standard input, which is a socket, until it closes."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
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
