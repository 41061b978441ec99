"""What `doctor` does to find out whether a Redis can carry a run.

It takes one made-up attempt through every step that a coordinator and a worker take. The keys and the
queue are its own, so a fleet that is using the same Redis is not disturbed.
"""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import kombu
import kombu.exceptions
import redis

from trialfleet_broker.interface import Member
from trialfleet_broker.queues import queue_name
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.digests import digest
from trialfleet_core.errors import TrialfleetError, Unreachable
from trialfleet_core.protocol.messages import AttemptMessage, Report
from trialfleet_core.protocol.tasks import POOLS

_WAIT_SECONDS = 5
_ERRORS = (TrialfleetError, redis.RedisError, kombu.exceptions.KombuError, OSError)

_NO_CLUSTER = "use a Redis with `cluster-enabled no`; Celery's queues do not work in cluster mode"
_NO_EVICTION = "set `maxmemory-policy noeviction` in Redis"
_ALLOW_COMMANDS = "allow the user every key and command: ACL SETUSER name ~* &* +@all -@admin"
# The first entry whose words are in Redis's error applies.
_REMEDIES = {
    "cluster": _NO_CLUSTER,
    "same slot": _NO_CLUSTER,
    "hash slot": _NO_CLUSTER,
    "read only replica": "point the URL at the primary, or promote this replica with REPLICAOF NO ONE",
    "link with master": "point the URL at the primary, or promote this replica with REPLICAOF NO ONE",
    "good replicas": "bring Redis's replicas back, or set `min-replicas-to-write 0`",
    "misconf": 'fix the disk that Redis saves to, or set `save ""` and `appendonly no`; runs need neither',
    "maxmemory": "raise Redis's `maxmemory`, or delete other programs' keys from it",
    "channel": "allow the user every pub/sub channel: ACL SETUSER name &*",
    "permission": _ALLOW_COMMANDS,
    "can't run this command": _ALLOW_COMMANDS,
    "can't access": _ALLOW_COMMANDS,
    "without multi": _ALLOW_COMMANDS,
    "unknown": "use Redis 6.2 or later, with no command renamed or disabled",
    "password": "correct the user and password in the URL",
    "authentication": "put the password in the URL, as in redis://:password@host:6379/0",
    "certificate": "name the server's authority in the URL, as in rediss://host:6379/0?ssl_ca_certs=ca.pem",
    "connecting": "check that Redis is running, and the host and port in the URL",
}


@dataclass(frozen=True)
class RedisProblem:
    detail: str
    remedy: str | None
    serious: bool = True
    """False if runs are not affected as long as the server's settings stay as they are."""


def diagnose(broker: RedisBroker) -> list[RedisProblem]:
    """What would keep a run from working on this Redis. The list is empty if nothing would."""
    try:
        broker.check()
    except TrialfleetError as error:
        return [RedisProblem(str(error), _remedy(error))]
    info = _server_info(broker)
    if info.get("cluster_enabled"):
        return [RedisProblem(f"{broker.name} is in cluster mode", _NO_CLUSTER)]
    return _Rehearsal(broker).problems() + _eviction(broker.name, info)


def _remedy(error: Exception) -> str | None:
    return next((remedy for words, remedy in _REMEDIES.items() if words in str(error).lower()), None)


def _server_info(broker: RedisBroker) -> dict[str, Any]:
    """Hosted servers usually forbid CONFIG, but not INFO. A run can do without either."""
    with suppress(*_ERRORS), broker.app.connection() as connection:
        channel: Any = connection.default_channel
        return dict(channel.client.info())
    return {}


def _eviction(name: str, info: dict[str, Any]) -> list[RedisProblem]:
    """The `volatile` policies count too, because a run's keys have an expiry time."""
    if (policy := info.get("maxmemory_policy")) is None:
        detail = "INFO is not allowed, so whether Redis may evict keys is unknown, and a failover goes unseen"
        remedy = "allow INFO, or make sure that `maxmemory-policy` is noeviction and that it restarts empty"
        return [RedisProblem(detail, remedy, serious=False)]
    if policy == "noeviction":
        return []
    if not info.get("maxmemory"):
        detail = f"its policy {policy} would evict keys if `maxmemory` were set"
        return [RedisProblem(detail, _NO_EVICTION, serious=False)]
    detail = f"{name} may evict keys (policy {policy}), and a lost result is paid for again"
    return [RedisProblem(detail, _NO_EVICTION)]


