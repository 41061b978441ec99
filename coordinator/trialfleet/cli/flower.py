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
    broker: BrokerUrl = None,
) -> None:
    """Watch a fleet's workers, queues and tasks in a browser."""
    from trialfleet.cli.fleet import await_broker
    from trialfleet.fleet.flower import check_access, serve
    from trialfleet.fleet.settings import Settings

    check_access(address, auth)
    serve(await_broker(Settings.given(None, broker).require_broker()), address, port, auth, say)
