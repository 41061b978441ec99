"""`podman` isolation: a container of the study's image, limited by cgroups.

Containers are run through the command line, because the API can neither pass descriptors nor set a timeout.
"""

import csv
import io
import math
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from threading import Event

from trialfleet_core.digests import Json
from trialfleet_core.errors import FaultKind
from trialfleet_workers.sandboxes import containers, engine, launcher
from trialfleet_workers.sandboxes.cgroup_probes import PROBES, Probe
from trialfleet_workers.sandboxes.faults import Unavailable
from trialfleet_workers.sandboxes.interface import (
    DEFAULT_DISK_BYTES,
    DEFAULT_PROCESSES,
    Cause,
    Ending,
    Launch,
    Limits,
    Sandbox,
)
from trialfleet_workers.sandboxes.output import Output
from trialfleet_workers.sandboxes.ports import open_port
from trialfleet_workers.sandboxes.supervisor_client import supervise
from trialfleet_workers.sandboxes.supervisor_messages import ProcessSpec
from trialfleet_workers.sandboxes.workspace import scratch_workspace

_SHELL_FOLDERS = ("/bin", "/lib", "/lib64", "/usr")
_LIMITS_REMEDY = (
    'use cgroup v2 with cgroup_manager = "systemd" and the memory, cpu and pids controllers delegated to '
    "this user, or run as root"
)
_START_REMEDY = "the image needs /bin/sh; see also what `trialfleet doctor` says on the worker"
_MISSING_COMMAND_REMEDY = (
    'install it in the image, or list it in files, make it executable and write "./NAME"'
)
_TIMEOUT_MARGIN_SECONDS = 60

_enforced: set[str] = set()
"""The study keys of the limits whose probes have passed in this process."""


@cache
def _sweep_once() -> None:
    """Embedded workers remove stale containers on first use, so that other runs never wait for Podman."""
    containers.sweep()


class Podman(Sandbox):
    confines = True
    takes_pipes = True
    uses_image = True

    def prepare(self, image: str | None, stop: Event) -> Json:
        return engine.resolve(str(image), stop)

    def run(self, launch: Launch) -> Ending:
        engine.executable()  # This raises at once if Podman is not installed.
        _sweep_once()
        image, limits = engine.fetch(launch.prepared, launch.stop), launch.limits
        asked = {"memory": limits.memory_bytes, "cpus": limits.cpus, "max_processes": limits.processes}
        _require_limits([key for key, value in asked.items() if value], image, launch.stop)
        return _run_container(launch, [image])

    def examine(self) -> str:
        host = engine.host()
        _require_limits(list(PROBES), None, Event())
        rootless = ", rootless" if host.rootless else ""
        return f"version {host.version}{rootless}; test containers got their limits: {', '.join(PROBES)}"


def _run_container(launch: Launch, root: Sequence[str]) -> Ending:
    """`root` holds the arguments that give the container its file system, usually just an image."""
    podman, host, limits = engine.executable(), engine.host(), launch.limits
    if not host.rootless:
        launcher.chown_to_nobody(launch)
    name = f"trialfleet-{uuid.uuid4().hex}"
    flags = [*_confinement(launch, host), *_limits(limits, host), *_mounts_and_environment(launch)]
    port, variables = open_port(launch, private_network=not launch.network)
    flags += [f"--env={variable}" for variable in variables]
    inspect = [[podman, "inspect", "--format={{.State.OOMKilled}}", name]] if limits.memory_bytes else []
    # conmon writes this file in the client's folder after an out-of-memory kill. On cgroup v1 nothing else
    # records the kill.
    oom_file = launch.workspace.root / "oom"
    spec = ProcessSpec(
        [podman, "run", f"--name={name}", *flags, *root, *launcher.shell_arguments(launch, port)],
        dict(os.environ) | variables,
        str(launch.workspace.root),
        limits.seconds,
        uses_launcher=True,
        folder=str(launch.workspace.root),
        disk_bytes=limits.disk_bytes or DEFAULT_DISK_BYTES,
        oom_file=str(oom_file) if limits.memory_bytes else None,
        cleanup=[*inspect, containers.remove_command(podman, name)],
        port=port,
    )
    report = supervise(spec, launch, sandbox_output := Output())
    # Exit code 125 is an error of Podman itself, such as a busy database, and may be temporary. An error of
    # the container runtime is permanent.
    kind = FaultKind.TRANSIENT if report.status == 125 else FaultKind.FATAL
    launcher.require_start("Podman", report, sandbox_output, _START_REMEDY, kind)
    if limits.memory_bytes and (report.cleanup_output[0].strip() == "true" or oom_file.exists()):
        return Ending(Cause.MEMORY, report.seconds)
    return launcher.ending("Podman", report, launch, _MISSING_COMMAND_REMEDY)


