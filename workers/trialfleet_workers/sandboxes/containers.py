"""Labelling each container with the worker that owns it, and removing the containers of dead workers."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from trialfleet_workers.platforms import uses_linux_calls
from trialfleet_workers.sandboxes import resource_usage

LABEL = "trialfleet.owner"


def owner(pid: int | None = None) -> str:
    """A unique name for a live process, by default this one, or "" if the process has ended."""
    process = resource_usage.process_info(pid or os.getpid())
    if process is None or process.state == "Z":
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return (
        f"{socket.gethostname()}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{process.pid}/{process.started}"
    )


def remove_command(podman: str, *names: str) -> list[str]:
    return [podman, "rm", "--force", "--ignore", "--time=0", *names]


def sweep() -> None:
    """Remove the containers of dead workers. A missing or broken Podman is ignored: `diagnose` reports it."""
    if not (uses_linux_calls() and owner()) or not (podman := shutil.which("podman")):
        return
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = [podman, "ps", "--all", f"--filter=label={LABEL}", "--format=json"]
        listed = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)
        if orphans := [one["Id"] for one in listed if _is_dead(one["Labels"][LABEL])]:
            subprocess.run(remove_command(podman, *orphans), capture_output=True, timeout=120)


def _is_dead(name: str) -> bool:
    """A worker on another machine, or in another namespace, cannot be seen and so counts as alive."""
    theirs, ours = name.split("/"), owner().split("/")
    if len(theirs) != len(ours) or theirs[0] != ours[0]:
        return False
    return theirs[1] != ours[1] or (theirs[2] == ours[2] and owner(int(theirs[3])) != name)
