"""Serving Flower, read-only. Unless it has a login, other machines and other web sites cannot reach it."""

import ast
import asyncio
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
from flower.views.tasks import TaskView
from tornado import httputil, ioloop, template, web

from trialfleet.fleet.access import check_access, is_loopback
from trialfleet.fleet.flower_tasks import TaskStates
from trialfleet.fleet.ports import listen_error
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.messages import run_of

_OPTIONS = {
    "read_only": True,  # only a coordinator may send, retry or stop a task
    "enable_events": False,  # workers always send events, so Flower need not ask them to
    "max_tasks": 10_000,
    "purge_offline_workers": 600,
    "tasks_columns": "uuid,kwargs,state,result,received,runtime,worker",
}


_TASK_PAGE = """{% extends "task.html" %}{% block navbar %}
{% module Template("navbar.html", active_tab="tasks") %}
{% if run %}<p style="margin: 1rem 2.5rem 0">Run {{ run }}:
{% if dashboard %}<a href="{{ dashboard }}/runs/{{ url_escape(run, False) }}/">open in the dashboard</a>
{% if task.state == "FAILURE" %}or
<a href="{{ dashboard }}/runs/{{ url_escape(run, False) }}/failures">see all its failures</a>{% end %}
{% else %}<code>trialfleet dashboard</code> shows it. For a link, start Flower with --dashboard-url.
{% end %}</p>{% end %}{% end %}"""


def checked_prefix(url_prefix: str | None) -> str:
    """The path without slashes at its ends. Flower makes it part of regular expressions."""
    prefix = (url_prefix or "").strip("/")
    if prefix and not re.fullmatch(r"[\w~-][\w.~-]*(/[\w~-][\w.~-]*)*", prefix, re.ASCII):
        raise BadInput(f'--url-prefix is "{url_prefix:.60}", but must be a path such as /flower')
    return prefix


def serve(
    broker: RedisBroker,
    address: str,
    port: int,
    auth: str | None,
    say: Callable[[str], None],
    url_prefix: str | None = None,
    dashboard_url: str | None = None,
) -> None:
    """Serve until SIGINT or SIGTERM."""
    check_access("Flower", address, auth)
    prefix = checked_prefix(url_prefix)
    root = f"/{prefix}" if prefix else ""
    given = {"address": address, "port": port, "basic_auth": [auth] if auth else [], "url_prefix": prefix}
    for name, value in {**_OPTIONS, **given, "format_task": _shorten_task}.items():
        setattr(options, name, value)
    os.environ["FLOWER_UNAUTHENTICATED_API"] = str(auth is None)
    logging.getLogger("tornado.access").disabled = True
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # it warns whenever there is no worker
    broker.app.conf.broker_use_ssl = _tls_options(broker)
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    paths = {name: root + settings[name] for name in ("login_url", "static_url_prefix")}
    app = _FlowerApp(root, broker, options, broker.app, **settings | paths, dashboard_url=dashboard_url)
    try:
        port = app.start_http_server()
    except OSError as error:
        raise listen_error(address, port, "--port", error) from None
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, app.stop)
    host = f"[{address}]" if ":" in address else address or socket.gethostname()
    say(f"Flower ready at http://{host}:{port}{root and f'{root}/'} for {broker.name}")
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
    def __init__(self, root: str, broker: RedisBroker, *args: Any, **kwargs: Any) -> None:
        """`root` is the path that Flower is served under, or empty."""
        super().__init__(*args, **kwargs, template_loader=_Templates(kwargs["template_path"]))
        self._root, self._broker = root, broker
        limits = {"max_tasks_in_memory": options.max_tasks, "max_workers_in_memory": options.max_workers}
        self.events.state = TaskStates(**limits)
        self.add_handlers(".*", [(f"{root}/metrics", _Metrics), (f"{root}/task/(.+)", _TaskPage)])
        self.add_transform(_SameOrigin)
        ioloop.PeriodicCallback(self._inspect_new_workers, 1000).start()
        ioloop.PeriodicCallback(self._drop_silent_workers, 1000).start()

    @property
    def broker_uri_with_password(self) -> str:
        """Where Flower reads queue depths. Its own client would ask only the first Sentinel."""
        return self._broker.primary_url()

    def find_handler(self, request: httputil.HTTPServerRequest, **kwargs: Any) -> Any:
        """Refuse other host names, since a web site can point its own name at 127.0.0.1 (DNS rebinding)."""
        if not (self.options.basic_auth or is_loopback(urlsplit(f"//{request.host}").hostname or "")):
            return self.get_handler_delegate(request, web.ErrorHandler, {"status_code": 403})
        if request.path == self._root:
            request.path += "/"
        elif not request.path.startswith(f"{self._root}/"):  # some proxies remove the path that they serve
            request.path = self._root + request.path
        return super().find_handler(request, **kwargs)

    def _drop_silent_workers(self) -> None:
        for name in self.events.state.drop_silent_workers():
            if inspected := self.workers.get(name):
                inspected.update(active=[], reserved=[])

    async def _inspect_new_workers(self) -> None:
        """Flower inspects workers only when it starts, so its API would omit those that join later."""
        alive = {name for name, worker in self.events.state.workers.items() if worker.alive}
        if any("active_queues" not in self.workers.get(name, ()) for name in alive):
            await self.update_workers()


class _Templates(template.Loader):
    """Flower's own templates, and a task's page with a link to its run."""

    def _create_template(self, name: str) -> template.Template:
        if name == "task_of_run.html":
            return template.Template(_TASK_PAGE, name, self)
        return super()._create_template(name)


class _TaskPage(TaskView):  # type: ignore[misc]
    def render(self, name: str, **values: Any) -> None:
        if name == "task.html":
            task = values["task"]
            run = run_of(task.uuid) if (task.name or "trialfleet.").startswith("trialfleet.") else None
            name, values = (
                "task_of_run.html",
                {**values, "run": run, "dashboard": self.settings["dashboard_url"]},
            )
        super().render(name, **values)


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
