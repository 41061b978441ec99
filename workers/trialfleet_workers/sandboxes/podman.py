"""`podman` isolation: a container of the study's image, limited by cgroups.

Containers are run through the command line, because the API can neither pass descriptors nor set a timeout.
"""

import csv
import io
import math
import os
import uuid
from collections.abc import Iterator
from functools import cache
from threading import Event

from trialfleet_core.digests import Json
from trialfleet_core.errors import FaultKind
from trialfleet_workers.sandboxes import containers, engine, launcher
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
from trialfleet_workers.sandboxes.jobs import Job
from trialfleet_workers.sandboxes.output import Output
from trialfleet_workers.sandboxes.supervision import supervise

_CONTROLLERS = {"memory": "memory", "cpus": "cpu", "max_processes": "pids"}
_DELEGATE = "use cgroup v2 with the memory, cpu and pids controllers delegated to this user, or run as root"
_BROKEN = "the image needs /bin/sh; see also what `trialfleet doctor` says on the worker"
_MISSING = 'install it in the image, or list it in files, make it executable and write "./NAME"'
_LAST_RESORT_SECONDS = 60


@cache
def _sweep_once() -> None:
    """Embedded workers sweep here, so that runs without containers never wait for Podman."""
    containers.sweep()


class Podman(Sandbox):
    confines = True
    uses_image = True

    def prepare(self, image: str | None, stop: Event) -> Json:
        return engine.resolve(str(image), stop)

    def run(self, launch: Launch) -> Ending:
        podman, host, limits = engine.executable(), engine.host(), launch.limits
        _require_limits(limits, host)
        _sweep_once()
        image = engine.fetch(launch.prepared, launch.stop)
        if not host.rootless:
            launcher.hand_over(launch)
        name = f"trialfleet-{uuid.uuid4().hex}"
        flags = [*_confinement(launch, host), *_limits(limits, host), *_view(launch)]
        inspect = [[podman, "inspect", "--format={{.State.OOMKilled}}", name]] if limits.memory_bytes else []
        # Podman's monitor leaves this in the client's folder. On cgroup v1 it is the only sign.
        sign = launch.workspace.root / "oom"
        job = Job(
            [podman, "run", f"--name={name}", *flags, image, *launcher.shell_arguments(launch)],
            dict(os.environ),
            str(launch.workspace.root),
            limits.seconds,
            launched=True,
            folder=str(launch.workspace.root),
            disk_bytes=limits.disk_bytes or DEFAULT_DISK_BYTES,
            memory_sign=str(sign) if limits.memory_bytes else None,
            after=[*inspect, containers.removal(podman, name)],
        )
        report = supervise(job, launch, complaints := Output())
        # Podman's own errors (125) include a busy database; those of the runtime do not pass.
        kind = FaultKind.TRANSIENT if report.status == 125 else FaultKind.FATAL
        launcher.require_start("Podman", report, complaints, _BROKEN, kind)
        if limits.memory_bytes and (report.after[0].strip() == "true" or sign.exists()):
            return Ending(Cause.MEMORY, report.seconds)
        return launcher.ending("Podman", report, launch, _MISSING)

    def examine(self) -> str:
        host = engine.host()
        _require_limits(Limits(memory_bytes=1, processes=1, cpus=1), host)
        return f"version {host.version}{', rootless' if host.rootless else ''}, and can enforce every limit"


def _require_limits(limits: Limits, host: engine.Host) -> None:
    asked = {"memory": limits.memory_bytes, "cpus": limits.cpus, "max_processes": limits.processes}
    if lacking := [
        key for key, value in asked.items() if value and _CONTROLLERS[key] not in host.controllers
    ]:
        raise Unavailable(f"Podman runs here, but cannot enforce {', '.join(lacking)}", _DELEGATE)


def _confinement(launch: Launch, host: engine.Host) -> list[str]:
    user = 0 if host.rootless else launcher.NOBODY  # without root, the container's root is the worker's user
    return [
        f"--label={containers.LABEL}={containers.owner()}",
        f"--network={'host' if launch.network else 'none'}",
        f"--user={user}:{user}",
        f"--preserve-fds={launcher.DESCRIPTORS}",
        "--entrypoint=/bin/sh",
        "--cap-drop=ALL",
        "--security-opt=no-new-privileges",
        "--security-opt=label=disable",  # the alternative is to relabel the user's mounts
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
    yield f"--timeout={math.ceil(limits.seconds) + _LAST_RESORT_SECONDS}"  # if the supervisor is killed too
    if "pids" in host.controllers:
        yield f"--pids-limit={(limits.processes or DEFAULT_PROCESSES) + 1}"  # and one for the launcher
    if limits.memory_bytes:
        yield from (f"--memory={limits.memory_bytes}", f"--memory-swap={limits.memory_bytes}")
    if limits.cpus:
        yield f"--cpus={limits.cpus}"


def _view(launch: Launch) -> Iterator[str]:
    yield f"--workdir={launcher.WORK}"
    for source, target in launcher.writable(launch):
        yield _mount(source, target)
    for source, target in launcher.read_only(launch):
        yield _mount(source, target, "ro=true")
    yield from (f"--env={name}" for name in launch.passed)
    yield from (f"--env={name}={value}" for name, value in launcher.environment(launch).items())
    if devices := launcher.devices(launch):
        yield from (f"--device={name}" for name in engine.described_gpus() or devices)


def _mount(source: str, target: str, *options: str) -> str:
    """Podman reads the value as a row of CSV, so a path may hold a comma or a colon."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(["type=bind", f"src={source}", f"dst={target}", *options])
    return f"--mount={row.getvalue()}"
