"""The broker of a fleet: Celery's queues, and leases, claims, blobs and reports, on one Redis."""

import json
import socket
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from uuid import uuid4

import kombu.exceptions
import redis
from pydantic import TypeAdapter
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from trialfleet_broker import pieces, scripts, sentinel
from trialfleet_broker.interface import (
    PIECE_BYTES,
    RECEIVED_AT_ONCE,
    Broker,
    Claim,
    Generation,
    Member,
    Received,
    WorkerProblem,
)
from trialfleet_broker.queues import create_app, enqueue
from trialfleet_broker.urls import broker_url, masked, sentinel_url
from trialfleet_core.errors import BadInput, Refused, Unreachable
from trialfleet_core.protocol.messages import Answer, AttemptMessage, Report, Update

if TYPE_CHECKING:
    from celery import Celery

KEEP_SECONDS = 30 * 24 * 3600
"""How long a run's keys are kept after the last write to them, in case nobody ever finishes the run."""

# A worker sends nothing while it waits on its queue, so only TCP keep-alives reveal a dead connection.
# TCP_KEEPALIVE is what macOS calls TCP_KEEPIDLE.
_PROBES = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_SOCKET = {
    "socket_timeout": 10,
    "socket_connect_timeout": 2,
    "socket_keepalive": True,
    "socket_keepalive_options": {getattr(socket, k): v for k, v in _PROBES.items() if hasattr(socket, k)},
}
_MEMBERS, _PROBLEMS = "trialfleet:members", "trialfleet:problems"
_RECEIVED, _RECEIVED_KEY, _RECEIVED_SECONDS = TypeAdapter(Received), "trialfleet:received", 24 * 3600
_MEMBER, _PROBLEM = TypeAdapter(Member), TypeAdapter(WorkerProblem)
_UNFINISHED_SECONDS = 120
"""How long the pieces of a report are kept after the last one, if its worker never finishes sending it."""
_RECEIVE_BYTES = 32 * 2**20
"""`receive` reads no further reports once it has this much, which bounds a coordinator's RAM."""


def _key(scope: str, name: str) -> str:
    return f"trialfleet:{scope}:{name}"


