"""A whole fleet on this machine: starting its services, keeping them alive, and stopping them in order."""

import os
import re
import secrets
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from trialfleet.fleet.ports import LOOPBACK, accepts, free_port
from trialfleet.fleet.services import Service
from trialfleet.fleet.settings import HOME, Settings, default_slots, write_secret
from trialfleet.ledger.store import Ledger
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.errors import BadInput, TrialfleetError, Unreachable
from trialfleet_core.protocol.tasks import POOLS

GRACE_SECONDS = 5
"""How long each stage of stopping may take. Tasks that need longer are done again at the next start."""

_POLL_SECONDS = 0.1
_REDIS_FILE = HOME / "redis.conf"
_ROUTINE_LINES = re.compile(r"(Worker|Coordinator|Dashboard|Flower) ready\b|worker: Warm shutdown|$")


def find_redis() -> str:
    if found := shutil.which("redis-server"):
        return found
    raise BadInput(
        "redis-server is not installed, or not on PATH; install it with `apt-get install redis-server` "
        "or `brew install redis`. `trialfleet run` works without it"
    )


def private_broker() -> str:
    return f"redis://:{secrets.token_hex(24)}@{LOOPBACK}:{free_port()}/0"


class WebPorts(NamedTuple):
    """Each is named after its service. The fleet can do without these services."""

    dashboard: int
    flower: int


class LocalFleet:
    def __init__(
        self, settings: Settings, ports: WebPorts, signals: Sequence[int], say: Callable[[str], None]
    ) -> None:
        """Each stop signal is appended to `signals`. The first stops the fleet, and the second kills it."""
        self._settings, self._ports, self._signals, self._say = settings, ports, signals, say
        self._url = settings.require_broker()
        self._services: dict[str, Service] = {}
        self._redis_log: deque[str] = deque(maxlen=5)

    @contextmanager
    def started(self, redis: str, slots: int, gpus: Sequence[str] = ()) -> Iterator[None]:
        """Start the fleet, and enter the block when every service answers or a stop is requested."""
        with Ledger(self._settings.ledger):  # report an unusable ledger before anything starts
            pass
        try:
            self._start_redis(redis)
            self._start_services(slots, gpus)
            broker = RedisBroker(self._url)
            self._await(lambda: _all_joined(broker) and all(map(accepts, self._ports)))
            yield
        finally:
            self._stop()

    def keep_alive(self) -> None:
        """Restart services that die, until a stop is requested or an essential one keeps dying."""
        while not self._signals:
            for service in [service for service in self._services.values() if not service.alive]:
                self._restart(service)
            time.sleep(_POLL_SECONDS)

    def _restart(self, service: Service) -> None:
        death = self._reap(service)
        if not service.keeps_dying:
            self._say(f"warning: {death}; starting it again")
            service.start()
        elif service.name in WebPorts._fields:
            self._say(f"warning: {death}, and keeps dying; the fleet goes on without it")
            del self._services[service.name]
        else:
            raise TrialfleetError(f"{death}, and keeps dying. Runs continue at the next `trialfleet up`")

    def _start_redis(self, program: str) -> None:
        """Redis saves nothing to disk, because the ledger is enough to continue any run."""
        url = urlsplit(self._url)
        lines = [f"bind {LOOPBACK}", f"port {url.port}", f"requirepass {url.password}", 'save ""']
        write_secret(_REDIS_FILE, "\n".join([*lines, f"dir {HOME}", "loglevel warning", ""]))
        self._services["redis"] = Service("redis", [program, str(_REDIS_FILE)], os.environ, self._relay)
        self._await(lambda: accepts(url.port or 0))

    def _start_services(self, slots: int, gpus: Sequence[str]) -> None:
        self._start("coordinator", ["coordinator"], TRIALFLEET_LEDGER=self._settings.ledger)
        for pool in POOLS:
            size = slots if pool == "evaluate" else min(slots, default_slots())
            devices = [f"--gpus={','.join(gpus)}"] if gpus and pool == "evaluate" else []
            self._start(pool, ["worker", "--pool", pool, "--concurrency", str(size), *devices])
        dashboard, flower = map(str, self._ports)
        self._start("dashboard", ["dashboard", "--port", dashboard], TRIALFLEET_LEDGER=self._settings.ledger)
        address = self._settings.dashboard_url or f"http://{LOOPBACK}:{dashboard}"
        self._start("flower", ["flower", "--port", flower], TRIALFLEET_DASHBOARD_URL=address)

    def _start(self, name: str, arguments: list[str], **extra: str) -> None:
        """URLs hold passwords, so they are passed in the environment, which other users cannot read."""
        env = {key: value for key, value in os.environ.items() if key != "TRIALFLEET_LEDGER"} | extra
        env |= {"TRIALFLEET_BROKER": self._url, "TRIALFLEET_LEASE_SECONDS": str(self._settings.lease_seconds)}
        # Without -P, a file such as random.py in the user's folder would take the place of a library.
        command = [sys.executable, "-P", "-m", "trialfleet", *arguments]
        self._services[name] = Service(name, command, env, self._relay)

    def _relay(self, name: str, line: str) -> None:
        """Show a service's output. Most of Redis's is routine, so its last lines are shown if it dies."""
        if name == "redis":
            self._redis_log.append(line)
        elif not _ROUTINE_LINES.match(line):
            self._say(f"{name} | {line}")

    def _reap(self, service: Service) -> str:
        ending = service.reap()
        while service.name == "redis" and self._redis_log:
            self._say(f"redis | {self._redis_log.popleft()}")
        return f"{service.name} {ending}"

    def _await(self, ready: Callable[[], bool]) -> None:
        while not (self._signals or ready()):
            for service in self._services.values():
                if not service.alive:
                    raise TrialfleetError(f"{self._reap(service)} while the fleet was starting")
            time.sleep(_POLL_SECONDS)

    def _stop(self) -> None:
        """Stop the workers, then the coordinator, which records their last results, and then Redis."""
        for stage in ((*WebPorts._fields, *POOLS), ("coordinator",), ("redis",)):
            self._end([self._services[name] for name in stage if name in self._services])
        _REDIS_FILE.unlink(missing_ok=True)

    def _end(self, services: Sequence[Service]) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        for service in services:
            service.terminate()
        while (
            any(service.alive for service in services)
            and time.monotonic() < deadline
            and len(self._signals) < 2
        ):
            time.sleep(_POLL_SECONDS)
        for service in services:
            service.kill()


def _all_joined(broker: RedisBroker) -> bool:
    with suppress(Unreachable):
        return {tuple(member.queues) for member in broker.members()} >= {(), *((pool,) for pool in POOLS)}
    return False
