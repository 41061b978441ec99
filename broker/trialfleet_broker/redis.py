"""The broker of a fleet: Celery's queues, and leases, claims, blobs and reports, on one Redis."""

import json
import socket
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any
from uuid import uuid4

import kombu.exceptions
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from trialfleet_broker import scripts
from trialfleet_broker.interface import Broker, Claim, Generation, Member
from trialfleet_broker.queues import create_app, enqueue
from trialfleet_broker.urls import broker_url, masked
from trialfleet_core.errors import BadInput, Unreachable
from trialfleet_core.protocol.messages import AttemptMessage, Report

KEEP_SECONDS = 30 * 24 * 3600
"""How long the keys of a run outlive the last write to them, if nobody ever finishes the run."""

# A worker waits on its queue in silence, so only keep-alives show it that a connection has died.
_PROBES = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_SOCKET = {
    "socket_timeout": 10,
    "socket_connect_timeout": 2,
    "socket_keepalive": True,
    "socket_keepalive_options": {getattr(socket, k): v for k, v in _PROBES.items() if hasattr(socket, k)},
}
_MEMBERS = "trialfleet:members"
_QUEUE_SCAN_SECONDS = 0.25


def _key(scope: str, name: str) -> str:
    return f"trialfleet:{scope}:{name}"