class RedisBroker(Broker):
    def __init__(self, url: str) -> None:
        self.url = url
        failover = sentinel_url(url)
        self._plain_url = failover.primary if failover else broker_url(url)
        self.name = masked(url if failover else self._plain_url)
        try:
            self._sentinels = sentinel.Sentinels(failover) if failover else None
            self._redis: Any = redis.Redis(connection_pool=self._pool())
            self._redis.connection_pool.make_connection()
        except (TypeError, ValueError, redis.RedisError) as error:
            raise BadInput(
                f"the broker {self.name} has an option that Redis does not take: {error}"
            ) from None
        self._scripts: dict[str, Any] = {}
        self._scans: dict[str, tuple[float, set[str]]] = {}
        self._scanning = threading.Lock()

    @cached_property
    def app(self) -> "Celery":
        # Claims reveal a lost message, so Celery does not need to keep a copy of each one that it takes.
        options = {**_SOCKET, "max_retries": 0, "ack_emulation": False}
        return create_app(
            self._plain_url,
            broker_transport="trialfleet_broker.sentinel_transport:Transport" if self._sentinels else None,
            broker_transport_options=options | ({"sentinels": self._sentinels} if self._sentinels else {}),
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

    def _pool(self) -> Any:
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 1), "protocol": 2, **_SOCKET}
        options |= parse_url(self._plain_url)  # type: ignore[no-untyped-call]
        if not self._sentinels:
            return redis.ConnectionPool(**options)
        tls = options.pop("connection_class", None)
        return self._sentinels.pool(
            connection_class=sentinel.SslConnection if tls else sentinel.Connection, **options
        )

    def primary_url(self) -> str:
        """The URL of the server that is in use now, for a client that cannot ask the Sentinels."""
        if not self._sentinels:
            return self._plain_url
        with self._server():
            host, port = self._sentinels.discover_master()
        parts = urlsplit(self._plain_url)
        login = "".join(parts.netloc.rpartition("@")[:2])
        return parts._replace(netloc=f"{login}{f'[{host}]' if ':' in host else host}:{port}").geturl()

    @contextmanager
    def _server(self) -> Iterator[Any]:
        """The client, with its errors turned into `Refused` and `Unreachable`."""
        try:
            yield self._redis
        except (redis.RedisError, kombu.exceptions.OperationalError, OSError) as error:
            # A pipeline's error begins by quoting its command, which may hold a user's data.
            cause = str(error).rpartition("of pipeline caused error: ")[2].partition(" script: ")[0]
            if "maxmemory" in cause:
                cause = f"it is full, so raise its maxmemory ({cause})"
            kind = Refused if isinstance(error, redis.ResponseError) else Unreachable
            raise kind(f"cannot use the broker at {self.name}: {cause}") from None

    def check(self) -> None:
        """Raise `BadInput` for a wrong password or certificate, and `Unreachable` if waiting may help."""
        with self._server() as server:
            try:
                server.ping()
            except redis.RedisError as error:
                denied = isinstance(error, redis.AuthenticationError | redis.ResponseError)
                if denied or "CERTIFICATE" in str(error):
                    raise BadInput(f"cannot use the broker at {self.name}: {error}") from None
                raise

    def run(self, script: str, key: str | list[str], *args: str | int) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        with self._server():
            return self._scripts[script]([key] if isinstance(key, str) else key, args)

    def generation(self) -> Generation:
        value, age = self.run(scripts.GENERATION, "trialfleet:generation", uuid4().hex)
        return Generation(value.decode(), age / 1000)

    def members(self) -> list[Member]:
        return [_MEMBER.validate_json(member) for member in self.run(scripts.ANNOUNCED, _MEMBERS)]

    def announce(self, member: Member, seconds: float) -> None:
        self.run(scripts.ANNOUNCE, _MEMBERS, json.dumps(asdict(member)), int(seconds * 1000))

    def problems(self) -> list[WorkerProblem]:
        return [_PROBLEM.validate_json(problem) for problem in self.run(scripts.ANNOUNCED, _PROBLEMS)]

    def announce_problem(self, problem: WorkerProblem, seconds: float) -> None:
        self.run(scripts.ANNOUNCE, _PROBLEMS, json.dumps(asdict(problem)), int(seconds * 1000))

    def depth(self, queue: str) -> int:
        with self._server() as server:
            return int(server.llen(queue))

    def lease(self, scope: str, owner: str, seconds: float) -> "RedisLease":
        return RedisLease(self, _key(scope, "lease"), owner, seconds)

    def put(self, scope: str, blobs: Mapping[str, bytes]) -> None:
        key = _key(scope, "blobs")
        with self._server() as server:
            server.pipeline(transaction=False).hset(key, mapping=blobs).expire(key, KEEP_SECONDS).execute()

    def put_piece(self, scope: str, digest: str, blob: bytes, offset: int) -> int:
        with self._server() as server:
            return pieces.write_piece(server, _key(scope, "blobs"), digest, blob, offset, KEEP_SECONDS)

    def send(self, messages: Sequence[tuple[str, AttemptMessage]]) -> None:
        for scope in {message.scope for _, message in messages}:
            attempts = (message.attempt for _, message in messages if message.scope == scope)
            self.run(scripts.OFFER, _key(scope, "claims"), KEEP_SECONDS, *attempts)
        try:
            with self._server():
                enqueue(self.app, messages)
        except Refused as error:  # the messages before the refused one are on their queues
            raise Unreachable(str(error)) from None

    def admit(self, scope: str, epoch: int, workers: Collection[str] | None) -> None:
        names = "".join(f"{name}\n" for name in (["*"] if workers is None else workers))
        self.run(scripts.ADMIT, _key(scope, "claims"), epoch, names, KEEP_SECONDS)

    def cap_epoch(self, scope: str, epoch: int) -> None:
        self.run(scripts.CAP_EPOCH, _key(scope, "claims"), epoch)

    def received(self) -> dict[str, Received]:
        with self._server() as server:
            return {one.worker: one for one in map(_RECEIVED.validate_json, server.hvals(_RECEIVED_KEY))}

    def publish_received(self, received: Received) -> None:
        with self._server() as server:
            commands = server.pipeline().hset(_RECEIVED_KEY, received.worker, _RECEIVED.dump_json(received))
            commands.expire(_RECEIVED_KEY, _RECEIVED_SECONDS).execute()

    def queued(self, queue: str) -> Collection[str]:
        """One scan serves all of a coordinator's runs. The longer it takes, the longer it is reused."""
        with self._scanning:
            valid_until, ids = self._scans.get(queue, (0.0, set()))
            if (began := time.monotonic()) >= valid_until:
                ids = {found.decode() for found in self.run(scripts.QUEUED, queue)}
                ended = time.monotonic()
                self._scans[queue] = ended + min(max(20 * (ended - began), 0.25), 1), ids
        return ids

    def claims(self, scope: str, attempts: Sequence[int]) -> list[Claim]:
        return [Claim(state.decode()) for state in self.run(scripts.CLAIMS, _key(scope, "claims"), *attempts)]

    def withdraw(self, scope: str, attempt: int) -> bool:
        return bool(self.run(scripts.WITHDRAW, _key(scope, "claims"), attempt))

    def stop(self, scope: str, last: int) -> None:
        self.run(scripts.STOP, _key(scope, "stop"), last, KEEP_SECONDS)

    def receive(self, scope: str, wait_seconds: float) -> dict[str, Report | Update]:
        stream, reports, size = _key(scope, "reports"), dict[str, Report | Update](), 0
        with self._server() as server:
            found = server.xread({stream: 0}, count=RECEIVED_AT_ONCE, block=int(wait_seconds * 1000) or None)
            for entry, stored in found[0][1] if found else ():
                name, fields = entry.decode(), {field.decode(): value for field, value in stored.items()}
                if "pieces" in fields:
                    suffix = fields.pop("pieces").decode()
                    name += f" {suffix}"  # so that `forget` finds the pieces too
                    fields = {field: pieces.read(server, _key(scope, suffix), field) for field in fields}
                if None in fields.values():  # its attempt is found to be lost, and is sent again
                    self.forget(scope, [name], (), ())
                    continue
                reports[name] = (Update if "update" in fields else Report).decode(fields)
                if (size := size + sum(map(len, fields.values()))) > _RECEIVE_BYTES:
                    break
        return reports

    def answer(self, scope: str, answers: Mapping[int, Answer]) -> None:
        key, fields = _key(scope, "answers"), {number: json.dumps(one) for number, one in answers.items()}
        with self._server() as server:
            server.pipeline(transaction=False).hset(key, mapping=fields).expire(key, KEEP_SECONDS).execute()

    def forget(
        self, scope: str, entries: Collection[str], attempts: Collection[int], blobs: Collection[str]
    ) -> None:
        with self._server() as server:
            commands = server.pipeline(transaction=False)
            if entries:
                commands.xdel(_key(scope, "reports"), *(entry.split()[0] for entry in entries))
            if large := [_key(scope, suffix) for entry in entries for suffix in entry.split()[1:]]:
                commands.unlink(*large)
            if attempts:
                commands.hdel(_key(scope, "claims"), *attempts).hdel(_key(scope, "answers"), *attempts)
            if blobs:
                commands.eval(pieces.DELETE, 1, _key(scope, "blobs"), *blobs)
            commands.execute()

    def clear(self, scope: str) -> None:
        self.run(scripts.DROP_EMPTY_STREAM, _key(scope, "reports"))
        with self._server() as server:
            server.unlink(*(_key(scope, name) for name in ("blobs", "claims", "stop", "answers")))

    def claim(self, message: AttemptMessage, token: str, worker: str | None = None) -> bool | None:
        answer = self._update_claim(scripts.CLAIM, message, token, *filter(None, [worker]))
        return None if answer < 0 else bool(answer)

    def renew(self, message: AttemptMessage, token: str) -> bool:
        return bool(self._update_claim(scripts.RENEW, message, token))

    def _update_claim(self, script: str, message: AttemptMessage, token: str, *more: str) -> int:
        keys, lease_ms = (
            [_key(message.scope, "claims"), _key(message.scope, "stop")],
            message.lease_seconds * 1000,
        )
        return int(self.run(script, keys, message.attempt, token, int(lease_ms), KEEP_SECONDS, *more))

    def fetch(self, scope: str, digest: str) -> bytes | None:
        with self._server() as server:
            return pieces.read(server, _key(scope, "blobs"), digest)

    def publish(self, message: AttemptMessage, report: Report) -> None:
        """A large report is stored in a hash of its own, and its stream entry only names the fields."""
        fields = report.encode()
        if sum(map(len, fields.values())) <= PIECE_BYTES:
            return self._add_report(message, fields)
        suffix = f"report-{uuid4().hex}"
        key = _key(message.scope, suffix)
        try:
            with self._server() as server:
                for name, value in fields.items():
                    pieces.write(server, key, name, value, _UNFINISHED_SECONDS)
            return self._add_report(message, dict.fromkeys(fields, b"") | {"pieces": suffix.encode()}, key)
        except Refused:  # the pieces would keep a full Redis full
            with self._server() as server:
                server.delete(key)
            raise

    def publish_update(self, message: AttemptMessage, update: Update) -> None:
        key = _key(message.scope, "reports")
        with self._server() as server:
            server.pipeline().xadd(key, update.encode()).expire(key, KEEP_SECONDS).execute()

    def answer_to(self, message: AttemptMessage) -> Answer | None:
        with self._server() as server:
            found = server.hget(_key(message.scope, "answers"), message.attempt)
        if not found:
            return None
        records, pruned, messages, *_ = json.loads(found)
        return Answer(records, pruned, tuple(messages))

    def _add_report(self, message: AttemptMessage, fields: dict[str, bytes], *other_keys: str) -> None:
        reports, claims = _key(message.scope, "reports"), _key(message.scope, "claims")
        with self._server() as server:
            commands = server.pipeline().xadd(reports, fields).hset(claims, message.attempt, Claim.DONE.value)
            for key in (reports, claims, *other_keys):
                commands.expire(key, KEEP_SECONDS)
            commands.execute()


@dataclass(frozen=True)
class RedisLease:
    broker: RedisBroker
    key: str
    owner: str
    seconds: float

    def hold(self) -> str | None:
        """An emptied Redis is a new domain, because its leases are free while their holders may be alive."""
        held = self.broker.run(scripts.HOLD, self.key, self.owner, int(self.seconds * 1000))
        return f"redis:{self.broker.generation().id}" if held else None

    def release(self) -> None:
        self.broker.run(scripts.RELEASE, self.key, self.owner)
