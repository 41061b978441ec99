"""What all of the dashboard's handlers share, and the checks that every request passes."""

import asyncio
import base64
import json
import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from tornado import web

from trialfleet.dashboard.actions import Actions, Answer
from trialfleet.dashboard.latest import LatestOfEach
from trialfleet.dashboard.rendering import template
from trialfleet.dashboard.runs import NotFound, Runs
from trialfleet.fleet.access import is_loopback
from trialfleet_core.errors import BadInput, TrialfleetError, Unreachable

T = TypeVar("T")

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with none at all, a browser sends a form with the Origin "null"
    "Cache-Control": "private, no-cache",
}
_ANSWERS_KEPT = 100


class Forbidden(TrialfleetError):
    """A request comes from somewhere that may not make it."""


@dataclass
class Site:
    runs: Runs
    actions: Actions
    auth: str | None
    url: str | None
    """The address that people open, if it is not the one that the server listens on."""
    read_only: bool
    token: str = field(default_factory=secrets.token_urlsafe)
    """Every form carries it. Another site cannot read it, and so cannot make a browser act."""
    answers: OrderedDict[str, Answer] = field(default_factory=OrderedDict)
    shared_views: LatestOfEach[Any] = field(default_factory=lambda: LatestOfEach(8))

    @property
    def prefix(self) -> str:
        return urlsplit(self.url or "").path

    def remember(self, answer: Answer) -> str:
        """Keep an answer for the page that follows. Its address holds no text, which a link could forge."""
        self.answers[name := secrets.token_hex(6)] = answer
        if len(self.answers) > _ANSWERS_KEPT:
            self.answers.popitem(last=False)
        return name


class Handler(web.RequestHandler):
    def initialize(self, site: Site) -> None:
        self.site = site

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        self._check_host()
        if self.site.auth:
            self._check_login(self.site.auth)
        if self.request.method not in ("GET", "HEAD"):
            self._check_action()

    def _check_host(self) -> None:
        """Another site can point its own name at 127.0.0.1 (DNS rebinding), but it would lack the login."""
        name = self.request.host_name.strip("[]")
        if not (self.site.auth or is_loopback(name) or name == urlsplit(self.site.url or "").hostname):
            raise Forbidden("this host name is not the dashboard's; behind a proxy, start it with --url")

    def _check_login(self, auth: str) -> None:
        scheme, _, given = self.request.headers.get("Authorization", "").partition(" ")
        if not (scheme.lower() == "basic" and _same(given.strip(), base64.b64encode(auth.encode()).decode())):
            self.set_status(HTTPStatus.UNAUTHORIZED)
            self.set_header("WWW-Authenticate", 'Basic realm="trialfleet"')
            raise web.Finish("This dashboard needs a login.\n")

    def _check_action(self) -> None:
        if self.site.read_only:
            raise Forbidden("this dashboard is read-only")
        origin, public = self.request.headers.get("Origin", ""), urlsplit(self.site.url or "")
        own = {f"{scheme}://{self.request.host}" for scheme in ("http", "https")}
        if origin not in own | ({f"{public.scheme}://{public.netloc.lower()}"} if public.netloc else set()):
            raise Forbidden(
                "this request did not come from the dashboard; behind a proxy, start it with --url"
            )
        if not _same(self.get_body_argument("token", ""), self.site.token):
            raise Forbidden("this page is from an earlier start of the dashboard; reload it and try again")

    async def head(self, *arguments: str) -> None:
        if answer := self.get(*arguments):
            await answer

    @property
    def root(self) -> str:
        """The way from this page to the first. Links are relative, so they hold under any proxy's path."""
        path, prefix = self.request.path, self.site.prefix
        own = path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path
        return "../" * (own.count("/") - 1) or "./"

    async def off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        """Reading the ledger blocks, so it is done in another thread."""
        return await asyncio.get_running_loop().run_in_executor(None, work, *arguments)

    def page(self, name: str, **content: object) -> str:
        return template(name).render(content, root=self.root, site=self.site)

    def write_json(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(value))

    def as_download(self, name: str) -> None:
        """A browser must save what follows and never show it, since a program or a model wrote it."""
        self.set_header("Content-Type", "application/octet-stream")
        self.set_header("Content-Security-Policy", "default-src 'none'; sandbox")
        encoded = quote(name.rpartition("/")[2][-200:], safe="", errors="replace")
        self.set_header("Content-Disposition", f"attachment; filename*=UTF-8''{encoded}")

    def log_exception(self, typ: Any, value: BaseException | None, tb: Any) -> None:
        if not isinstance(value, TrialfleetError | web.HTTPError):
            super().log_exception(typ, value, tb)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        kinds = {NotFound: 404, BadInput: 400, Forbidden: 403, Unreachable: 503}
        status = HTTPStatus(
            next((code for kind, code in kinds.items() if isinstance(error, kind)), status_code)
        )
        self.set_status(status)
        self.show_error(status, str(error) if isinstance(error, TrialfleetError) else status.description)

    def show_error(self, status: HTTPStatus, message: str) -> None:
        """A page that was refused tells nothing of the site. The others have its frame, and try again."""
        if isinstance(self, JsonHandler):
            self.write_json({"error": message})
        elif status == HTTPStatus.FORBIDDEN:
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            self.finish(f"Refused: {message}.\n")
        else:
            self.finish(self.page("error.html", status=status, message=message))


class JsonHandler(Handler):
    """Its errors are JSON too."""


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())
