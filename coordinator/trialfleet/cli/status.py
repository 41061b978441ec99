"""The command `status`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import AsJson, BrokerUrl, LedgerUrl
from trialfleet.cli.terminal import say, show, show_table
from trialfleet.results.text import first_line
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
    from trialfleet.cli.summary import show_run
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.database import NoLedger
    from trialfleet.ledger.store import Ledger

    settings = Settings.given(ledger, broker)
    try:
        with Ledger(settings.ledger, create=False) as store:
            if run is not None:
                return show_run(store, store.run(run), as_json)
            rows = store.runs()
    except NoLedger:
        if run is not None:
            raise
        rows = []
    fleet = _fleet(settings.broker, rows) if settings.broker else {}
    if as_json:
        fields = ("state", "reason", "evaluations", "planned", "owner")
        runs = [
            {"run": row.id, **{f: getattr(row, f) for f in fields}, "waiting": row.held_up} for row in rows
        ]
        return print(json.dumps({"runs": runs, **fleet}))
    _show_runs(rows)
    return _show_fleet(fleet) if fleet else None


def _fleet(url: str, rows: list["RunRow"]) -> "Json":
    from trialfleet.fleet.overview import fleet_overview
    from trialfleet_broker.redis import RedisBroker

    try:
        return fleet_overview(RedisBroker(url), rows)
    except Unreachable as error:
        say(f"warning: {error}")
        return {}


def _show_runs(rows: list["RunRow"]) -> None:
    if not rows:
        show("No runs yet.")
        return
    shown = [row for row in rows[:-_RUNS_SHOWN] if row.state in ("queued", "running")] + rows[-_RUNS_SHOWN:]
    lines = [
        (
            r.id,
            r.state,
            f"{r.evaluations:,}" + f"/{r.planned:,}" * bool(r.planned),
            first_line(r.reason or r.held_up or ""),
        )
        for r in shown
    ]
    show_table([("run", "state", "evaluations", ""), *lines])
    if len(rows) > len(shown):
        show(f"and {len(rows) - len(shown)} earlier runs; --json lists all")


def _show_fleet(fleet: "Json") -> None:
    from trialfleet.results.text import count
    from trialfleet_broker.interface import WorkerProblem

    members = f"{count(len(fleet['coordinators']), 'coordinator')}, {count(len(fleet['workers']), 'worker')}"
    show(f"\nBroker {fleet['broker']}: {members}\n")
    queues = [(name, str(queue["depth"]), str(queue["slots"])) for name, queue in fleet["queues"].items()]
    show_table([("queue", "depth", "slots"), *queues])
    if workers := [(w["name"], str(w["slots"]), ", ".join(w["queues"])) for w in fleet["workers"]]:
        show()
        show_table([("worker", "slots", "queues"), *workers])
    for problem in fleet["worker_problems"]:
        show(f"\nWarning: {WorkerProblem(**problem)}")
