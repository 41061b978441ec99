"""Private Redis and PostgreSQL servers on loopback, which tests may kill and start again."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psycopg
import redis

_ports = count(os.getpid())


def free_port():
    """Below the range that outgoing connections use, and apart from other test processes' ports."""
    base = 20000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10)
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := base + next(_ports) % 1000))
            return port


def wait_for(condition, what="a condition", seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.03)
    return value


def accepts(port, host="127.0.0.1"):
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


class RedisServer:
    """It keeps nothing on disk, so a restart empties it."""

    def __init__(self, *arguments, port=None):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.arguments = arguments
        self.client = redis.Redis(port=self.port, host="127.0.0.1", protocol=2)

    def start(self):
        listen = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            "--dir",
            tempfile.gettempdir(),
        ]
        self.process = subprocess.Popen(["redis-server", *listen, *self.arguments], stdout=subprocess.DEVNULL)
        wait_for(lambda: accepts(self.port), "Redis to start")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


class PostgresServer:
    def __init__(self, durable=False):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="trialfleet-pg-"))
        self.settings = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -c fsync={'on' if durable else 'off'}"
        self.names = count()
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.folder, "nobody")
        self.run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync", "--no-locale")

    def run(self, program, *arguments):
        installed = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))
        command = [installed[-1] if installed else program, "-D", self.folder / "data", *arguments]
        user = "nobody" if os.geteuid() == 0 else None
        subprocess.run(command, check=True, user=user, cwd=self.folder, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "start", "-w", "-o", self.settings, "-l", self.folder / "log")
        return self

    def kill(self):
        self.run("pg_ctl", "stop", "-w", "-m", "immediate")

    def execute(self, *statements, database="postgres"):
        url = f"postgresql://test@127.0.0.1:{self.port}/{database}"
        with psycopg.connect(url, autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"ledger{next(self.names)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"

    __enter__ = start

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)
