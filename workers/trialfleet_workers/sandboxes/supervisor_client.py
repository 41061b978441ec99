"""The worker's side of a supervisor: sending it a program to run, and reading that program's output."""

import atexit
import errno
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import termios
import tty
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.platforms import PORTABLE_VARIABLE, uses_linux_calls
from trialfleet_workers.sandboxes.interface import Launch
from trialfleet_workers.sandboxes.output import MAX_OUTPUT_BYTES, Output
from trialfleet_workers.sandboxes.supervisor_messages import (
    TERMINATE,
    ProcessReport,
    ProcessSpec,
    run_cleanup,
)

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from trialfleet_workers.sandboxes.supervisor import serve; serve()"
)
_CHUNK_BYTES = 2**16
_STOP_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.05, 0.5
"""A request to stop is looked for less often while a program is silent, since a machine may run hundreds."""
_TERMINAL_SIZE = (50, 500)  # It is wide, because programs cut or wrap their lines to fit.


class _Supervisor:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOT, str(Path(__file__).parents[2])],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=env if uses_linux_calls() else env | {PORTABLE_VARIABLE: "1"},
                # A signal to the worker's process group must not kill the supervisor before the program.
                start_new_session=True,
            )
        _alive.add(self)

    def close(self) -> None:
        """Stop the supervisor, and wait until it and its program have ended."""
        _alive.discard(self)
        self.control.close()
        self.process.wait()


# Supervisors are reused, because starting Python takes several times as long as starting Bubblewrap.
_alive: set[_Supervisor] = set()
_idle: list[_Supervisor] = []


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _forget_after_fork() -> None:
    """Close the sockets in a forked child. An open copy would hide the worker's death from its supervisor."""
    for supervisor in _alive:
        supervisor.control.close()
    _alive.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def _acquire() -> _Supervisor:
    with suppress(IndexError):
        while (supervisor := _idle.pop()).process.poll() is not None:
            supervisor.close()
        return supervisor
    return _Supervisor()


def supervise(spec: ProcessSpec, launch: Launch, sandbox_output: Output | None = None) -> ProcessReport:
    """Run `spec` with the streams of `launch`. `sandbox_output` receives what the sandbox itself prints."""
    if launch.stop.is_set():
        raise Fault("the program was not started, because the task was stopped", FaultKind.STOPPED)
    outputs = [launch.stdout, launch.stderr, *([sandbox_output or Output()] if spec.uses_launcher else [])]
    try:
        group, report = _exchange(_acquire(), spec, launch, outputs)
    except OSError as error:
        raise Fault(f"the worker could not supervise the program: {error}") from None
    if report is None:
        _clean_up(spec, group)
    if launch.stop.is_set() and (report is None or report.status is None):
        raise Fault("the program was ended, because the task was stopped", FaultKind.STOPPED)
    if report and _exceeded_output_limit(launch):
        report.limit = "output"
    if report is None or report.interrupted:
        raise Fault("the program's supervisor was ended from outside")
    return report


def _exchange(
    supervisor: _Supervisor, spec: ProcessSpec, launch: Launch, outputs: list[Output]
) -> tuple[int | None, ProcessReport | None]:
    """Return the program's process id and the report. Either is `None` if the supervisor died first."""
    report = None
    try:
        with ExitStack() as ours:
            readers = _send(supervisor, spec, launch, len(outputs), ours)
            lines = _read_until_report(supervisor, launch, dict(zip(readers, outputs, strict=True)))
        report = next((ProcessReport(**json.loads(line)) for line in lines if line.startswith(b"{")), None)
        return next((int(line) for line in lines if line.isdigit()), None), report
    finally:
        if report is None or report.interrupted or launch.stop.is_set() or _exceeded_output_limit(launch):
            supervisor.close()
        else:
            _idle.append(supervisor)


