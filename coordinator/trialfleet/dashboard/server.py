"""The dashboard's routes, and serving them."""

import asyncio
import logging
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.resources import files

from tornado import httpserver, netutil, web

from trialfleet.dashboard import api, downloads, pages
from trialfleet.dashboard.actions import ACTIONS
from trialfleet.dashboard.rendering import PACKAGE, template
from trialfleet.dashboard.runs import NotFound, Runs
from trialfleet.dashboard.site import Handler, JsonHandler, Site
from trialfleet_core.errors import TrialfleetError

MAX_UPLOAD_BYTES = 64 * 2**20
_TYPES = {"style.css": "text/css", "dashboard.js": "text/javascript", "icon.svg": "image/svg+xml"}
_PART = "([^/]+)"


class Static(Handler):
    def get(self, name: str) -> None:
        self.set_header("Content-Type", f"{_TYPES[name]}; charset=utf-8")
        self.finish(_static(name))


@cache
def _static(name: str) -> str:
    own = (files(PACKAGE) / "static" / name).read_text(encoding="utf-8")
    return f"{template(name).render()}\n{own}" if name == "style.css" else own


class Missing(Handler):
    def get(self) -> None:
        raise NotFound("there is no page at this address")


class MissingJson(Missing, JsonHandler):
    pass


def _one_of(names: Iterable[str]) -> str:
    return f"({'|'.join(map(re.escape, names))})"


_ROUTES: list[tuple[str, type[Handler]]] = [
    ("/", pages.RunsPage),
    ("/compare", pages.ComparePage),
    ("/fleet", pages.FleetPage),
    ("/runs/[^/]+", pages.WithSlash),
    (f"/runs/{_PART}/{_one_of(downloads.RUN_FILES)}", downloads.RunFile),
    (f"/runs/{_PART}/([^/]*)", pages.RunPage),
    (f"/runs/{_PART}/evaluations/{_PART}", pages.EvaluationPageHandler),
    (f"/runs/{_PART}/evaluations/{_PART}/file", downloads.EvaluationFile),
    (f"/runs/{_PART}/actions/{_one_of(ACTIONS)}", pages.ActionHandler),
    ("/api/runs/?", api.RunsApi),
    (f"/api/runs/{_PART}/?", api.RunApi),
    (f"/api/runs/{_PART}/evaluations", api.EvaluationsApi),
    ("/api/.*", MissingJson),
    (f"/static/{_one_of(_TYPES)}", Static),
]


def application(site: Site) -> web.Application:
    """Some proxies remove the path under which they serve it and others keep it, so it answers at both."""
    routes = list(_ROUTES)
    if prefix := re.escape(site.prefix):
        routes = [
            (prefix, pages.WithSlash),
            *((prefix + path, handler) for path, handler in _ROUTES),
            *routes,
        ]
    return web.Application(
        [(path, handler, {"site": site}) for path, handler in [*routes, (".*", Missing)]],
        compress_response=True,
        log_function=lambda _: None,
    )


def listen(address: str, port: int) -> list[socket.socket]:
    """Raises `OSError`."""
    return netutil.bind_sockets(port, address or None)


def serve(site: Site, sockets: list[socket.socket], ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    logging.getLogger("tornado.general").setLevel(logging.ERROR)  # it warns of every malformed request

    async def until_stopped() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        server = httpserver.HTTPServer(application(site), max_body_size=MAX_UPLOAD_BYTES)
        server.add_sockets(sockets)
        threading.Thread(target=_preload, args=(site.runs,), daemon=True).start()
        ready()
        await stop.wait()
        server.stop()

    try:
        asyncio.run(until_stopped())
    finally:
        site.actions.close()


def _preload(runs: Runs) -> None:
    for row in runs.likely_viewed():
        with suppress(TrialfleetError):  # its page will say what is wrong
            pages.preload(runs.followed(row))
