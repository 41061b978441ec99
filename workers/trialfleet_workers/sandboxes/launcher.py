"""What Bubblewrap and Podman share: the paths inside the sandbox, and the launcher script.

Both tools report a killed program as if it had exited with 128 plus the signal, and both mix their own
failures into its exit code and output. The launcher is a shell script inside the sandbox that keeps these
apart. It receives the program's standard streams as descriptors 3 to 5. It writes "started" and "ended CODE"
to descriptor 6, where the shell also prints a message such as "Killed" if a signal ended the program.
"""

import os
import re
from collections.abc import Iterator
from glob import glob

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.sandboxes.excerpts import excerpt
from trialfleet_workers.sandboxes.faults import Unavailable, cannot_start
from trialfleet_workers.sandboxes.interface import Cause, Ending, Launch
from trialfleet_workers.sandboxes.output import Output
from trialfleet_workers.sandboxes.supervisor_messages import START_SECONDS, ProcessReport

WORK = "/trialfleet/work"
TEMPORARY = ("/tmp", "/dev/shm")
NOBODY = 65534
DESCRIPTORS = 4

_NAME = "trialfleet-launcher"
_START = "exec >&6 2>&6 6>&-; echo started; "
_AWAIT_PORT = "(read -r line) <&1 || exit; "
_RUN = '(exec "$@" <&3 >&4 2>&5 3<&- 4>&- 5>&-); echo "ended $?"'
_REPORT = re.compile(r"started\n(.*)ended (\d+)\n", re.DOTALL)


def shell_arguments(launch: Launch, port: int | None) -> list[str]:
    """With a `port`, the program is not started until the supervisor has opened it."""
    return ["-c", _START + (_AWAIT_PORT if port else "") + _RUN, _NAME, *launch.command]


def environment(launch: Launch) -> dict[str, str]:
    """The variables to set in the sandbox, apart from PATH and those passed on from the worker."""
    usual = {"HOME": "/tmp", "TMPDIR": "/tmp", "LANG": "C.UTF-8", "USER": "trialfleet"}
    gpu = {} if launch.gpu is None else {"CUDA_VISIBLE_DEVICES": launch.gpu}
    sockets = {name: socket_inside(name) for name in launch.sockets}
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
        yield str(socket), socket_inside(name)


def socket_inside(name: str) -> str:
    return f"/trialfleet/{name.lower()}.sock"


def devices(launch: Launch) -> list[str]:
    """The device files of all GPUs, so that CUDA_VISIBLE_DEVICES numbers them as it does on the worker."""
    return [] if launch.gpu is None else sorted(glob("/dev/nvidia*") + glob("/dev/kfd") + glob("/dev/dri"))


def chown_to_nobody(launch: Launch) -> None:
    """A root worker runs programs as the user nobody, who must own the workspace and the sockets."""
    launch.workspace.give_to(NOBODY)
    for socket in launch.sockets.values():
        os.chown(socket, NOBODY, NOBODY)


def require_start(
    sandbox: str, report: ProcessReport, sandbox_output: Output, remedy: str, kind: FaultKind
) -> None:
    """Raise unless the sandbox started. The message may quote its output, since no program has run yet."""
    if report.port_errno:
        raise Unavailable(
            f"{sandbox} could not open the gateway's port: {os.strerror(report.port_errno)}",
            "let the worker call setns, or set network = true",
        )
    if report.launcher:
        return
    if report.limit:
        raise Fault(f"{sandbox} did not start within {START_SECONDS} s, or exceeded a limit while starting")
    if report.status is not None and report.status < 0:
        raise Fault(f"{sandbox} was killed from outside by signal {-report.status}")
    printed = excerpt(sandbox_output).headline or f"exit {report.status}"
    why = os.strerror(report.errno) if report.errno else printed
    raise Unavailable(f"{sandbox} could not make a sandbox: {why}", remedy, kind)


def ending(sandbox: str, report: ProcessReport, launch: Launch, remedy: str) -> Ending:
    """How the program ended, given that the sandbox started. `remedy` is shown if the command is missing."""
    if report.limit:
        return Ending(Cause(report.limit), report.seconds)
    if not (reported := _REPORT.fullmatch(report.launcher)):
        raise Fault(f"the {sandbox} sandbox was ended from outside before its program finished")
    signal_message, code = reported[1], int(reported[2])
    if code in (126, 127) and launch.stderr.kept().startswith(_NAME.encode()):
        why = "it cannot be executed" if code == 126 else "it, or its interpreter, is not in the sandbox"
        raise cannot_start(launch.command[0], why, remedy)
    if signal_message and code > 128:
        return Ending(Cause.SIGNAL, report.seconds, code - 128)
    return Ending(Cause.EXIT, report.seconds, code)
