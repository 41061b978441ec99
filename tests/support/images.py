"""A Podman image with Python, built on this machine once, so that no test needs a registry."""

import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

BASE = "localhost/trialfleet-test-base:bookworm"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "trialfleet-tests")

# What Podman needs on a machine that has no systemd and may not raise its own limits.
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
"""


def configure_podman():
    """Set CONTAINERS_CONF for this process and those that it starts, unless it is set already."""
    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE / "containers.conf"
    with FileLock(CACHE / "conf.lock"):
        if not path.exists() or path.read_text() != CONTAINERS_CONF:
            path.write_text(CONTAINERS_CONF)
    os.environ.setdefault("CONTAINERS_CONF", str(path))


def base_image():
    """The name of a Debian image with python3 and pip. The first call on a machine takes a minute or two."""
    configure_podman()
    with FileLock(CACHE / "image.lock"):
        if subprocess.run(["podman", "image", "exists", BASE]).returncode != 0:
            _build()
    return BASE


def _build():
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/base.tar"
        packages = "--include=python3,python3-pip"
        print(f"Building the Podman image {BASE}", flush=True)
        subprocess.run(["mmdebstrap", "-q", "--variant=minbase", packages, "bookworm", archive], check=True)
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        subprocess.run(["podman", "import", "--change", path, archive, BASE], check=True)