class RedisBroker(Broker):
    def __init__(self, url: str) -> None:
        url = broker_url(url)
        self.name = masked(url)
        self.app = create_app(
            url,
            # Claims tell when a message is lost, so Celery need keep no copy of those that it has taken.
            broker_transport_options={**_SOCKET, "max_retries": 0, "ack_emulation": False},
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            broker_pool_limit=256,  # more than the runs that one coordinator drives, so none waits
            # Together these keep a worker from taking a message for which it has no free slot.
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            worker_send_task_events=True,
        )
        try:
            self._redis: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), protocol=2, **_SOCKET)
            self._redis.connection_pool.make_connection()
        except (TypeError, ValueError, redis.RedisError) as error:
            raise BadInput(
                f"the broker {self.name} has an option that Redis does not take: {error}"
            ) from None
        self._scripts: dict[str, Any] = {}
        self._scans: dict[str, tuple[float, set[str]]] = {}

    @contextmanager
    def _reaching(self) -> Iterator[Any]:
        try:
            yield self._redis
        except (redis.RedisError, kombu.exceptions.OperationalError, OSError) as error:
            raise Unreachable(f"cannot use the broker at {self.name}: {error}") from None

    def check(self) -> None:
        """Raise `BadInput` if the server refuses us, which no waiting will mend, or else `Unreachable`."""
        with self._reaching() as server:
            try:
                server.ping()
            except redis.RedisError as error:
                if isinstance(error, redis.AuthenticationError | redis.ResponseError) or "CERTIFICATE" in str(
                    error
                ):
                    raise BadInput(f"cannot use the broker at {self.name}: {error}") from None
                raise

    def run(self, script: str, key: str | list[str], *args: str | int) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        with self._reaching():
            return self._scripts[script]([key] if isinstance(key, str) else key, args)

    def generation(self) -> Generation:
        value, age = self.run(scripts.GENERATION, "trialfleet:generation", uuid4().hex)
        return Generation(value.decode(), age / 1000)

    def members(self) -> list[Member]:
        return [Member(**json.loads(member)) for member in self.run(scripts.MEMBERS, _MEMBERS)]

    def announce(self, member: Member, seconds: float) -> None:
        self.run(scripts.ANNOUNCE, _MEMBERS, json.dumps(asdict(member)), int(seconds * 1000))

    def depth(self, queue: str) -> int:
        with self._reaching() as server:
            return int(server.llen(queue))

    def lease(self, scope: str, owner: str, seconds: float) -> "RedisLease":
        return RedisLease(self, _key(scope, "lease"), owner, seconds)

    def put(self, scope: str, blobs: Mapping[str, bytes]) -> None:
        key = _key(scope, "blobs")
        with self._reaching() as server:
            server.pipeline(transaction=False).hset(key, mapping=blobs).expire(key, KEEP_SECONDS).execute()

    def send(self, messages: Sequence[tuple[str, AttemptMessage]]) -> None:
        with self._reaching() as server:
            offers = server.pipeline(transaction=False)
            for _, message in messages:
                offers.hsetnx(_key(message.scope, "claims"), message.attempt, Claim.OFFERED.value)
            for scope in {message.scope for _, message in messages}:
                offers.expire(_key(scope, "claims"), KEEP_SECONDS)
            offers.execute()
            enqueue(self.app, messages)

    def queued(self, queue: str) -> Collection[str]:
        """One scan serves all of a coordinator's runs."""
        scanned, ids = self._scans.get(queue, (-_QUEUE_SCAN_SECONDS, set()))
        if time.monotonic() - scanned >= _QUEUE_SCAN_SECONDS:
            ids = {found.decode() for found in self.run(scripts.QUEUED, queue)}
            self._scans[queue] = time.monotonic(), ids
        return ids

    def claims(self, scope: str, attempts: Sequence[int]) -> list[Claim]:
        return [Claim(state.decode()) for state in self.run(scripts.CLAIMS, _key(scope, "claims"), *attempts)]

    def withdraw(self, scope: str, attempt: int) -> bool:
        return bool(self.run(scripts.WITHDRAW, _key(scope, "claims"), attempt))

    def stop(self, scope: str, last: int) -> None:
        self.run(scripts.STOP, _key(scope, "stop"), last, KEEP_SECONDS)

    def receive(self, scope: str, wait_seconds: float) -> dict[str, Report]:
        with self._reaching() as server:
            streams = server.xread(
                {_key(scope, "reports"): 0}, count=64, block=int(wait_seconds * 1000) or None
            )
        return {
            entry.decode(): Report.decode({name.decode(): value for name, value in fields.items()})
            for _, entries in streams
            for entry, fields in entries
        }

    def forget(
        self, scope: str, entries: Collection[str], attempts: Collection[int], blobs: Collection[str]
    ) -> None:
        with self._reaching() as server:
            commands = server.pipeline(transaction=False)
            if entries:
                commands.xdel(_key(scope, "reports"), *entries)
            if attempts:
                commands.hdel(_key(scope, "claims"), *attempts)
            if blobs:
                commands.hdel(_key(scope, "blobs"), *blobs)
            commands.execute()

    def clear(self, scope: str) -> None:
        self.run(scripts.DROP_EMPTY_STREAM, _key(scope, "reports"))
        with self._reaching() as server:
            server.unlink(*(_key(scope, name) for name in ("blobs", "claims", "stop")))

    def claim(self, message: AttemptMessage, token: str) -> bool:
        return self._step(scripts.CLAIM, message, token)

    def renew(self, message: AttemptMessage, token: str) -> bool:
        return self._step(scripts.RENEW, message, token)

    def _step(self, script: str, message: AttemptMessage, token: str) -> bool:
        keys = [_key(message.scope, "claims"), _key(message.scope, "stop")]
        return bool(
            self.run(script, keys, message.attempt, token, int(message.lease_seconds * 1000), KEEP_SECONDS)
        )

    def fetch(self, scope: str, digest: str) -> bytes | None:
        with self._reaching() as server:
            blob: bytes | None = server.hget(_key(scope, "blobs"), digest)
        return blob

    def publish(self, message: AttemptMessage, report: Report) -> None:
        reports, claims = _key(message.scope, "reports"), _key(message.scope, "claims")
        with self._reaching() as server:
            commands = server.pipeline().xadd(reports, report.encode()).expire(reports, KEEP_SECONDS)
            commands.hset(claims, message.attempt, Claim.DONE.value).expire(claims, KEEP_SECONDS).execute()


@dataclass(frozen=True)
class RedisLease:
    broker: RedisBroker
    key: str
    owner: str
    seconds: float

    def hold(self) -> str | None:
        """An emptied Redis is a new domain: its leases are free, though their holders may be alive."""
        held = self.broker.run(scripts.HOLD, self.key, self.owner, int(self.seconds * 1000))
        return f"redis:{self.broker.generation().id}" if held else None

    def release(self) -> None:
        self.broker.run(scripts.RELEASE, self.key, self.owner)
