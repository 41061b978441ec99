"""What the confining sandboxes share: the view from inside, and the shell that starts the program there.

Bubblewrap and Podman both report a program that was killed as if it had exited with 128 plus the signal, and
mix their own failures into its exit code and output. The launcher keeps these apart. The program's streams
reach it as descriptors 3 to 5. It reports on 6, where a shell also remarks on a child that a signal ended.
"""

import os
import re
from collections.abc import Iterator
from glob import glob

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.sandboxes.faults import Unavailable, cannot_start
from trialfleet_workers.sandboxes.interface import Cause, Ending, Launch
from trialfleet_workers.sandboxes.jobs import START_SECONDS, Report
from trialfleet_workers.sandboxes.output import Output

WORK = "/trialfleet/work"
TEMPORARY = ("/tmp", "/dev/shm")
NOBODY = 65534
DESCRIPTORS = 4

_NAME = "trialfleet-launcher"
_SCRIPT = 'exec >&6 2>&6 6>&-; echo started; (exec "$@" <&3 >&4 2>&5 3<&- 4>&- 5>&-); echo "ended $?"'
_REPORT = re.compile(r"started\n(.*)ended (\d+)\n", re.DOTALL)


def shell_arguments(launch: Launch) -> list[str]:
    return ["-c", _SCRIPT, _NAME, *launch.command]


def environment(launch: Launch) -> dict[str, str]:
    """What is set inside, apart from PATH and the variables that come from the worker."""
    usual = {"HOME": "/tmp", "TMPDIR": "/tmp", "LANG": "C.UTF-8", "USER": "trialfleet"}
    gpu = {} if launch.gpu is None else {"CUDA_VISIBLE_DEVICES": launch.gpu}
    sockets = {name: _socket_inside(name) for name in launch.sockets}
    return {**{k: v for k, v in usual.items() if k not in launch.passed}, **gpu, **sockets, **launch.env}


def writable(launch: Launch) -> Iterator[tuple[str, str]]:
    """The worker's paths that the program may write to, each with its path inside."""
    yield str(launch.workspace.work), WORK
    for path in TEMPORARY:
        yield str(launch.workspace.tmp), path


def read_only(launch: Launch) -> Iterator[tuple[str, str]]:
    for path in sorted(launch.mounts):
        yield path, path
    for name, socket in launch.sockets.items():
        yield str(socket), _socket_inside(name)


def _socket_inside(name: str) -> str:
    return f"/trialfleet/{name.lower()}.sock"


def devices(launch: Launch) -> list[str]:
    """All of the GPUs, so that CUDA_VISIBLE_DEVICES counts them as the worker does."""
    return [] if launch.gpu is None else sorted(glob("/dev/nvidia*") + glob("/dev/kfd") + glob("/dev/dri"))


def hand_over(launch: Launch) -> None:
    """A worker that is root runs programs as nobody, who must then own what they may use."""
    launch.workspace.give_to(NOBODY)
    for socket in launch.sockets.values():
        os.chown(socket, NOBODY, NOBODY)


def require_start(sandbox: str, report: Report, complaints: Output, remedy: str, kind: FaultKind) -> None:
    """Raise unless the sandbox came up. No program has run yet, so these words are not a program's."""
    if report.launcher:
        return
    if report.limit:
        raise Fault(f"{sandbox} was not ready within {START_SECONDS} s, or within the program's limits")
    if report.status is not None and report.status < 0:
        raise Fault(f"{sandbox} was killed from outside by signal {-report.status}")
    why = os.strerror(report.errno) if report.errno else complaints.last_words() or f"exit {report.status}"
    raise Unavailable(f"{sandbox} could not make a sandbox: {why}", remedy, kind)


def ending(sandbox: str, report: Report, launch: Launch, remedy: str) -> Ending:
    """How a program ended in a sandbox that came up. `remedy` is for a command that is not there."""
    if report.limit:
        return Ending(Cause(report.limit), report.seconds)
    if not (said := _REPORT.fullmatch(report.launcher)):
        raise Fault(f"the {sandbox} sandbox was ended from outside before its program finished")
    remark, code = said[1], int(said[2])
    if code in (126, 127) and launch.stderr.kept().startswith(_NAME.encode()):
        why = "it cannot be executed" if code == 126 else "it, or its interpreter, is not in the sandbox"
        raise cannot_start(launch.command[0], why, remedy)
    if remark and code > 128:
        return Ending(Cause.SIGNAL, report.seconds, code - 128)
    return Ending(Cause.EXIT, report.seconds, code)
