"""The `doctor` command."""

import shutil
from typing import NamedTuple

import typer

from trialfleet.cli.arguments import BrokerUrl, LedgerUrl
from trialfleet.cli.terminal import Exit, show, show_table
from trialfleet_core.errors import TrialfleetError


class _Check(NamedTuple):
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


def doctor(ledger: LedgerUrl = None, broker: BrokerUrl = None) -> None:
    """Check what works on this machine, and say how to fix the rest.

    It tries on the ledger and the broker what a run would do, and records nothing. The exit code is 1
    only if one of those two does not work, since every sandbox is optional. Workers that report a problem
    are listed too.
    """
    from trialfleet.fleet.settings import Settings
    from trialfleet_workers.sandboxes import diagnose

    settings = Settings.given(ledger, broker)
    required = [_ledger(settings.ledger), *_broker(settings.broker)]
    workers = _worker_problems(settings.broker) if settings.broker and required[1].ok else []
    checks = [
        *required,
        *workers,
        _redis_server(),
        *(_Check(f.name, f.ok, f.detail, f.remedy) for f in diagnose()),
    ]
    show_table(("ok" if check.ok else "no", check.name, check.detail) for check in checks)
    if remedies := [f"{check.name}: {check.remedy}" for check in checks if check.remedy]:
        show("\nTo fix:\n  " + "\n  ".join(remedies))
    raise typer.Exit(Exit.DONE if all(check.ok for check in required) else Exit.FAILED)


def _ledger(location: str) -> _Check:
    from trialfleet.ledger.database import NoLedger
    from trialfleet.ledger.diagnosis import check_creatable, check_writable, remedy_for
    from trialfleet.ledger.store import Ledger

    try:
        try:
            with Ledger(location, create=False) as ledger:
                check_writable(ledger.db)
                return _Check("ledger", True, ledger.db.name)
        except NoLedger:
            check_creatable(location)
            return _Check("ledger", True, "none yet; the first run creates it")
    except TrialfleetError as error:
        return _Check("ledger", False, str(error), remedy_for(error))


def _broker(url: str | None) -> list[_Check]:
    if not url:
        return [_Check("broker", True, "none is set, so runs are embedded")]
    from trialfleet.results.text import count
    from trialfleet_broker.diagnosis import diagnose
    from trialfleet_broker.redis import RedisBroker

    try:
        problems = diagnose(broker := RedisBroker(url))
        checks = [_Check("broker", not one.serious, one.detail, one.remedy) for one in problems]
        if all(check.ok for check in checks):
            workers = sum(bool(member.queues) for member in broker.members())
            checks.insert(0, _Check("broker", True, f"{broker.name}, with {count(workers, 'worker')}"))
        return checks
    except TrialfleetError as error:
        return [_Check("broker", False, str(error))]


def _worker_problems(url: str) -> list[_Check]:
    """They do not change the exit code, because other workers may be doing the work."""
    from trialfleet_broker.redis import RedisBroker

    try:
        return [_Check("worker", False, text) for text in sorted(map(str, RedisBroker(url).problems()))]
    except TrialfleetError as error:
        return [_Check("worker", False, str(error))]


def _redis_server() -> _Check:
    if path := shutil.which("redis-server"):
        return _Check("redis-server", True, path)
    detail = "not installed; only `trialfleet up` needs it"
    return _Check("redis-server", False, detail, "apt-get install redis-server")
