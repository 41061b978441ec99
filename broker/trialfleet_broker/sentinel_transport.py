"""Celery's Redis transport, on connections that follow the Sentinels."""

from typing import Any

import redis
from kombu.transport import redis as kombu_redis

from trialfleet_broker.sentinel import ASK_SECONDS, Connection, SslConnection


class _Channel(kombu_redis.Channel):
    connection_class, connection_class_ssl = Connection, SslConnection

    def _get_pool(self: Any, asynchronous: bool = False) -> Any:
        options = self._connparams(asynchronous=asynchronous)
        self.keyprefix_fanout = self.keyprefix_fanout.format(db=options["db"])
        return self.connection.client.transport_options["sentinels"].pool(**options)


class Transport(kombu_redis.Transport):
    Channel = _Channel

    def register_with_event_loop(self: Any, connection: Any, loop: Any) -> None:
        """A worker never gives back the connection on which it waits for tasks, so a timer ends that one."""
        super().register_with_event_loop(connection, loop)
        sentinels = self.client.transport_options["sentinels"]
        connected_to = sentinels.discover_master()

        def check() -> None:
            if sentinels.discover_master() != connected_to:
                raise redis.ConnectionError("Redis has a new primary")

        loop.call_repeatedly(ASK_SECONDS, check)
