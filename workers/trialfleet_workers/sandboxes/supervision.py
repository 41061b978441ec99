"""The worker's side of a supervisor: sending it a job, and reading the program's output meanwhile."""

import atexit
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.sandboxes.interface import Launch
from trialfleet_workers.sandboxes.jobs import Job, Report, run_after
from trialfleet_workers.sandboxes.output import MAX_OUTPUT_BYTES, Output

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from trialfleet_workers.sandboxes.supervisor import serve; serve()"
)
_CHUNK_BYTES = 2**16
_STOP_POLL_SECONDS = 0.05


class _Supervisor:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOT, str(Path(__file__).parents[2])],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                start_new_session=True,  # a signal to the worker's group must not end it before its program
            )
        _alive.add(self)

    def dismiss(self) -> None:
        """Return once its program, if it has one, is gone."""
        _alive.discard(self)
        self.control.close()
        self.process.wait()


# Supervisors are kept between jobs, because starting Python costs several times what Bubblewrap does.
_alive: set[_Supervisor] = set()
_idle: list[_Supervisor] = []


@atexit.register
def _dismiss_idle() -> None:
    while _idle:
        _idle.pop().dismiss()


def _disown() -> None:
    """A forked copy of a socket would hide the worker's death from its supervisor."""
    for supervisor in _alive:
        supervisor.control.close()
    _alive.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_disown)


def _take() -> _Supervisor:
    with suppress(IndexError):
        while (supervisor := _idle.pop()).process.poll() is not None:
            supervisor.dismiss()
        return supervisor
    return _Supervisor()


def supervise(job: Job, launch: Launch, complaints: Output | None = None) -> Report:
    """Run `job` with the streams of `launch`. `complaints` gets what a sandbox itself prints."""
    if launch.stop.is_set():
        raise Fault("the program was not started, because the task was stopped", FaultKind.STOPPED)
    outputs = [launch.stdout, launch.stderr, *([complaints or Output()] if job.launched else [])]
    try:
        group, report = _converse(_take(), job, launch, outputs)
    except OSError as error:
        raise Fault(f"the worker could not supervise the program: {error}") from None
    if report is None:
        _clear_up(job, group)
    if launch.stop.is_set() and (report is None or report.status is None):
        raise Fault("the program was ended, because the task was stopped", FaultKind.STOPPED)
    if report and _flooded(launch):
        report.limit = "output"
    if report is None or report.interrupted:
        raise Fault("the program's supervisor was ended from outside")
    return report


def _converse(
    supervisor: _Supervisor, job: Job, launch: Launch, outputs: list[Output]
) -> tuple[int | None, Report | None]:
    """The two things that a supervisor says, unless it is killed: the id of the process, and its report."""
    report = None
    try:
        with ExitStack() as ours:
            readers = _send(supervisor, job, launch, len(outputs), ours)
            said = _attend(supervisor, launch, dict(zip(readers, outputs, strict=True)))
        report = next((Report(**json.loads(line)) for line in said if line.startswith(b"{")), None)
        return next((int(line) for line in said if line.isdigit()), None), report
    finally:
        if report is None or report.interrupted or launch.stop.is_set() or _flooded(launch):
            supervisor.dismiss()
        else:
            _idle.append(supervisor)


def _send(supervisor: _Supervisor, job: Job, launch: Launch, pipes: int, ours: ExitStack) -> Sequence[int]:
    """Send the job with its streams, and return the ends that the worker reads."""
    with ExitStack() as theirs:
        readers, writers = zip(*(_pipe(ours, theirs) for _ in range(pipes)), strict=True)
        streams = [_input(launch, theirs), *writers[:2]]
        if job.launched:
            streams = [theirs.enter_context(open(os.devnull)).fileno(), writers[2], writers[2], *streams]
        socket.send_fds(supervisor.control, [b"."], streams)
    supervisor.control.sendall(json.dumps(vars(job)).encode() + b"\n")
    return readers


def _input(launch: Launch, theirs: ExitStack) -> int:
    """A file, so that a program which never reads its input blocks nobody."""
    path = launch.workspace.root / "input"
    path.write_bytes(launch.stdin)
    path.chmod(0o644)
    return theirs.enter_context(path.open("rb", buffering=0)).fileno()


def _pipe(ours: ExitStack, theirs: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    ours.callback(os.close, reader)
    theirs.callback(os.close, writer)
    if sys.platform == "linux":
        os.fchmod(writer, 0o622)  # a program that runs as another user may still open /dev/stdout
    return reader, writer


def _attend(supervisor: _Supervisor, launch: Launch, pipes: dict[int, Output]) -> list[bytes]:
    """Read until the supervisor has reported, or gone, and the pipes are empty."""
    control, heard, waiting = supervisor.control, b"", True
    with selectors.PollSelector() as selector:
        for stream in (control.fileno(), *pipes):
            selector.register(stream, selectors.EVENT_READ)
        while (ready := selector.select(_STOP_POLL_SECONDS if waiting else 0)) or waiting:
            for key, _ in ready:
                chunk = os.read(key.fd, _CHUNK_BYTES)
                if key.fd in pipes:
                    pipes[key.fd].feed(chunk)
                else:
                    heard += chunk
                    waiting = bool(chunk) and not heard.endswith(b"}\n")
                if not chunk:
                    selector.unregister(key.fd)
            if launch.stop.is_set() or _flooded(launch):
                with suppress(OSError):
                    control.shutdown(socket.SHUT_WR)
            if not waiting and not heard.endswith(b"}\n"):
                break  # with its supervisor gone, the program could write for ever
    for output in pipes.values():
        output.close()
    return heard.split(b"\n")[:-1]


def _flooded(launch: Launch) -> bool:
    return launch.stdout.size + launch.stderr.size > MAX_OUTPUT_BYTES


def _clear_up(job: Job, group: int | None) -> None:
    """Do what can still be done in place of a supervisor that was killed."""
    if group:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    run_after(job)
