"""The `flower` command."""

from typing import Annotated

import typer

from trialfleet.cli.arguments import BrokerUrl
from trialfleet.cli.terminal import say

PORT = 5555


def flower(
    address: Annotated[
        str, typer.Option(metavar="HOST", help="Where to listen. Any address but loopback needs --auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 means any free port.")] = PORT,
    auth: Annotated[
        str | None,
        typer.Option(
            metavar="USER:PASSWORD",
            envvar="TRIALFLEET_FLOWER_AUTH",
            show_envvar=False,
            help="Require this login. Default: TRIALFLEET_FLOWER_AUTH, which other users cannot see.",
        ),
    ] = None,
    url_prefix: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            envvar="TRIALFLEET_FLOWER_URL_PREFIX",
            help="The path under which a proxy serves it, such as /flower.",
        ),
    ] = None,
    dashboard_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Link tasks to their runs here. Default: TRIALFLEET_DASHBOARD_URL."),
    ] = None,
    broker: BrokerUrl = None,
) -> None:
    """Watch a fleet's workers, queues and tasks in a browser."""
    from trialfleet.fleet.access import check_access
    from trialfleet.fleet.flower import checked_prefix, serve
    from trialfleet.fleet.settings import Settings
    from trialfleet.fleet.waiting import await_broker

    check_access("Flower", address, auth)
    prefix, settings = checked_prefix(url_prefix), Settings.given(None, broker, dashboard_url=dashboard_url)
    serve(
        await_broker(settings.require_broker(), say), address, port, auth, say, prefix, settings.dashboard_url
    )
