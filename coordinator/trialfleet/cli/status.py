"""The command `status`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import AsJson, BrokerUrl, LedgerUrl
from trialfleet.cli.terminal import say, show, show_table
from trialfleet.results.text import date, first_line, number, size
from trialfleet_core.errors import Unreachable

if TYPE_CHECKING:
    from trialfleet.ledger.records import RunRow
    from trialfleet_core.digests import Json

_RUNS_SHOWN = 20


def status(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Leave it out to see all runs and workers.")
    ] = None,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
) -> None:
    """Show one run, or all runs, workers and queues."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.database import NoLedger
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.overview import run_overviews

    settings = Settings.given(ledger, broker)
    try:
        with Ledger(settings.ledger, create=False) as store:
            if run is not None:
                from trialfleet.cli.summary import show_run

                return show_run(store, store.run(run), as_json)
            rows = store.runs()
            earlier = [row for row in rows[:-_RUNS_SHOWN] if as_json or row.state in ("queued", "running")]
            runs = run_overviews(store, earlier + rows[-_RUNS_SHOWN:])
    except NoLedger:
        if run is not None:
            raise
        rows, runs = [], []
    fleet = _fleet(settings.broker, rows) if settings.broker else {}
    if as_json:
        return print(json.dumps({"runs": runs, **fleet}))
    _show_runs(runs, len(rows))
    return _show_fleet(fleet) if fleet else None


def _fleet(url: str, rows: list["RunRow"]) -> "Json":
    from trialfleet.fleet.overview import fleet_overview
    from trialfleet_broker.redis import RedisBroker

    try:
        return fleet_overview(RedisBroker(url), rows)
    except Unreachable as error:
        say(f"warning: {error}")
        return {}


def _show_runs(runs: list["Json"], total: int) -> None:
    if not runs:
        show("No runs yet.")
        return
    lines = [
        (
            run["run"],
            run["state"],
            f"{run['evaluations']:,}" + f"/{run['planned']:,}" * bool(run["planned"]),
            ", ".join(f"{name} = {number(value)}" for name, value in (run["best"] or {}).items()),
            date(run["created"]),
            size(run["bytes"]),
            first_line(run["reason"] or run["waiting"] or ""),
        )
        for run in runs
    ]
    show_table([("run", "state", "evaluations", "best", "date", "size", ""), *lines])
    if total > len(runs):
        show(f"and {total - len(runs)} earlier runs; --json lists all")


def _show_fleet(fleet: "Json") -> None:
    from trialfleet.results.text import count
    from trialfleet_broker.interface import WorkerProblem

    members = f"{count(len(fleet['coordinators']), 'coordinator')}, {count(len(fleet['workers']), 'worker')}"
    show(f"\nBroker {fleet['broker']}: {members}\n")
    columns = ("depth", "slots", "wanted")
    queues = [(name, *(str(queue[key]) for key in columns)) for name, queue in fleet["queues"].items()]
    show_table([("queue", *columns), *queues])
    if workers := [(w["name"], str(w["slots"]), ", ".join(w["queues"])) for w in fleet["workers"]]:
        show()
        show_table([("worker", "slots", "queues"), *workers])
    for problem in fleet["worker_problems"]:
        show(f"\nWarning: {WorkerProblem(**problem)}")
