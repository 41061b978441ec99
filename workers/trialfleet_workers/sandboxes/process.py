"""`process` isolation: a private folder, limits and cleanup of child processes, but no confinement."""

import errno
import os
import shutil

from trialfleet_core.errors import Fault
from trialfleet_workers.platforms import uses_linux_calls
from trialfleet_workers.sandboxes.faults import Unavailable, cannot_start
from trialfleet_workers.sandboxes.interface import Cause, Ending, Launch, Sandbox
from trialfleet_workers.sandboxes.ports import open_port
from trialfleet_workers.sandboxes.supervisor_client import supervise
from trialfleet_workers.sandboxes.supervisor_messages import ProcessSpec

_PRIVATE_PREFIXES = ("TRIALFLEET_", "CELERY_")
_TRANSIENT = (errno.EAGAIN, errno.ENOMEM, errno.ETXTBSY, errno.EMFILE, errno.ENFILE)


class Process(Sandbox):
    confines = False
    takes_pipes = True

    def run(self, launch: Launch) -> Ending:
        limits = launch.limits
        if not (uses_linux_calls() or shutil.which("ps", path=os.defpath)):
            raise Unavailable("programs cannot be supervised without /bin/ps", "install it")
        _, variables = open_port(launch, private_network=False)
        spec = ProcessSpec(
            launch.command,
            _environment(launch) | variables,
            _folder(launch),
            folder=str(launch.workspace.root),
            **vars(limits),
        )
        report = supervise(spec, launch)
        if report.errno in _TRANSIENT:
            raise Fault(f"the worker could not start a process: {os.strerror(report.errno)}")
        if report.errno:
            remedy = 'install it on the worker, or list it in files, make it executable and write "./NAME"'
            raise cannot_start(launch.command[0], os.strerror(report.errno), remedy)
        if report.limit or report.status is None:
            return Ending(Cause(str(report.limit)), report.seconds)
        return Ending(Cause.SIGNAL if report.status < 0 else Cause.EXIT, report.seconds, abs(report.status))

    def examine(self) -> str:
        return "runs programs without confining them"


def _folder(launch: Launch) -> str:
    return launch.cwd or str(launch.workspace.work)


def _environment(launch: Launch) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in launch.passed
        or not (name.upper().startswith(_PRIVATE_PREFIXES) or name in launch.withheld)
    }
    sockets = {name: str(path) for name, path in launch.sockets.items()}
    gpu = {} if launch.gpu is None else {"CUDA_VISIBLE_DEVICES": launch.gpu}
    return {**inherited, "PWD": _folder(launch), **gpu, **sockets, **launch.env}
