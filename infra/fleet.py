"""What `make fleet`, `make scale` and `make fleet-down` do with compose.yaml."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from dotenv import dotenv_values, set_key

from trialfleet.fleet.ports import LOOPBACK, free_port
from trialfleet.fleet.settings import write_secret

INFRA = Path(__file__).resolve().parent
ENV = INFRA / ".env"
BIN = Path(sys.executable).parent
PROJECT = os.environ.get("COMPOSE_PROJECT_NAME", "trialfleet")
POOLS = ("forecast", "allocate", "evaluate")
PORTS = {"redis": 16379, "postgres": 15432, "dashboard": 8484, "flower": 5555}
MAX_WORKERS = 256
DRAIN_SECONDS = 600
START_SECONDS = 300

URLS = """\
export TRIALFLEET_BROKER="redis://:${REDIS_PASSWORD}@127.0.0.1:${REDIS_PORT}/0"
export TRIALFLEET_LEDGER="postgresql://trialfleet:${POSTGRES_PASSWORD}@127.0.0.1:${POSTGRES_PORT}/trialfleet"
"""
READY = """
The fleet is ready, with {workers} in the evaluate pool.

  Submit:     . infra/.env && .venv/bin/trialfleet submit study.toml
              (`.venv/bin/trialfleet init` writes a study to try)
  Dashboard:  http://127.0.0.1:{dashboard}, as trialfleet, with DASHBOARD_PASSWORD from infra/.env
  Flower:     http://127.0.0.1:{flower}, as trialfleet, with FLOWER_PASSWORD from infra/.env
  Resize:     make scale N=8
  Stop:       make fleet-down"""


def up(workers: int | None) -> None:
    if not ENV.exists():
        write_env()
    add_missing_settings()
    check_ports()
    save_setting("FLEET_IMAGE", build())
    workers = int(setting("EVALUATE_WORKERS")) if workers is None else workers
    resize(workers)
    print(READY.format(workers=workers, dashboard=setting("DASHBOARD_PORT"), flower=setting("FLOWER_PORT")))


def scale(workers: int | None) -> None:
    if workers is None:
        sys.exit("error: say how many evaluations to run at once, as in: make scale N=8")
    if not (ENV.exists() and containers("redis")):
        sys.exit("error: the fleet is not running; start it with: make fleet")
    add_missing_settings()
    resize(workers, "--no-recreate", "evaluate")
    print(f"The evaluate pool has {workers}.")


def down() -> None:
    """Stop the workers first, so that Redis and the coordinator can still record their last results."""
    if not ENV.exists():
        return print("No fleet has been started from this folder.")
    stop_and_remove([name for pool in POOLS for name in containers(pool)])
    stop_and_remove([name for service in ("coordinator", *PORTS) for name in containers(service)])
    for network in podman("network", "ls", "--quiet", "--filter", label("project", PROJECT)).split():
        podman("network", "rm", network)
    return print(f"The fleet is down. Its ledger stays in the volume {PROJECT}_ledger.")


def write_env() -> None:
    """Write infra/.env, in a form that both podman-compose and a shell can read."""
    if subprocess.run(["podman", "volume", "exists", f"{PROJECT}_ledger"]).returncode == 0:
        sys.exit(
            f"error: the volume {PROJECT}_ledger holds a ledger whose password was in another infra/.env. "
            "Put that file back, or set COMPOSE_PROJECT_NAME to start a separate fleet"
        )
    lines = [f"{name.upper()}_PASSWORD={secrets.token_hex(24)}" for name in PORTS]
    lines += [f"{name.upper()}_PORT={port}" for name, port in PORTS.items()]
    write_secret(ENV, "\n".join([*lines, "EVALUATE_WORKERS=2", URLS]))


def add_missing_settings() -> None:
    """The .env of an earlier release has none for the dashboard."""
    defaults = {"DASHBOARD_PASSWORD": secrets.token_hex(24), "DASHBOARD_PORT": PORTS["dashboard"]}
    for name, value in defaults.items():
        if not setting(name):
            save_setting(name, value)


def setting(name: str) -> str:
    return dotenv_values(ENV).get(name) or ""


def save_setting(name: str, value: object) -> None:
    set_key(ENV, name, str(value), quote_mode="never")


def check_ports() -> None:
    for service in PORTS:
        name = f"{service.upper()}_PORT"
        try:
            if not containers(service):
                free_port(int(setting(name)))
        except (OSError, ValueError, OverflowError):
            sys.exit(f"error: port {setting(name)} is not free; change {name} in infra/.env")


def build() -> str:
    """Return the image's id. Unlike a tag, it changes with the image, so containers get replaced."""
    if base := os.environ.get("BASE"):
        save_setting("BASE", base)
    chosen = ["--build-arg", f"BASE={setting('BASE')}"] if setting("BASE") else []
    tag = f"localhost/{PROJECT}"
    command = ["podman", "build", *chosen, "--tag", tag, "--file", "infra/Containerfile", "."]
    subprocess.run(command, cwd=INFRA.parent, check=True)
    return podman("image", "inspect", "--format", "{{.Id}}", tag).strip()


