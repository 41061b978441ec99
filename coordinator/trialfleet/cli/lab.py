"""`ask` and `tell`."""

from contextlib import suppress
from itertools import count as numbers
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from trialfleet.cli.arguments import BrokerUrl, LeaseSeconds, LedgerUrl, RunName, Workers
from trialfleet.cli.export import destination
from trialfleet.cli.notices import NotifyUrl, noticed
from trialfleet.cli.terminal import Exit, say, show
from trialfleet_core.errors import BadInput

if TYPE_CHECKING:
    from trialfleet.lab.measurements import ManualRun

_FORMATS: dict[str, Literal["csv", "tsv", "xlsx"]] = {".csv": "csv", ".tsv": "tsv", ".xlsx": "xlsx"}


def ask(
    run: RunName,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .csv, .tsv or .xlsx file. Default: standard output."),
    ] = None,
    told: Annotated[
        bool, typer.Option("--told", help="Write the rows that have been told, for `tell --correct`.")
    ] = False,
    ledger: LedgerUrl = None,
) -> None:
    """Write a sheet of what to measure by hand."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.lab.measurements import ManualRun, current_run
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.text import count

    if (format := _FORMATS.get(output.suffix.lower()) if output else "csv") is None:
        raise BadInput(f"{output}: a sheet's name must end in .csv, .tsv or .xlsx")
    with Ledger(Settings.given(ledger).ledger, create=False) as store:
        manual_run = ManualRun(store, current_run(store, run))
        row, sheet = manual_run.row, manual_run.sheet(format, told)
        if (given := store.run(run).id) != row.id:
            say(f"warning: {row.id} has taken over the rows of {given}, so this is its sheet")
        if output:
            _back_up_unrecorded(output, manual_run)
    with destination(output) as out:
        out.write(sheet)
    if told:
        rows = count(len(manual_run.told_rows()), "row")
        say(f"{rows} told. To change any: trialfleet tell {row.id} {output or 'FILE'} --correct")
    elif manual_run.open:
        needed = count(len(manual_run.open), "measurement")
        say(f"{needed} to make. Then: trialfleet tell {row.id} {output or 'FILE'}")
    else:
        cause = row.reason or row.held_up
        say(f"Nothing to measure: {row.id} is {row.state}{f' ({cause})' if cause else ''}.")


def _back_up_unrecorded(path: Path, manual_run: "ManualRun") -> None:
    """Rename the file that `ask` would overwrite, if it may hold results or notes that are not recorded."""
    from trialfleet.lab.changes import SheetChanges
    from trialfleet.lab.sheets import read_sheet

    if not (path.is_file() and path.stat().st_size):
        return
    with suppress(BadInput):
        found = SheetChanges(manual_run, read_sheet(path, manual_run.columns, []))
        if not (found.changes or found.leaves_text_unrecorded):
            return
    backup = next(one for n in numbers(1) if not (one := path.with_stem(f"{path.stem}-untold-{n}")).exists())
    path.rename(backup)
    say(f"warning: {path} may have held results that have not been told, so it was kept as {backup}")


def tell(
    run: RunName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The sheet, filled in wholly or in part.")],
    correct: Annotated[
        bool,
        typer.Option("--correct", help="Replace results that were told before, or retract skipped ones."),
    ] = False,
    encoding: Annotated[str | None, typer.Option(help="Such as cp1252. Default: UTF-8.")] = None,
    sheet: Annotated[str | None, typer.Option(help="Which sheet of a workbook.")] = None,
    separator: Annotated[str | None, typer.Option(help="The character between cells.")] = None,
    decimal: Annotated[str | None, typer.Option(help='The decimal mark: "." or ",".')] = None,
    header_row: Annotated[int | None, typer.Option(help="The row with the column names.")] = None,
    workers: Workers = None,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
    notify: NotifyUrl = None,
) -> None:
    """Record results that were measured by hand.

    If the run was embedded and no broker is set, it continues here until it needs more measurements.
    """
    from trialfleet.cli.runs import drive_here
    from trialfleet.cli.summary import show_run
    from trialfleet.fleet.settings import Settings
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.lab import telling
    from trialfleet.ledger.records import ACTIVE, State
    from trialfleet.ledger.store import Ledger
    from trialfleet.scheduler import running

    settings, notifier = Settings.given(ledger, broker, lease_seconds), Notifier(notify)
    with Ledger(settings.ledger, create=False) as store:
        told = telling.tell(
            store,
            run,
            file,
            correct=correct,
            sheet_name=sheet,
            encoding=encoding,
            separator=separator,
            decimal=decimal,
            header_row=header_row,
        )
        for notice in told.notices:
            say(f"warning: {notice}")
        show(told.summary)
        row = store.run(told.run)
        if row.state in ACTIVE and running.continues_here(row, settings):
            with noticed(notifier, store, row.id):
                # A line at once would show the count and the best from before this sheet.
                row = drive_here(store, None, row.id, settings, workers, progress_at_once=False)
        if row.state in ACTIVE:
            return show(
                f"{row.id} is {row.state}; a coordinator will continue it. Follow it with `trialfleet wait`."
            )
        show_run(store, row, as_json=False)
    raise typer.Exit(Exit.FAILED if row.state == State.FAILED else Exit.DONE)
