"""Serving Flower, read-only. Unless it has a login, other machines and other web sites cannot reach it."""

import ast
import asyncio
import ipaddress
import logging
import os
import re
import signal
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from flower.app import Flower
from flower.options import options
from flower.urls import settings
from flower.views.monitor import Metrics
from tornado import httputil, ioloop, web

from trialfleet.fleet.ports import listen_error
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.errors import BadInput

_OPTIONS = {
    "read_only": True,  # only a coordinator may send, retry or stop a task
    "enable_events": False,  # workers always send events, so Flower need not ask them to
    "max_tasks": 10_000,
    "purge_offline_workers": 600,
    "tasks_columns": "uuid,kwargs,state,received,runtime,worker",
}


def check_access(address: str, auth: str | None) -> None:
    if auth is not None and not re.fullmatch(r"[ -9;-~]+:[ -~]+", auth):
        raise BadInput("--auth or TRIALFLEET_FLOWER_AUTH must be USER:PASSWORD, both in ASCII and not empty")
    if auth is None and not _is_loopback(address):
        raise BadInput(
            f'Flower on "{address}" could be reached from other machines, so it needs a login; '
            "set TRIALFLEET_FLOWER_AUTH or --auth to USER:PASSWORD"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve(broker: RedisBroker, address: str, port: int, auth: str | None, say: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    check_access(address, auth)
    given = {"address": address, "port": port, "basic_auth": [auth] if auth else []}
    for name, value in {**_OPTIONS, **given, "format_task": _shorten_task}.items():
        setattr(options, name, value)
    os.environ["FLOWER_UNAUTHENTICATED_API"] = str(auth is None)
    logging.getLogger("tornado.access").disabled = True
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # it warns whenever there is no worker
    broker.app.conf.broker_use_ssl = _tls_options(broker)
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    app = _FlowerApp(options, broker.app, **settings)
    try:
        port = app.start_http_server()
    except OSError as error:
        raise listen_error(address, port, "--port", error) from None
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, app.stop)
    host = f"[{address}]" if ":" in address else address or socket.gethostname()
    say(f"Flower ready at http://{host}:{port} for {broker.name}")
    app.start()


def _shorten_task(task: Any) -> Any:
    """Show a task's phase, arm and run briefly enough that Flower's column does not cut them off."""
    if task.kwargs and (task.name or "").startswith("trialfleet."):
        shown = ast.literal_eval(task.kwargs)
        task.kwargs = " / ".join(shown[key] for key in ("phase", "arm", "run") if shown[key])
    return task


def _tls_options(broker: RedisBroker) -> Any:
    """Flower reads queue depths with a client of its own, which ignores the TLS options in a URL."""
    with broker.app.connection() as connection:
        return connection.ssl


class _FlowerApp(Flower):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_handlers(".*", [("/metrics", _Metrics)])
        self.add_transform(_SameOrigin)
        ioloop.PeriodicCallback(self._inspect_new_workers, 1000).start()

    def find_handler(self, request: httputil.HTTPServerRequest, **kwargs: Any) -> Any:
        """Refuse other host names, since a web site can point its own name at 127.0.0.1 (DNS rebinding)."""
        if not (self.options.basic_auth or _is_loopback(urlsplit(f"//{request.host}").hostname or "")):
            return self.get_handler_delegate(request, web.ErrorHandler, {"status_code": 403})
        return super().find_handler(request, **kwargs)

    async def _inspect_new_workers(self) -> None:
        """Flower inspects workers only when it starts, so its API would omit those that join later."""
        alive = {name for name, worker in self.events.state.workers.items() if worker.alive}
        if any("active_queues" not in self.workers.get(name, ()) for name in alive):
            await self.update_workers()


class _Metrics(Metrics):  # type: ignore[misc]
    def prepare(self) -> None:
        self.get_current_user()  # raises 401; Flower itself serves this page to anyone


class _SameOrigin(web.OutputTransform):
    """Removes the CORS header with which Flower, when it has no login, lets any web site read its replies."""

    def transform_first_chunk(
        self, status_code: int, headers: httputil.HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, httputil.HTTPHeaders, bytes]:
        headers.pop("Access-Control-Allow-Origin", None)
        return status_code, headers, chunk
