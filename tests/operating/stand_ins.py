"""Images that stand in for Docker's python, redis and postgres, built here so that no registry is needed."""

import hashlib
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from support.images import base_image

ROOT = Path(__file__).parents[2]

# The part of the postgres image's documented behaviour that the compose file relies on.
POSTGRES_ENTRYPOINT = """\
#!/bin/bash
set -eu
if [ ! -s "$PGDATA/PG_VERSION" ]; then
    initdb --username="$POSTGRES_USER" --pwfile=<(echo "$POSTGRES_PASSWORD") --encoding=UTF8
    echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
    echo "listen_addresses = '*'" >> "$PGDATA/postgresql.conf"
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
fi
exec "$@"
"""
POSTGRES = """
COPY --chmod=755 entrypoint /usr/local/bin/
ENV PGDATA=/var/lib/postgresql/data
RUN ln -sf /usr/lib/postgresql/*/bin/* /usr/local/bin/
RUN install -d -o postgres -m 700 $PGDATA /run/postgresql
VOLUME /var/lib/postgresql/data
STOPSIGNAL SIGINT
ENTRYPOINT ["entrypoint"]
CMD ["postgres"]
"""
REDIS = """
RUN install -d -o redis /data
VOLUME /data
WORKDIR /data
"""
PYTHON = """
COPY . /wheels
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
"""


def images():
    """The variables that make the compose file use the stand-ins."""
    servers = _servers()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    extras = project["project"]["optional-dependencies"]
    wanted += [*extras["s3"], *extras["telemetry"]]
    # Debian's Python is old enough for redis to need this, and pip reads markers by the Python that runs it.
    wanted += ["async-timeout"]
    pins = ROOT / "constraints.txt"

    def download(folder):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        subprocess.run([*command, "--python-version=3.11", "-c", pins, "-d", folder, *wanted], check=True)

    def write_entrypoint(folder):
        (folder / "entrypoint").write_text(POSTGRES_ENTRYPOINT)

    return {
        "BASE": _built("python", f"FROM {base_image()}{PYTHON}", download, f"{wanted}{pins.read_text()}"),
        "REDIS_IMAGE": _built("redis", f"FROM {servers}{REDIS}"),
        "POSTGRES_IMAGE": _built(
            "postgres", f"FROM {servers}{POSTGRES}", write_entrypoint, POSTGRES_ENTRYPOINT
        ),
    }


def _exists(name):
    return subprocess.run(["podman", "image", "exists", name]).returncode == 0


def _servers():
    base_image()
    if not _exists(name := "localhost/trialfleet-test-servers:bookworm"):
        with tempfile.TemporaryDirectory() as folder:
            archive, packages = f"{folder}/servers.tar", "--include=redis-server,postgresql"
            subprocess.run(["mmdebstrap", "--variant=minbase", packages, "bookworm", archive], check=True)
            path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            subprocess.run(["podman", "import", "--change", path, archive, name], check=True)
    return name


def _built(kind, recipe, fill=lambda folder: None, contents=""):
    """An image that is tagged by what goes into it, and built only once."""
    tag = hashlib.sha256((recipe + contents).encode()).hexdigest()[:12]
    if not _exists(name := f"localhost/trialfleet-test-{kind}:{tag}"):
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder))
            command = ["podman", "build", "--network=none", "--tag", name, "--file", "-", folder]
            subprocess.run(command, input=recipe, text=True, check=True)
    return name