def resize(workers: int, *arguments: str) -> None:
    """podman-compose adds containers when scaling up, but does not remove any when scaling down."""
    save_setting("EVALUATE_WORKERS", workers)
    stop_and_remove([name for name in containers("evaluate") if int(name.rpartition("_")[2]) > workers])
    compose("up", "--detach", "--scale", f"evaluate={workers}", *arguments)
    deadline = time.monotonic() + START_SECONDS
    while missing := first_missing_service(workers):
        if time.monotonic() > deadline:
            subprocess.run(["podman", "logs", "--tail", "20", name := f"{PROJECT}_{missing}_1"])
            sys.exit(f"error: {missing} did not start; above is the end of `podman logs {name}`")
        time.sleep(1)


def first_missing_service(workers: int) -> str | None:
    """The first service that does not answer yet, as a user's `status` sees it."""
    urls = {name: setting(name) for name in ("TRIALFLEET_BROKER", "TRIALFLEET_LEDGER")}
    done = subprocess.run(
        [BIN / "trialfleet", "status", "--json"], env=os.environ | urls, capture_output=True
    )
    if done.returncode:
        return "postgres"
    if "queues" not in (fleet := json.loads(done.stdout)):
        return "redis"
    for pool in POOLS:
        if fleet["queues"][pool]["slots"] < (workers if pool == "evaluate" else 1):
            return pool
    if not fleet["coordinators"]:
        return "coordinator"
    if status_of("dashboard", "/") is None:
        return "dashboard"
    return None if status_of("flower", "/healthcheck") == 200 else "flower"


def status_of(service: str, path: str) -> int | None:
    """A published port may accept connections before anything listens behind it."""
    port = int(setting(f"{service.upper()}_PORT"))
    with suppress(OSError), closing(HTTPConnection(LOOPBACK, port, timeout=5)) as web:
        web.request("GET", path)
        return web.getresponse().status
    return None


def stop_and_remove(names: list[str]) -> None:
    """One `podman stop` stops only a few containers at a time, while the rest would go on taking tasks."""
    if names:
        print(f"Stopping {', '.join(names)}; running tasks may finish first.", flush=True)
        command = ["podman", "stop", "--time", str(DRAIN_SECONDS)]
        for stop in [subprocess.Popen([*command, name], stdout=subprocess.DEVNULL) for name in names]:
            stop.wait()
        podman("rm", "--volumes", *names)


def containers(service: str) -> list[str]:
    filters = ["--filter", label("project", PROJECT), "--filter", label("service", service)]
    return podman("ps", "--all", "--format", "{{.Names}}", *filters).split()


def label(name: str, value: str) -> str:
    return f"label=com.docker.compose.{name}={value}"


def podman(*arguments: str) -> str:
    return subprocess.run(["podman", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def compose(*arguments: str) -> None:
    """Values in .env override the shell's, where a name such as REDIS_PASSWORD may be for another server."""
    env = {name: value for name, value in os.environ.items() if name not in dotenv_values(ENV)}
    command = [str(BIN / "podman-compose"), "--project-name", PROJECT, "--file", "compose.yaml", *arguments]
    subprocess.run(command, cwd=INFRA, env=env, stdout=subprocess.DEVNULL, check=True)


def main(action: str, workers: str | None = None) -> None:
    if workers is not None and not (workers.isdecimal() and int(workers) <= MAX_WORKERS):
        sys.exit(f"error: N must be a whole number from 0 to {MAX_WORKERS}, not {workers}")
    if not shutil.which("podman"):
        sys.exit("error: Podman is not installed; on Debian: apt-get install podman aardvark-dns catatonit")
    if action == "down":
        return down()
    return {"up": up, "scale": scale}[action](None if workers is None else int(workers))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {Path(error.cmd[0]).name} failed; its message is above")
    except KeyboardInterrupt:
        sys.exit(130)
