"""The `up` command."""

import os
import signal
import sys
from typing import Annotated

import typer

from trialfleet.cli.arguments import LeaseSeconds, LedgerUrl
from trialfleet.cli.dashboard import PORT as DASHBOARD_PORT
from trialfleet.cli.flower import PORT as FLOWER_PORT
from trialfleet.cli.gpus import Gpus, gpus_and_slots
from trialfleet.cli.terminal import Exit, say, show
from trialfleet_core.errors import BadInput


def up(
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Evaluations at once. Default: one for each core, up to 8."),
    ] = None,
    gpus: Gpus = None,
    flower_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"Default: {FLOWER_PORT}, or another if that is in use."),
    ] = None,
    dashboard_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"Default: {DASHBOARD_PORT}, or another if that is in use."),
    ] = None,
    ledger: LedgerUrl = None,
    lease_seconds: LeaseSeconds = None,
) -> None:
    """Run a whole fleet here: a private Redis, a coordinator, the three pools, the dashboard and Flower.

    Other terminals in this folder can submit to it with no settings. Ctrl-C stops it; its runs continue
    when it is started again.
    """
    from trialfleet.fleet.local_fleet import LocalFleet, WebPorts, find_redis, private_broker
    from trialfleet.fleet.settings import Settings, default_slots, folder_defaults
    from trialfleet.results.text import count
    from trialfleet_broker.urls import masked

    devices, workers = gpus_and_slots(gpus, workers)
    redis, slots, signals = find_redis(), workers or default_slots(), _stop_requests()
    settings = Settings.given(ledger, private_broker(), lease_seconds)
    with folder_defaults(settings):
        ports = WebPorts(
            _port("the dashboard", "--dashboard-port", dashboard_port, DASHBOARD_PORT),
            _port("Flower", "--flower-port", flower_port, FLOWER_PORT),
        )
        if ports.dashboard == ports.flower:
            raise BadInput(f"the dashboard and Flower cannot both use port {ports.flower}")
        if os.environ.get("TRIALFLEET_BROKER"):
            say("warning: this fleet has its own Redis; unset TRIALFLEET_BROKER in the terminals that use it")
        fleet = LocalFleet(settings, ports, signals, say)
        with fleet.started(redis, slots, devices):
            if not signals:
                show(f"Dashboard: http://127.0.0.1:{ports.dashboard}")
                show(f"Flower: http://127.0.0.1:{ports.flower}\nLedger: {masked(settings.ledger)}")
                show(f"Fleet ready, with {count(slots, 'slot')} for evaluations. Ctrl-C stops it.")
                show("In another terminal in this folder: trialfleet submit study.toml")
                sys.stdout.flush()
            fleet.keep_alive()
            say("Stopping. Unfinished runs continue at the next `trialfleet up`.")
    raise typer.Exit(Exit.INTERRUPTED if signals[0] == signal.SIGINT else Exit.DONE)


def _stop_requests() -> list[int]:
    """Return a list to which each SIGINT and SIGTERM is appended from now on."""
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    return received


def _port(service: str, flag: str, given: int | None, default: int) -> int:
    from trialfleet.fleet.ports import LOOPBACK, free_port, listen_error

    try:
        return free_port(default if given is None else given)
    except OSError as error:
        if given is not None:
            raise listen_error(LOOPBACK, given, flag, error) from None
        say(f"warning: port {default} is in use, so {service} uses another")
        return free_port()
