"""The commands `compare`, `delete` and `import`."""

import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import AsJson, LedgerUrl
from trialfleet.cli.terminal import Exit, say, show, show_table
from trialfleet.results.text import count, date, one_line, size
from trialfleet_core.errors import BadInput

if TYPE_CHECKING:
    from trialfleet.ledger.records import RunRow
    from trialfleet.ledger.store import Ledger


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Two or more runs, or one study's name for all its runs."),
    ],
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
) -> None:
    """Show runs side by side, and how their studies differ."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.store import Ledger
    from trialfleet.planning.differences import differences
    from trialfleet.results.comparison import compare_runs, comparison_rows
    from trialfleet.results.history import History

    with Ledger(Settings.given(ledger).ledger, create=False) as store:
        rows = (len(runs) == 1 and store.runs(runs[0])) or _distinct([store.run(run) for run in runs])
        if len(rows) < 2:
            raise BadInput(
                f"there is only {rows[0].id} to compare; name a second run, as `status` lists them"
            )
        histories = [History(store, row) for row in rows]
        compared, first = compare_runs(histories), histories[0]
        changes = [differences(first.plan, other.plan, first.payload) for other in histories]
    if as_json:
        described = [run | {"differences": text} for run, text in zip(compared["runs"], changes, strict=True)]
        return print(json.dumps(compared | {"runs": described}))
    show_table(comparison_rows(compared))
    show()
    for row, text in zip(rows[1:], changes[1:], strict=True):
        how = f"in {text}" if text else "in none of its study's settings"
        show(one_line(f"{row.id} differs from {rows[0].id} {how}."))
    return None


def _distinct(rows: list["RunRow"]) -> list["RunRow"]:
    return list({row.id: row for row in rows}.values())


def delete(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="A run's id, or a study's name for the run that was last run."),
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    ledger: LedgerUrl = None,
) -> None:
    """Delete halted runs, with the output and artifacts that no other run needs. This cannot be undone."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.deletion import require_halted
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.deleting import delete_runs

    with Ledger(Settings.given(ledger).ledger, create=False) as store:
        rows = _distinct([store.run(run) for run in runs])
        for row in rows:
            require_halted(row.id, row.state)
        if not yes:
            _confirm(store, rows)
        freed = delete_runs(store, rows)
    amounts = {"the ledger": freed.ledger_bytes, "the artifact store": freed.artifact_bytes}
    parts = [f"{size(amount)} in {place}" for place, amount in amounts.items() if amount]
    show(f"Deleted {', '.join(row.id for row in rows)}." + f" Freed {' and '.join(parts)}." * bool(parts))
    if freed.shared_bytes >= 10_000:
        show(f"Kept {size(freed.shared_bytes)} that other runs need.")
    for warning in freed.warnings:
        say(f"warning: {warning}")


def _confirm(store: "Ledger", rows: list["RunRow"]) -> None:
    from trialfleet.results.overview import run_overviews

    for run in run_overviews(store, rows):
        facts = [
            run["state"],
            date(run["created"]),
            count(run["evaluations"], "evaluation"),
            size(run["bytes"]),
        ]
        say(f"{run['run']}: {', '.join(facts)}")
    if not sys.stdin.isatty():
        raise BadInput("nothing was deleted; add --yes to delete without being asked")
    if not typer.confirm("Delete? This cannot be undone", err=True):
        say("Nothing was deleted.")
        raise typer.Exit(Exit.FAILED)


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A bundle, from `export --bundle`.")],
    head: Annotated[str | None, typer.Option(metavar="HASH", help="A head that you were given.")] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Verify a bundle and add its run to the ledger, for status, report and dashboard. It runs nothing."""
    from trialfleet.audit.bundle.importing import import_bundle
    from trialfleet.fleet.settings import Settings

    row, changed = import_bundle(Settings.given(ledger).ledger, file, head and head.strip().lower())
    if changed:
        show(f"Imported {row.id}, which is {row.state} with {count(row.evaluations, 'evaluation')}.")
    else:
        show(f"The ledger already has all of {row.id}.")
    # A database's address may hold a password.
    flag = f" --ledger {'URL' if '://' in ledger else shlex.quote(ledger)}" if ledger else ""
    show(f"Next: trialfleet report {shlex.quote(row.id)}{flag}")
