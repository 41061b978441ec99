"""`doctor`."""

import shutil
from collections.abc import Callable
from typing import TYPE_CHECKING

import typer

from trialfleet.cli.arguments import BrokerUrl, LedgerUrl
from trialfleet.cli.terminal import Exit, show, show_table
from trialfleet_core.errors import TrialfleetError

if TYPE_CHECKING:
    from trialfleet.fleet.settings import Settings


def doctor(ledger: LedgerUrl = None, broker: BrokerUrl = None) -> None:
    """Say what works on this machine, and how to mend the rest.

    Exits 1 only if the ledger or the broker that is set does not work: every sandbox is optional.
    """
    from trialfleet.fleet.settings import Settings
    from trialfleet_workers.sandboxes import diagnose

    settings = Settings.given(ledger, broker)
    needed = [_tried("ledger", _ledger, settings), _tried("broker", _broker, settings)]
    server = shutil.which("redis-server")
    optional = [("redis-server", bool(server), server or "not installed; only `trialfleet up` needs it")]
    findings = diagnose()
    optional += [(finding.name, finding.ok, finding.detail) for finding in findings]
    show_table(("ok" if ok else "no", name, detail) for name, ok, detail in needed + optional)
    remedies = [f"{finding.name}: {finding.remedy}" for finding in findings if finding.remedy]
    remedies += [] if server else ["redis-server: apt-get install redis-server"]
    if remedies:
        show("\nTo mend:\n  " + "\n  ".join(remedies))
    raise typer.Exit(Exit.DONE if all(ok for _, ok, _ in needed) else Exit.FAILED)


def _tried(name: str, check: Callable[["Settings"], str], settings: "Settings") -> tuple[str, bool, str]:
    try:
        return name, True, check(settings)
    except TrialfleetError as error:
        return name, False, str(error)


def _ledger(settings: "Settings") -> str:
    from trialfleet.ledger.database import NoLedger
    from trialfleet.ledger.store import Ledger

    try:
        with Ledger(settings.ledger, create=False) as ledger:
            return ledger.db.name
    except NoLedger:
        return "none yet; the first run creates it"


def _broker(settings: "Settings") -> str:
    from trialfleet.results.text import count
    from trialfleet.scheduler.running import connect
    from trialfleet_broker.urls import masked

    if not settings.broker:
        return "none is set, so runs are embedded"
    workers = sum(bool(member.queues) for member in connect(settings.broker).members())
    return f"{masked(settings.broker)}, with {count(workers, 'worker')}"
