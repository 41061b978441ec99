"""The commands `run`, `submit`, `wait`, `cancel` and `resume`."""

import json
import signal
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import (
    AsJson,
    BrokerUrl,
    Fresh,
    KeepResults,
    LeaseSeconds,
    LedgerUrl,
    RetryFailed,
    RunName,
    StudyPath,
    Workers,
)
from trialfleet.cli.dashboard import dashboard_beside
from trialfleet.cli.gpus import Gpus, gpus_and_slots
from trialfleet.cli.notices import NOT_STORED, NotifyUrl, noticed
from trialfleet.cli.studies import planned_study
from trialfleet.cli.terminal import Exit, say, show
from trialfleet_core.errors import BadInput

if TYPE_CHECKING:
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.records import RunRow
    from trialfleet.ledger.store import Ledger
    from trialfleet_broker.interface import Broker

_EXIT_CODES = {"finished": Exit.DONE, "paused": Exit.PAUSED, "queued": Exit.PENDING, "running": Exit.PENDING}


def run(
    study: StudyPath,
    fresh: Fresh = False,
    keep_results: KeepResults = False,
    retry_failed: RetryFailed = False,
    workers: Workers = None,
    gpus: Gpus = None,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
    notify: NotifyUrl = None,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Serve the dashboard while it runs.")
    ] = False,
) -> None:
    """Run a study, or continue it, and print what it found.

    Workers are embedded in this process unless a broker is set.
    """
    from trialfleet.fleet.settings import Settings
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.ledger.store import Ledger
    from trialfleet.scheduler import running

    settings, notifier = Settings.given(ledger, broker, lease_seconds), Notifier(notify)
    planned = planned_study(study, settings, fresh, keep_results, retry_failed)
    remote = running.connect(settings.broker) if settings.broker else None
    if remote and workers:
        say("warning: --workers has no effect, because a broker is set")
    if remote and gpus:
        say("warning: --gpus has no effect, because a broker is set; give it to `trialfleet worker`")
    with Ledger(settings.ledger) as store:
        row = running.submit(store, planned, say)
        with noticed(notifier, store, row.id):
            if row.state == "finished":
                say(f"{row.id} is already finished." + " `trialfleet dashboard` shows it." * dashboard)
            else:
                with dashboard_beside(settings, row.id) if dashboard else nullcontext():
                    row = drive_here(store, remote, row.id, settings, workers, gpus)
            show_and_exit(store, row, as_json)


def drive_here(
    store: "Ledger",
    remote: "Broker | None",
    run: str,
    settings: "Settings",
    workers: int | None,
    gpus: str | None = None,
    progress_at_once: bool = True,
) -> "RunRow":
    from trialfleet.results.watching import progress
    from trialfleet.scheduler import running

    devices, workers = gpus_and_slots(None if remote else gpus, workers)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with (
            running.fleet(store, remote, workers, run, devices) as broker,
            progress(progress_at_once) as watch,
        ):
            return running.drive(store, broker, run, settings.lease_seconds, say, watch)
    except KeyboardInterrupt:
        flag = f" --gpus {','.join(devices)}" if devices else ""
        say(f"Interrupted. Finished results are kept; `trialfleet resume {run}{flag}` continues.")
        raise typer.Exit(Exit.INTERRUPTED) from None


def show_and_exit(store: "Ledger", row: "RunRow", as_json: bool) -> None:
    from trialfleet.cli.summary import show_run

    show_run(store, row, as_json)
    raise typer.Exit(_EXIT_CODES.get(row.state, Exit.FAILED))


def submit(
    study: StudyPath,
    fresh: Fresh = False,
    keep_results: KeepResults = False,
    retry_failed: RetryFailed = False,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    notify: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Record a run for a coordinator to take, and print its id."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.history import History
    from trialfleet.scheduler import running

    if notify is not None:
        raise BadInput(f"submit cannot take --notify: {NOT_STORED}")
    settings = Settings.given(ledger, broker)
    planned = planned_study(study, settings, fresh, keep_results, retry_failed)
    with Ledger(settings.ledger) as store:
        row = running.submit(store, planned, say)
        show(json.dumps(History(store, row).summary()) if as_json else row.id)


def wait(
    run: RunName,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Give up after this many seconds, with exit code 124.")
    ] = None,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    notify: NotifyUrl = None,
) -> None:
    """Follow a run until it finishes, pauses or is cancelled."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.watching import progress
    from trialfleet.scheduler import running

    notifier = Notifier(notify)
    with Ledger(Settings.given(ledger, broker).ledger, create=False) as store, notifier:
        with progress() as watch:
            row = running.wait(store, store.run(run).id, timeout, watch)
        notifier.post(store, row)
        if _EXIT_CODES.get(row.state) is Exit.PENDING:
            say(f"Timed out: {row.id} is still {row.state}.")
        show_and_exit(store, row, as_json)


def cancel(
    run: RunName, ledger: LedgerUrl = None, broker: BrokerUrl = None, lease_seconds: LeaseSeconds = None
) -> None:
    """Stop a run and its programs, keeping finished results."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.store import Ledger
    from trialfleet.scheduler import running

    settings = Settings.given(ledger, broker, lease_seconds)
    with Ledger(settings.ledger, create=False) as store:
        row = running.cancel(store, settings, store.run(run).id)
    show(f"{row.id} is {row.state}.")


def resume(
    run: RunName,
    accept_failed: Annotated[
        bool,
        typer.Option(
            "--accept-failed",
            help="Record as failed the options that paused the run by being killed every time.",
        ),
    ] = False,
    workers: Workers = None,
    gpus: Gpus = None,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
    notify: NotifyUrl = None,
) -> None:
    """Continue a paused, cancelled or failed run.

    It is queued for a coordinator. If it ran embedded and no broker is set, it continues in this process.
    """
    from trialfleet.fleet.settings import Settings
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.text import count
    from trialfleet.scheduler import running
    from trialfleet.scheduler.killed import count_acceptable

    settings, notifier = Settings.given(ledger, broker, lease_seconds), Notifier(notify)
    with Ledger(settings.ledger, create=False) as store:
        row = store.run(run)
        if accept_failed:
            say(f"Accepting {count(count_acceptable(store, row), 'evaluation')} as failed.")
        request = {"accept_failed": True} if accept_failed else {}
        if running.resume(store, row, request) and running.continues_here(row, settings):
            with noticed(notifier, store, row.id):
                show_and_exit(store, drive_here(store, None, row.id, settings, workers, gpus), as_json=False)
        if notifier.wanted:
            say(f"warning: no notice will be posted, because a coordinator continues the run; {NOT_STORED}")
        show(f"{row.id} is {store.run(row.id).state}.")