def _require_limits(keys: Sequence[str], image: str | None, stop: Event) -> None:
    """Only a success is remembered, so that a run can be resumed as soon as the machine is fixed."""
    _enforced.update(key for key in keys if key not in _enforced and _is_enforced(PROBES[key], image, stop))
    if lacking := [key for key in keys if key not in _enforced]:
        raise Unavailable(f"Podman runs here, but cannot enforce {', '.join(lacking)}", _LIMITS_REMEDY)


def _is_enforced(probe: Probe, image: str | None, stop: Event) -> bool:
    """Without an image, the container is an empty folder with this machine's shell and libraries mounted."""
    host = engine.host()
    if probe.controller not in host.controllers:
        return False
    with scratch_workspace() as workspace:
        launch = Launch(probe.command, workspace, limits=probe.limits, stop=stop)
        root = [image] if image else ["--rootfs", str(workspace.root / "rootfs")]
        if not image:
            os.mkdir(root[1])
            os.chmod(root[1], 0o755)
            launch = replace(launch, mounts=list(filter(os.path.exists, _SHELL_FOLDERS)))
        # A private namespace puts the container's own cgroup at /sys/fs/cgroup, as cgroup v1 always does.
        _run_container(launch, ["--cgroupns=private", *root] if host.cgroup_v2 else root)
    return probe.passed(launch.stdout.text())


def _confinement(launch: Launch, host: engine.Host) -> list[str]:
    # In rootless Podman, the container's root is the worker's user.
    user = 0 if host.rootless else launcher.NOBODY
    return [
        f"--label={containers.LABEL}={containers.owner()}",
        f"--network={'host' if launch.network else 'none'}",
        f"--user={user}:{user}",
        f"--preserve-fds={launcher.DESCRIPTORS}",
        "--entrypoint=/bin/sh",
        "--cap-drop=ALL",
        "--security-opt=no-new-privileges",
        "--security-opt=label=disable",  # Otherwise SELinux would need the user's mounts relabelled.
        "--read-only",
        "--read-only-tmpfs=false",
        "--image-volume=ignore",
        "--http-proxy=false",
        "--env-host=false",
        "--no-healthcheck",
        "--log-driver=none",
        "--pull=never",
    ]


def _limits(limits: Limits, host: engine.Host) -> Iterator[str]:
    # Podman's own timeout ends the container if the supervisor has been killed.
    yield f"--timeout={math.ceil(limits.seconds) + _TIMEOUT_MARGIN_SECONDS}"
    if "pids" in host.controllers:
        yield f"--pids-limit={(limits.processes or DEFAULT_PROCESSES) + 1}"  # The launcher needs one.
    if limits.memory_bytes:
        yield from (f"--memory={limits.memory_bytes}", f"--memory-swap={limits.memory_bytes}")
    if limits.cpus:
        yield f"--cpus={limits.cpus}"


def _mounts_and_environment(launch: Launch) -> Iterator[str]:
    yield f"--workdir={launcher.WORK}"
    for source, target in launcher.writable(launch):
        yield _mount(source, target)
    for source, target in launcher.read_only(launch):
        yield _mount(source, target, "ro=true")
    yield from (f"--env={name}" for name in launch.passed)
    yield from (f"--env={name}={value}" for name, value in launcher.environment(launch).items())
    if devices := launcher.devices(launch):
        yield from (f"--device={name}" for name in engine.cdi_gpus() or devices)


def _mount(source: str, target: str, *options: str) -> str:
    """Podman reads the value as a row of CSV, so a path may hold a comma or a colon."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(["type=bind", f"src={source}", f"dst={target}", *options])
    return f"--mount={row.getvalue()}"