class _Rehearsal:
    def __init__(self, broker: RedisBroker) -> None:
        self._broker = broker
        self._name = f"doctor-{uuid4().hex}"
        self._queue = queue_name("evaluate", self._name)
        self._attempt = AttemptMessage(self._name, "doctor", 1, "", "doctor", None, _WAIT_SECONDS, [])
        self._scope = self._attempt.scope

    def problems(self) -> list[RedisProblem]:
        """Stop at the first step that fails, since the later ones depend on it."""
        steps: dict[str, Callable[[], None]] = {
            "take a lease with a script": self._take_lease,
            "store a file": self._store_file,
            "pass a Celery message": self._pass_message,
            "report through a stream": self._report,
            "use Celery's pub/sub channels": self._use_channels,
            "delete a run's keys": self._clean_up,
        }
        for purpose, step in steps.items():
            try:
                step()
            except _ERRORS as error:
                with suppress(*_ERRORS):
                    self._clean_up()
                cause = str(error).removeprefix(f"cannot use the broker at {self._broker.name}: ")
                cause = cause.rpartition("caused error: ")[2].partition(" script: ")[0]
                return [RedisProblem(f"cannot {purpose} on {self._broker.name}: {cause}", _remedy(error))]
        return []

    def _take_lease(self) -> None:
        lease = self._broker.lease(self._scope, self._name, _WAIT_SECONDS)
        lease.hold()
        lease.release()
        self._broker.announce(Member(self._name), 0)
        self._broker.members()

    def _store_file(self) -> None:
        blob = bytes(64 * 1024)
        self._broker.put(self._scope, {digest(blob): blob})
        if self._broker.fetch(self._scope, digest(blob)) != blob:
            raise Unreachable("it was gone a moment later")

    def _pass_message(self) -> None:
        for pool in POOLS:
            self._broker.depth(pool)
        self._broker.send([(self._queue, self._attempt)])
        self._broker.queued(self._queue)
        with self._broker.app.connection() as connection:
            self._receive(connection, self._broker.app.amqp.queues[self._queue], lambda: None)

    def _report(self) -> None:
        self._broker.claim(self._attempt, self._name)
        self._broker.renew(self._attempt, self._name)
        self._broker.claims(self._scope, [1])
        self._broker.publish(self._attempt, Report(1, self._name, time.time()))
        if not self._broker.receive(self._scope, _WAIT_SECONDS):
            raise Unreachable("the report did not arrive")
        self._broker.withdraw(self._scope, 1)
        self._broker.stop(self._scope, 1)

    def _use_channels(self) -> None:
        """Workers listen for control messages, and publish the events that Flower shows."""
        app: Any = self._broker.app
        with app.connection() as connection:
            # No worker has this name, so every real worker ignores the message.
            control = app.control.mailbox.get_queue(self._name)
            self._receive(
                connection, control, lambda: app.control.broadcast("ping", destination=[self._name])
            )
        with (
            app.connection() as connection,
            closing(app.events.Dispatcher(connection, buffer_while_offline=False)) as events,
        ):
            events.send("doctor-check")

    def _receive(self, connection: kombu.Connection, queue: kombu.Queue, send: Callable[[], None]) -> None:
        """Consume as a worker does. A subscription starts a moment later, so `send` is repeated."""
        received: list[object] = []
        deadline = time.monotonic() + _WAIT_SECONDS
        with kombu.Consumer(connection, [queue], no_ack=True, on_message=received.append):
            while not received:
                if time.monotonic() > deadline:
                    raise Unreachable("the message did not arrive")
                try:
                    connection.drain_events(timeout=0.05)
                except TimeoutError:
                    send()

    def _clean_up(self) -> None:
        app: Any = self._broker.app
        with app.connection() as connection:
            for queue in (app.amqp.queues[self._queue], app.control.mailbox.get_queue(self._name)):
                bound = queue(connection.default_channel)
                bound.declare()  # Kombu deletes only the bindings that its own connection has declared
                bound.delete()
        self._broker.forget(self._scope, list(self._broker.receive(self._scope, 0)), [1], [])
        self._broker.clear(self._scope)
