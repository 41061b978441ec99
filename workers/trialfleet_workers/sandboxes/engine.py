"""Podman on this machine: how it is set up, and which images it has."""

import json
import os
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from glob import glob
from threading import Event

from trialfleet_core.digests import Json
from trialfleet_workers.sandboxes.excerpts import excerpt
from trialfleet_workers.sandboxes.faults import Unavailable, require_linux
from trialfleet_workers.sandboxes.interface import Launch
from trialfleet_workers.sandboxes.output import Output
from trialfleet_workers.sandboxes.supervisor_client import supervise
from trialfleet_workers.sandboxes.supervisor_messages import ProcessSpec
from trialfleet_workers.sandboxes.workspace import scratch_workspace

_PULL_SECONDS = 3600
_present: set[str] = set()


@dataclass(frozen=True)
class Host:
    version: str
    rootless: bool
    controllers: frozenset[str]
    """The cgroup controllers that Podman lists. It may still ignore a limit that uses one."""
    cgroup_v2: bool = True


def executable() -> str:
    require_linux("The Podman sandbox")
    if found := shutil.which("podman"):
        return found
    raise Unavailable("Podman is not installed", "install it (apt-get install podman runc)")


@cache
def host() -> Host:
    info = json.loads(_ask("info", "--format=json").stdout)
    facts = info["host"]
    if facts.get("serviceIsRemote"):
        raise Unavailable(
            "Podman is set to use a remote service, but a sandbox needs this worker's own folders",
            "unset CONTAINER_HOST and CONTAINER_CONNECTION, or `remote` in containers.conf",
        )
    rootless = bool(facts["security"]["rootless"])
    ignores_limits = rootless and facts["cgroupVersion"] == "v1"
    controllers = () if ignores_limits else facts.get("cgroupControllers") or ()
    return Host(info["version"]["Version"], rootless, frozenset(controllers), facts["cgroupVersion"] == "v2")


def cdi_gpus() -> list[str]:
    """The CDI name for all NVIDIA GPUs, if NVIDIA's toolkit has defined it. It includes the drivers."""
    return ["nvidia.com/gpu=all"] if glob("/etc/cdi/nvidia*") + glob("/var/run/cdi/nvidia*") else []


def resolve(name: str, stop: Event) -> Json:
    """Return the image's id and a name by which other workers can pull it. Pull it here if it is missing."""
    if (image := _find(name)) is None:
        _pull(name, stop)
        image = _find(name)
    if image is None:
        raise Unavailable(f'the image "{name}" is not on this worker', "pull or build it there")
    identity = f"sha256:{image['Id']}"
    _present.add(identity)
    return {"image": identity, "image_source": min(image.get("RepoDigests") or [name])}


def fetch(resolved: Json, stop: Event) -> str:
    """Pull the exact image that the run resolved, if it is missing, and return its id. Its tag is ignored."""
    identity: str = resolved["image"]
    if identity not in _present and _find(identity) is None:
        _pull(resolved["image_source"], stop)
        if _find(identity) is None:
            raise Unavailable(
                f"this run uses the image {identity[:19]}, "
                f"but {resolved['image_source']} is a different image",
                "copy it to this worker with podman save and podman load",
            )
    _present.add(identity)
    return identity


def _find(name: str) -> Json | None:
    """Exit code 125 may also mean a malformed name. Pulling the image then says so."""
    host()  # a Podman that does not work gives 125 too, and must not be taken for a missing image
    done = _ask("image", "inspect", "--", name, codes=(0, 125))
    return None if done.returncode else dict(json.loads(done.stdout)[0])


def _pull(name: str, stop: Event) -> None:
    """Pull with the command line, which uses the user's registry logins and can be interrupted."""
    with scratch_workspace() as workspace:
        launch = Launch([executable(), "pull", "--quiet", "--", name], workspace, stop=stop)
        report = supervise(ProcessSpec(launch.command, dict(os.environ), "/", _PULL_SECONDS), launch)
    if report.status != 0:
        why = excerpt(launch.stderr).headline
        raise Unavailable(
            f'the image "{name}" is not on this worker and cannot be pulled ({why})',
            "check its full name, or put it there with podman pull, build or load",
        )


def _ask(*arguments: str, codes: Collection[int] = (0,)) -> "subprocess.CompletedProcess[bytes]":
    """Run a short command of Podman's, which must exit with one of `codes`."""
    command = [executable(), *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd="/", timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        why = f"{error!s:.300}"
    else:
        if done.returncode in codes:
            return done
        (errors := Output()).feed(done.stderr)
        why = excerpt(errors).headline
    raise Unavailable(f"Podman does not work: {why}", "fix its setup so that `podman info` succeeds")
