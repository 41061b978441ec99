"""`ask` and `tell`."""

import io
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
    from trialfleet.lab.measurements import ManualRun, SheetComparison

_FORMATS: dict[str, Literal["csv", "tsv", "xlsx"]] = {".csv": "csv", ".tsv": "tsv", ".xlsx": "xlsx"}


def ask(
    run: RunName,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .csv, .tsv or .xlsx file. Default: standard output."),
    ] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Write a sheet of what to measure by hand."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.lab.measurements import ManualRun
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.text import count
    from trialfleet_core.tables.writer import write_table

    if (format := _FORMATS.get(output.suffix.lower()) if output else "csv") is None:
        raise BadInput(f"{output}: a sheet's name must end in .csv, .tsv or .xlsx")
    with Ledger(Settings.given(ledger).ledger, create=False) as store:
        manual_run = ManualRun(store, run)
    row, pending_rows = manual_run.row, manual_run.pending_rows()
    write_table(pending_rows, manual_run.columns.headings, format, sheet := io.BytesIO())
    if output:
        _back_up_unrecorded(output, manual_run)
    with destination(output) as out:
        out.write(sheet.getvalue())
    if pending_rows:
        needed = count(len(pending_rows), "measurement")
        say(f"{needed} to make. Then: trialfleet tell {row.id} {output or 'FILE'}")
    else:
        cause = row.reason or row.held_up
        say(f"Nothing to measure: {row.id} is {row.state}{f' ({cause})' if cause else ''}.")


def _back_up_unrecorded(path: Path, manual_run: "ManualRun") -> None:
    """Rename the file that `ask` would overwrite, if it may hold results or notes that are not recorded."""
    from trialfleet.lab.sheets import read_sheet
    from trialfleet_core.study.spec import TableFile

    if not (path.is_file() and path.stat().st_size):
        return
    try:
        rows = read_sheet(TableFile(file=str(path)), manual_run.columns, [])
        comparison = manual_run.compare(rows)
        if not (
            comparison.new or comparison.changed_notes or any(row.notes and not row.outcome for row in rows)
        ):
            return
    except BadInput:
        pass
    backup = next(one for n in numbers(1) if not (one := path.with_stem(f"{path.stem}-untold-{n}")).exists())
    path.rename(backup)
    say(f"warning: {path} may have held results that have not been told, so it was kept as {backup}")


def tell(
    run: RunName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The sheet, filled in wholly or in part.")],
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
    from trialfleet.lab import measurements
    from trialfleet.lab.sheets import read_sheet, sheet_file
    from trialfleet.ledger.records import ACTIVE, State
    from trialfleet.ledger.store import Ledger
    from trialfleet.scheduler import running

    settings, notifier = Settings.given(ledger, broker, lease_seconds), Notifier(notify)
    spec = sheet_file(
        file, encoding=encoding, sheet=sheet, separator=separator, decimal=decimal, header_row=header_row
    )
    with Ledger(settings.ledger, create=False) as store:
        manual_run = measurements.ManualRun(store, run)
        warnings: list[str] = []
        try:
            comparison = measurements.tell(store, manual_run, read_sheet(spec, manual_run.columns, warnings))
        except BadInput as error:
            raise BadInput(f"{error}. Nothing was recorded.") from None
        _print_comparison(comparison, warnings)
        row = store.run(manual_run.row.id)
        if row.state in ACTIVE and running.continues_here(row, settings):
            with noticed(notifier, store, row.id):
                row = drive_here(store, None, row.id, settings, workers)
        if row.state in ACTIVE:
            return show(
                f"{row.id} is {row.state}; a coordinator will continue it. Follow it with `trialfleet wait`."
            )
        show_run(store, row, as_json=False)
    raise typer.Exit(Exit.FAILED if row.state == State.FAILED else Exit.DONE)


def _print_comparison(comparison: "SheetComparison", warnings: list[str]) -> None:
    from trialfleet.results.text import count

    for warning in warnings:
        say(f"warning: {warning}")
    for row in comparison.changed_notes[:5]:
        say(f"warning: {row.place}: its result was told before, so these notes were not recorded")
    others = {"told before": comparison.repeated, "not filled in": comparison.blank}
    rest = "".join(f"; {count(rows, 'row')} {what}" for what, rows in others.items() if rows)
    show(f"Took {count(len(comparison.new), 'new result')}{rest}.")
