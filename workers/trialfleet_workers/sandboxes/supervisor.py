"""The supervisor: a process that runs a worker's programs, one at a time.

It enforces limits even while the worker is frozen. It kills every descendant when the program ends or when
the worker's socket closes, as it does on `kill -9`. It imports only the standard library.
"""

import ctypes
import errno
import json
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import time
from contextlib import suppress

from trialfleet_workers.platforms import uses_linux_calls
from trialfleet_workers.sandboxes import resource_usage
from trialfleet_workers.sandboxes.monitor import POLL_SECONDS, ResourceMonitor, signal_all
from trialfleet_workers.sandboxes.namespace_listener import send_listener
from trialfleet_workers.sandboxes.ps import PsDescendants
from trialfleet_workers.sandboxes.supervisor_messages import (
    START_SECONDS,
    TERMINATE,
    ProcessReport,
    ProcessSpec,
    run_cleanup,
)
from trialfleet_workers.sandboxes.termination import Termination

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STREAMS = 7
_CREDENTIALS = struct.Struct("iII")  # The process, user and group that sent a message.
_LIBC = ctypes.CDLL(None)


class SupervisedProcess:
    """One run of a program, from its start until all of its processes are gone."""

    def __init__(
        self, spec: ProcessSpec, control: socket.socket, wakeup: int, tree: resource_usage.Descendants
    ) -> None:
        self.spec, self.control, self.wakeup, self.tree = spec, control, wakeup, tree
        self.report = ProcessReport()
        self.monitor = ResourceMonitor(spec, tree)
        self.launcher, self.launcher_end = socket.socketpair()
        if spec.uses_launcher:
            self.launcher.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.launcher_pid: int | None = None
        self.listening = [self.launcher.fileno()]
        self.started_at = self.last_message_at = time.monotonic()

    def run(self, streams: list[int]) -> ProcessReport:
        with self.launcher:
            if self._start(streams):
                try:
                    self._wait_for_end()
                finally:
                    self._kill_all()
                if self.report.status is not None:
                    self.report.limit = self.monitor.final_check()
        return self.report

    def _start(self, streams: list[int]) -> bool:
        try:
            self.started_at = time.monotonic()
            self.child = _spawn(
                self.spec, [*streams, self.launcher_end.fileno()] if self.spec.uses_launcher else streams
            )
        except (OSError, ValueError) as error:  # ValueError means that an argument holds NUL.
            self.report.errno = getattr(error, "errno", errno.EINVAL)
            return False
        finally:
            self.launcher_end.close()
            for stream in streams:
                os.close(stream)
        self.tree.follow(self.child.pid)
        _send(self.control, self.child.pid)
        return True

    @property
    def _starting(self) -> bool:
        return self.spec.uses_launcher and not self.report.launcher

    @property
    def _ending(self) -> bool:
        return self.report.launcher.count("\n") > 1

    @property
    def _deadline(self) -> float:
        """The time that a sandbox takes to start and stop does not count towards the program's timeout."""
        return (
            self.last_message_at + START_SECONDS
            if self._starting or self._ending
            else self.started_at + self.spec.seconds
        )

    def _wait_for_end(self) -> None:
        must_terminate, port = False, self.spec.port
        while self.report.limit is None and self.report.port_errno is None:
            due = min(self._deadline, self.monitor.due)
            message = self._await_worker(due - time.monotonic())
            if port is not None and self.launcher_pid is not None and self.report.launcher.endswith("\n"):
                self._open_port(self.launcher_pid, port)
                port = None
            self._reap()
            now = time.monotonic()
            self.report.seconds = (self.last_message_at if self._ending else now) - self.started_at
            if self.child.returncode is not None or message == b"":
                self.report.status = self.child.returncode
                return
            must_terminate |= message == TERMINATE
            if must_terminate and not self._starting:
                self._terminate()
                return
            if now > self._deadline:
                self.report.limit = "time"
            elif now >= self.monitor.due:
                self.report.limit = self.monitor.poll(now)

    def _open_port(self, launcher_pid: int, port: int) -> None:
        self.report.port_errno = send_listener(launcher_pid, port, self.control) or None
        if self.report.port_errno is None:
            with suppress(OSError):
                self.launcher.sendall(b"\n")
            self.started_at = time.monotonic()

    def _terminate(self) -> None:
        """Wait until the program has ended, its grace is over, it exceeds a limit, or the worker cancels."""
        self.report.limit = "terminated"
        self.monitor.throttles = False
        termination = Termination(self.tree, self.launcher_pid, self.spec.grace_seconds)
        while termination.poll() or (not self.spec.uses_launcher and self.child.returncode is None):
            now = time.monotonic()
            exceeded = now >= self.monitor.due and self.monitor.poll(now)
            if exceeded or now > termination.deadline or self._await_worker(POLL_SECONDS) == b"":
                break
            self._reap()
        self.report.seconds = time.monotonic() - self.started_at

    def _await_worker(self, seconds: float) -> bytes | None:
        """Like `_wait`. Return the worker's message, if there is one, which is empty if it has hung up."""
        try:
            return self.control.recv(1) if self._wait(seconds, self.control.fileno()) else None
        except ConnectionError:
            return b""

    def _wait(self, seconds: float, *others: int) -> bool:
        """Wait for a signal, the launcher, one of `others` or the timeout.

        Return whether one of `others` is ready.
        """
        ready = select.select([self.wakeup, *self.listening, *others], [], [], max(seconds, 0))[0]
        if self.wakeup in ready:
            os.read(self.wakeup, 4096)
        if self.launcher.fileno() in ready:
            self._read_launcher()
        return any(other in ready for other in others)

    def _read_launcher(self) -> None:
        data, credentials, _, _ = self.launcher.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        if not data:
            self.listening = []
            return
        self.last_message_at = time.monotonic()
        if self._starting:
            self.started_at = self.last_message_at
            self.launcher_pid = _CREDENTIALS.unpack(credentials[0][2])[0] if credentials else 0
        self.report.launcher = (self.report.launcher + data.decode(errors="replace"))[:4096]

    def _reap(self) -> bool:
        """Reap the children that have ended. Return whether any are still running."""
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                self.monitor.record_exit(usage)
                if pid == self.child.pid:
                    self.child.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False
        return True

    def _kill_all(self) -> None:
        if self.spec.cleanup:
            self._remove_sandbox()
        # Orphans that are not our children cannot be waited for, so they are listed until none is left.
        while not self.tree.keeps_orphans and signal_all(self.tree(), signal.SIGKILL):
            self._wait(POLL_SECONDS)
        with suppress(OSError):
            os.killpg(self.child.pid, signal.SIGKILL)
        while self._reap():
            signal_all(self.tree(), signal.SIGKILL)
            self._wait(POLL_SECONDS)
        self._wait(0)

    def _remove_sandbox(self) -> None:
        # Killing a container engine in the middle of its work leaves stale state behind, so it gets some
        # seconds to finish.
        deadline = time.monotonic() + 10
        while self._starting and self._reap() and self.child.returncode is None:
            if time.monotonic() > deadline:
                self.child.kill()
            self._wait(POLL_SECONDS)
        self.report.cleanup_output = run_cleanup(self.spec)
        deadline = time.monotonic() + 5
        while self._reap() and time.monotonic() < deadline:
            self._wait(POLL_SECONDS)


