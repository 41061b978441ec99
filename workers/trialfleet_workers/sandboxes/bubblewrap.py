"""`bubblewrap` isolation: the worker's own system, read-only, in new namespaces."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from glob import glob
from pathlib import Path

from trialfleet_core.errors import FaultKind
from trialfleet_workers.sandboxes import launcher
from trialfleet_workers.sandboxes.faults import Unavailable, require_linux
from trialfleet_workers.sandboxes.interface import (
    DEFAULT_DISK_BYTES,
    DEFAULT_PROCESSES,
    Ending,
    Launch,
    Sandbox,
)
from trialfleet_workers.sandboxes.interpreters import Interpreter, interpreter_for
from trialfleet_workers.sandboxes.output import Output
from trialfleet_workers.sandboxes.ports import open_port
from trialfleet_workers.sandboxes.supervisor_client import supervise
from trialfleet_workers.sandboxes.supervisor_messages import ProcessSpec
from trialfleet_workers.sandboxes.workspace import scratch_workspace

_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys/devices/system/cpu")

# Only these parts of /etc are mounted, because services keep their keys elsewhere in it.
_ETC_FILES = ("alternatives", "ld.so.cache", "passwd", "group", "hosts", "localtime", "fonts", "java*", "R")
_ETC_NETWORK_FILES = (
    "resolv.conf",
    "nsswitch.conf",
    "ssl/certs",
    "ssl/openssl.cnf",
    "pki",
    "ca-certificates",
)

_NAMESPACES_REMEDY = (
    "allow unprivileged user namespaces (sysctl user.max_user_namespaces; on Ubuntu, an AppArmor profile for "
    "bwrap), and if the worker is in a container, start that with --security-opt 'unmask=/proc/*'"
)
_MISSING_COMMAND_REMEDY = (
    "only the system's folders, Python, files and mounts are visible inside; add it to files or mounts"
)


class Bubblewrap(Sandbox):
    confines = True
    takes_pipes = True
    shows = _SYSTEM

    def run(self, launch: Launch) -> Ending:
        require_linux("Bubblewrap")
        if not (bwrap := shutil.which("bwrap")):
            raise Unavailable("Bubblewrap is not installed", "install it (apt-get install bubblewrap)")
        python, limits = interpreter_for(launch.command[0]), launch.limits
        port, variables = open_port(launch, private_network=not launch.network)
        shell = ["/bin/sh", *launcher.shell_arguments(launch, port)]
        inside = [*_privileges(launch), *_variables(launch), *shell]
        if os.geteuid() == 0:
            launcher.chown_to_nobody(launch)
        spec = ProcessSpec(
            [bwrap, *_namespaces(launch), *_file_system(launch, python), "--", *inside],
            _environment(launch, python) | variables,
            "/",
            limits.seconds,
            uses_launcher=True,
            folder=str(launch.workspace.root),
            disk_bytes=limits.disk_bytes or DEFAULT_DISK_BYTES,
            memory_bytes=limits.memory_bytes,
            processes=None if limits.processes else DEFAULT_PROCESSES,
            cpus=limits.cpus,
            port=port,
        )
        report = supervise(spec, launch, sandbox_output := Output())
        launcher.require_start("Bubblewrap", report, sandbox_output, _NAMESPACES_REMEDY, FaultKind.FATAL)
        return launcher.ending("Bubblewrap", report, launch, _MISSING_COMMAND_REMEDY)

    def examine(self) -> str:
        with scratch_workspace() as workspace:
            self.run(Launch(["true"], workspace))
        return f"confines programs, as {'nobody' if os.geteuid() == 0 else 'this user'}"


def _namespaces(launch: Launch) -> list[str]:
    flags = ["--die-with-parent", "--new-session", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    flags += ["--unshare-cgroup-try", "--cap-drop", "ALL", *([] if launch.network else ["--unshare-net"])]
    if os.geteuid() != 0:
        return [*flags, "--unshare-user"]
    # In a user namespace, root would still own root's files. So a root worker gets no user namespace, and
    # keeps only the capabilities that it needs to switch to the user nobody.
    return [*flags, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SETPCAP"]


def _privileges(launch: Launch) -> Iterator[str]:
    """The wrapper commands that, inside the sandbox, drop root and limit the number of processes."""
    as_root = os.geteuid() == 0
    if as_root:
        yield from (_tool("setpriv"), f"--reuid={launcher.NOBODY}", f"--regid={launcher.NOBODY}")
        yield from ("--clear-groups", "--inh-caps=-all", "--bounding-set=-all")
    if launch.limits.processes:
        if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14):
            raise Unavailable("max_processes needs Linux 5.14 in Bubblewrap", 'use isolation = "podman"')
        if as_root:  # The kernel counts processes separately in each user namespace.
            yield from (_tool("unshare"), "--user", "--map-current-user")
        # The launcher counts towards the limit, and so does Bubblewrap's init process if it has the same
        # user.
        own = 1 if as_root else 2
        yield from (_tool("prlimit"), f"--nproc={launch.limits.processes + own}")


def _variables(launch: Launch) -> list[str]:
    """A study's variables are set last, so that one such as LD_PRELOAD cannot act on a privileged program."""
    return [_tool("env"), *(f"{name}={value}" for name, value in launch.env.items())] if launch.env else []


@cache
def _tool(name: str) -> str:
    if found := shutil.which(name, path=_SYSTEM_PATH):
        return found
    raise Unavailable(f"Bubblewrap needs {name}", "install it (apt-get install util-linux)")


def _file_system(launch: Launch, python: Interpreter) -> Iterator[str]:
    yield from _system(launch.network)
    yield from ("--proc", "/proc", "--dev", "/dev")
    for device in launcher.devices(launch):
        yield from ("--dev-bind", device, device)
    if launcher.devices(launch):
        yield from ("--ro-bind", "/sys", "/sys")
    for source, target in launcher.writable(launch):
        yield from _bind("--bind", source, target)
    for source, target in (*zip(python.paths, python.paths, strict=True), *launcher.read_only(launch)):
        yield from _bind("--ro-bind", source, target)
    yield from ("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", launcher.WORK)


def _bind(flag: str, source: str, target: str) -> list[str]:
    """Create the target's parent folders explicitly; otherwise only their owner could enter them."""
    return ["--dir", os.path.dirname(target), flag, source, target]


@cache
def _system(network: bool) -> list[str]:
    flags = []
    for path in filter(os.path.exists, _SYSTEM):
        flags += (
            ["--symlink", os.readlink(path), path] if os.path.islink(path) else _bind("--ro-bind", path, path)
        )
    for pattern in (*_ETC_FILES, *(_ETC_NETWORK_FILES if network else ())):
        for path in sorted(glob(f"/etc/{pattern}")):
            flags += _bind("--ro-bind-try", path, path)
    return flags


def _environment(launch: Launch, python: Interpreter) -> dict[str, str]:
    """The environment of `bwrap` itself. The program inherits it, so no value appears on a command line."""
    mounted = [
        path for path in os.get_exec_path() for mount in launch.mounts if Path(path).is_relative_to(mount)
    ]
    passed = {name: os.environ[name] for name in launch.passed}
    usual = launcher.environment(replace(launch, env={}))
    return {"PATH": ":".join([*python.bin, *mounted, _SYSTEM_PATH]), **passed, **usual}
