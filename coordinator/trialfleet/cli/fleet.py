"""The `worker` and `coordinator` commands."""

import logging
import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import BrokerUrl, LeaseSeconds, LedgerUrl, Workers
from trialfleet.cli.gpus import Gpus, gpus_and_slots
from trialfleet.cli.notices import NotifyUrl
from trialfleet.cli.terminal import say
from trialfleet.results.text import printable
from trialfleet_core.errors import BadInput

if TYPE_CHECKING:
    from trialfleet.ledger.fence import Listener
    from trialfleet.ledger.store import Ledger
    from trialfleet_broker.interface import Broker


class Pool(StrEnum):
    FORECAST = "forecast"
    ALLOCATE = "allocate"
    EVALUATE = "evaluate"


Pools = Annotated[
    list[Pool] | None, typer.Option("--pool", help="A pool to serve; may be repeated. Default: all three.")
]
Queues = Annotated[
    list[str] | None,
    typer.Option("--queue", metavar="NAME", help="Take evaluations from this named queue instead."),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        "--allow", metavar="KIND", help="A kind of sandbox to accept; may be repeated. Default: all."
    ),
]
_LEAST_BROKER_WAIT_SECONDS = 60


def worker(
    pool: Pools = None,
    queue: Queues = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Tasks at once (slots). Default: one for each core, up to 8."),
    ] = None,
    allow: Allow = None,
    gpus: Gpus = None,
    exit_when_idle: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Exit after this long without a task.")
    ] = None,
    stop_timeout: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="Hand back tasks that still run this long after SIGTERM."
        ),
    ] = None,
    status_file: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help='For probes: keep rewriting it with "ready", or with a problem.'),
    ] = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
) -> None:
    """Run tasks from the broker.

    On SIGTERM, running tasks finish first. SIGUSR1 saves their checkpoints and hands them back at once.
    """
    _exit_on(signal.SIGTERM, signal.SIGUSR1)
    from trialfleet.fleet.open_files import make_room
    from trialfleet.fleet.settings import Settings, default_slots
    from trialfleet.fleet.waiting import await_broker
    from trialfleet_workers.runtime.worker import WorkerSettings, serve

    settings = Settings.given(None, broker, lease_seconds)
    kinds = sandbox_kinds(allow)
    devices, concurrency = gpus_and_slots(gpus, concurrency)
    slots = concurrency or default_slots()
    make_room(slots)
    queues = queues_of(pool, queue)
    if status_file:
        status_file.write_text("starting\n")
    # A worker that is not to stay idle must not hold its machine for a broker that it cannot reach, either.
    patience = math.inf if exit_when_idle is None else max(exit_when_idle, _LEAST_BROKER_WAIT_SECONDS)
    redis = await_broker(settings.require_broker(), say, patience)
    say(f"Worker ready on {redis.name}: {slots} slot{'s' * (slots != 1)} for {', '.join(queues)}")
    leaving = (exit_when_idle, stop_timeout)
    chosen = WorkerSettings(
        queues, slots, settings.lease_seconds, kinds or None, devices, *leaving, status_file
    )
    raise typer.Exit(serve(redis, chosen))


def _exit_on(*numbers: int) -> None:
    """Until a process serves, it has nothing to finish, and being told to leave is no failure."""
    for number in numbers:
        signal.signal(number, lambda *_: sys.exit())


def sandbox_kinds(allow: list[str] | None) -> list[str]:
    from trialfleet_workers.plugins.registry import find

    for kind in (kinds := _split(allow)):
        find("sandbox", kind)
    return kinds


def _split(given: list[str] | None) -> list[str]:
    return [part.strip() for value in given or () for part in value.split(",") if part.strip()]


def queues_of(pool: list[Pool] | None, queue: list[str] | None) -> list[str]:
    from trialfleet_broker.queues import queue_name
    from trialfleet_core.protocol.plan import RunConfig

    pools, names = pool or list(Pool), _split(queue)
    if names and Pool.EVALUATE not in pools:
        raise BadInput("--queue names a queue of evaluations, so it needs --pool evaluate")
    for name in names:
        RunConfig.parse({"queue": name}, "worker")
    return list(dict.fromkeys(queue_name(pool.value, name) for pool in pools for name in names or [""]))


def coordinator(
    workers: Workers = None,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
    notify: NotifyUrl = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="PORT", help="Serve Prometheus metrics here.")
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address that metrics are served on.")
    ] = "127.0.0.1",
) -> None:
    """Drive submitted runs. Start several for failover.

    Workers are embedded in this process unless a broker is set. On SIGTERM, it hands its runs over to
    other coordinators.
    """
    _exit_on(signal.SIGTERM)
    from trialfleet.fleet.settings import Settings
    from trialfleet.fleet.waiting import await_broker, await_ledger
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.scheduler.running import fleet
    from trialfleet.scheduler.service import coordinate

    settings, notifier = Settings.given(ledger, broker, lease_seconds), Notifier(notify)
    remote = await_broker(settings.broker, say) if settings.broker else None
    store = await_ledger(settings.ledger, say)
    handler, log, stop = logging.StreamHandler(), logging.getLogger("trialfleet"), threading.Event()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with (
        store,
        notifier,
        fleet(store, remote, workers) as chosen,
        _metrics(store, chosen, metrics_host, metrics_port) as listeners,
    ):
        where = f"broker {remote.name}" if remote else "embedded workers"
        say(f"Coordinator ready: ledger {store.db.name}, {where}")
        coordinate(store, chosen, settings.lease_seconds, stop, listeners, partial(notifier.post, store))


@contextmanager
def _metrics(store: "Ledger", broker: "Broker", host: str, port: int | None) -> Iterator[list["Listener"]]:
    from trialfleet_workers.runtime.tracing import NEEDS_EXTRA

    if port is None:
        yield []
        return
    try:
        from trialfleet.integrations.prometheus import served_metrics
    except ModuleNotFoundError:
        raise BadInput(f"--metrics-port {NEEDS_EXTRA}") from None
    with served_metrics(store, broker, host, port) as listener:
        yield [listener]


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