def _send(
    supervisor: _Supervisor, spec: ProcessSpec, launch: Launch, pipes: int, ours: ExitStack
) -> Sequence[int]:
    """Send `spec` and the program's streams to the supervisor. Return the pipe ends that the worker reads."""
    with ExitStack() as theirs:
        launch.stdout.from_terminal = launch.terminal
        ends = [_own(_terminal() if launch.stdout.from_terminal else os.pipe(), ours, theirs)]
        ends += [_own(os.pipe(), ours, theirs) for _ in range(1, pipes)]
        readers, writers = zip(*ends, strict=True)
        streams = [_input(launch, theirs), *writers[:2]]
        if launch.pipes:
            streams[:2] = launch.pipes
        if spec.uses_launcher:
            streams = [theirs.enter_context(open(os.devnull)).fileno(), writers[2], writers[2], *streams]
        socket.send_fds(supervisor.control, [b"."], streams)
    supervisor.control.sendall(
        json.dumps(vars(spec) | {"grace_seconds": launch.grace_seconds}).encode() + b"\n"
    )
    return readers


def _input(launch: Launch, theirs: ExitStack) -> int:
    """Standard input is a file, so that the worker is not blocked by a program that never reads it."""
    path = launch.workspace.input
    path.write_bytes(launch.stdin)
    path.chmod(0o644)
    return theirs.enter_context(path.open("rb", buffering=0)).fileno()


def _terminal() -> tuple[int, int]:
    """A pseudo-terminal that passes on what is written to it unchanged."""
    reader, writer = os.openpty()
    tty.setraw(writer)
    termios.tcsetwinsize(writer, _TERMINAL_SIZE)
    return reader, writer


def _own(ends: tuple[int, int], ours: ExitStack, theirs: ExitStack) -> tuple[int, int]:
    reader, writer = ends
    ours.callback(os.close, reader)
    theirs.callback(os.close, writer)
    if uses_linux_calls():
        os.fchmod(writer, 0o622)  # This lets a program that runs as another user open /dev/stdout.
    return reader, writer


def _read_until_report(supervisor: _Supervisor, launch: Launch, pipes: dict[int, Output]) -> list[bytes]:
    """Read until the supervisor has reported or died, and the pipes are empty. Return its messages."""
    control, received, waiting = supervisor.control, b"", True
    terminated, poll_seconds = False, _STOP_POLL_SECONDS
    # On macOS `poll` does not work with a terminal.
    with selectors.PollSelector() if uses_linux_calls() else selectors.DefaultSelector() as selector:
        for stream in (control.fileno(), *pipes):
            selector.register(stream, selectors.EVENT_READ)
        while (ready := selector.select(poll_seconds if waiting else 0)) or waiting:
            poll_seconds = _STOP_POLL_SECONDS if ready else min(1.2 * poll_seconds, _SLOWEST_POLL_SECONDS)
            for key, _ in ready:
                chunk = _read(key.fd) if key.fd in pipes else _receive(control, launch)
                if key.fd in pipes:
                    pipes[key.fd].feed(chunk)
                else:
                    received += chunk
                    waiting = bool(chunk) and not received.endswith(b"}\n")
                if not chunk:
                    selector.unregister(key.fd)
            if launch.stop.is_set() or _exceeded_output_limit(launch):
                with suppress(OSError):
                    control.shutdown(socket.SHUT_WR)
            elif launch.terminate.is_set() and received and not terminated:
                terminated = True
                with suppress(OSError):
                    control.sendall(TERMINATE)
            if not waiting and not received.endswith(b"}\n"):
                break  # The supervisor has died, so the program could keep writing for ever.
    for output in pipes.values():
        output.close()
    return received.split(b"\n")[:-1]


def _receive(control: socket.socket, launch: Launch) -> bytes:
    """Read from the supervisor, which may send a socket that listens inside the sandbox."""
    chunk, descriptors, _, _ = socket.recv_fds(control, _CHUNK_BYTES, 1)
    for descriptor in descriptors:
        assert launch.port
        os.set_inheritable(descriptor, False)
        launch.port.serve(socket.socket(fileno=descriptor), False)
    return chunk


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _CHUNK_BYTES)
    except OSError as error:
        if error.errno == errno.EIO:  # This is how a terminal reports that its last writer has closed it.
            return b""
        raise


def _exceeded_output_limit(launch: Launch) -> bool:
    return launch.stdout.size + launch.stderr.size > MAX_OUTPUT_BYTES


def _clean_up(spec: ProcessSpec, group: int | None) -> None:
    """Kill the program and remove its sandbox, on behalf of a supervisor that was killed."""
    if group:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    run_cleanup(spec)