def _spawn(spec: ProcessSpec, streams: list[int]) -> "subprocess.Popen[bytes]":
    """Start the process with `streams` as its descriptors from 0 upwards."""
    extra = range(3, len(streams))
    for number in extra:
        os.dup2(streams[number], number)
    try:
        return subprocess.Popen(
            spec.argv,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=extra,
            env=spec.env,
            cwd=spec.cwd,
            start_new_session=True,
            # Bubblewrap and Podman have their own ways to end with the supervisor, and Python can use the
            # faster vfork when there is no preexec_fn.
            preexec_fn=None if spec.uses_launcher else lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    finally:
        for number in extra:
            os.dup2(1, number, inheritable=False)


def _prctl(option: int, value: int) -> None:
    if uses_linux_calls():
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _send(control: socket.socket, message: object) -> None:
    with suppress(OSError):
        control.sendall(json.dumps(message).encode() + b"\n")


def serve() -> None:
    """Run the programs that are requested on standard input, which is a socket, until it closes."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for _ in range(3, _STREAMS):  # Reserve these descriptor numbers for the streams of programs.
        os.open(os.devnull, os.O_RDONLY)
    control = socket.socket(fileno=0)
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: control.shutdown(socket.SHUT_RD))
    tree = resource_usage.Descendants() if uses_linux_calls() else PsDescendants()
    lines = control.makefile("rb")
    with suppress(ConnectionError):
        while (received := socket.recv_fds(control, 1, _STREAMS))[0]:
            if not (streams := received[1]):
                continue  # This is a request to terminate a program that had already ended.
            if not (line := lines.readline()).endswith(b"\n"):
                break
            for stream in streams:
                os.set_inheritable(stream, False)
            process = SupervisedProcess(ProcessSpec(**json.loads(line)), control, wakeup, tree)
            _send(control, vars(process.run(streams)))
