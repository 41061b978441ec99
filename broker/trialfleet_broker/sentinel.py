"""Connections to whichever Redis its Sentinels name as the primary, for our client and for Celery's.

The libraries ask the Sentinels only when they connect. A former primary that is frozen, or that has not been
told of the failover yet, would keep its clients, and they would miss what happens on the new one. These
connections also ask while they are open, about once a second for a whole process.
"""

import time
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, SentinelConnectionPool, SentinelManagedConnection

from trialfleet_broker.urls import SentinelUrl

ASK_SECONDS = 1
_TIMEOUT_SECONDS = 2


class UnknownPrimary(redis.ResponseError):
    """The Sentinels answer, but will not say where the primary is. Waiting does not help."""


class Sentinels:
    def __init__(self, url: SentinelUrl) -> None:
        self.master_name = url.master_name
        timeouts = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
        self._clients: list[Any] = [
            redis.Redis.from_url(one, retry=Retry(NoBackoff(), 0), protocol=2, **timeouts)
            for one in url.sentinels
        ]
        self._primary: tuple[str, int] | None = None
        self._valid_until = 0.0

    def __json__(self) -> str:
        """Celery sends its transport's options to Flower, which must not get the Sentinels' password."""
        return self.master_name

    def discover_master(self, _name: str = "") -> tuple[str, int]:
        """The primary's address. While no Sentinel answers, it is the last one that was known."""
        if self._primary and time.monotonic() < self._valid_until:
            return self._primary
        began = time.monotonic()
        self._valid_until = began + _TIMEOUT_SECONDS  # other threads go on with the known address meanwhile
        try:
            self._primary = self._ask()
        except redis.RedisError:
            if self._primary is None:
                raise
            # Sentinels that time out must not take most of the caller's time.
            self._valid_until = began + max(ASK_SECONDS, 5 * (time.monotonic() - began))
        else:
            self._valid_until = time.monotonic() + ASK_SECONDS
        return self._primary

    def _ask(self) -> tuple[str, int]:
        refusal, failure = None, None
        for client in self._clients:
            try:
                if address := client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.master_name):
                    self._clients = [client, *(other for other in self._clients if other is not client)]
                    return address[0].decode(), int(address[1])
                names = ", ".join(sorted(client.sentinel_masters())) or "none"
                refusal = f'its Sentinels have no master_name "{self.master_name}"; they have: {names}'
            except redis.AuthenticationError:
                refusal = "its Sentinels need their own password, as in ?sentinel_password=..., or another"
            except redis.ResponseError as error:
                refusal = f"that is no Sentinel, or it refuses this user ({str(error).partition(',')[0]})"
            except redis.RedisError as error:
                failure = error
        if refusal:
            raise UnknownPrimary(refusal)
        raise MasterNotFoundError(f"no Sentinel answers: {failure}")

    def pool(self, **options: Any) -> Any:
        """A pool of connections to the primary. `options` are a plain pool's, and their address is unused."""
        options = {name: value for name, value in options.items() if name not in ("host", "port")}
        return SentinelConnectionPool(self.master_name, self, **options)  # type: ignore[no-untyped-call]


class Connection(SentinelManagedConnection):
    def connect(self) -> None:
        """A pool calls this each time that it lends the connection."""
        if self.connection_pool.get_master_address() != (self.host, self.port):
            self.disconnect()  # type: ignore[no-untyped-call]
        super().connect()  # type: ignore[no-untyped-call]


class SslConnection(Connection, redis.SSLConnection):
    pass
