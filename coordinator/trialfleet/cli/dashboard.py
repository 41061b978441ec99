"""The command `dashboard`, and running one beside another command."""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import BrokerUrl, LedgerUrl
from trialfleet.cli.terminal import say, show
from trialfleet_core.errors import Unreachable

if TYPE_CHECKING:
    from trialfleet.fleet.settings import Settings

PORT = 8484
_READY = "Dashboard ready at "


def dashboard(
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"Default: {PORT}, or another if that is in use. 0 means any."),
    ] = None,
    address: Annotated[
        str, typer.Option(metavar="HOST", help="Where to listen. Any address but loopback needs --auth.")
    ] = "127.0.0.1",
    auth: Annotated[
        str | None,
        typer.Option(
            metavar="USER:PASSWORD",
            envvar="TRIALFLEET_DASHBOARD_AUTH",
            show_envvar=False,
            help="Require this login. Default: TRIALFLEET_DASHBOARD_AUTH, which other users cannot see.",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="Behind a proxy, the address that people open, with any path prefix, such as "
            "https://example.org/trials. Default: TRIALFLEET_DASHBOARD_URL.",
        ),
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every action.")] = False,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
) -> None:
    """Watch and steer the ledger's runs in a browser."""
    from trialfleet.fleet.access import check_access
    from trialfleet.fleet.settings import Settings

    check_access("dashboard", address, auth)
    settings = partial(Settings.given, ledger, broker, dashboard_url=url)
    url = settings().dashboard_url

    from trialfleet.dashboard.actions import Actions
    from trialfleet.dashboard.runs import Runs
    from trialfleet.dashboard.server import serve
    from trialfleet.dashboard.site import Site

    runs = Runs(settings)
    with suppress(Unreachable):  # a database may start later, but a wrong setting is refused now
        runs.rows()
    sockets = _listen(address, port)
    host = f"[{address}]" if ":" in address else address or socket.gethostname()
    own = f"http://{host}:{sockets[0].getsockname()[1]}"

    def ready() -> None:
        show(_READY + own + (f", for {url}/" if url and url != own else ""))
        sys.stdout.flush()

    serve(Site(runs, Actions(runs, say), auth, url, read_only), sockets, ready)


def _listen(address: str, port: int | None) -> list[socket.socket]:
    from trialfleet.dashboard.server import listen
    from trialfleet.fleet.ports import listen_error

    if port is None:
        with suppress(OSError):
            return listen(address, PORT)
    try:
        return listen(address, port or 0)
    except OSError as error:
        raise listen_error(address, port or PORT, "--port", error) from None


@contextmanager
def dashboard_beside(settings: "Settings", run: str) -> Iterator[None]:
    """Serve a dashboard during the block. It has its own process, so that it cannot hold up the run."""
    from urllib.parse import quote

    from trialfleet.fleet.services import Service

    ready = threading.Event()

    def relay(name: str, line: str) -> None:
        if line.startswith(_READY):
            say(f"Dashboard: {line.removeprefix(_READY).partition(',')[0]}/runs/{quote(run)}/")
            ready.set()
        else:
            say(f"{name} | {line}")

    env = os.environ | {"TRIALFLEET_LEDGER": settings.ledger, "TRIALFLEET_BROKER": settings.broker or ""}
    service = Service("dashboard", [sys.executable, "-P", "-m", "trialfleet", "dashboard"], env, relay)
    try:
        while service.alive and not ready.wait(0.1):
            pass
        yield
    finally:
        service.kill()
        say("The dashboard has stopped with this command; `trialfleet dashboard` opens it again.")
