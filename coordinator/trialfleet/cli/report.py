"""`report`."""

from pathlib import Path
from typing import Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, RunName, opened
from trialfleet.cli.terminal import say


def report(
    run: RunName,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: the run's id, with .html.")
    ] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Write one HTML page about a run, finished or not, that works offline."""
    with opened(run, ledger) as history:
        from trialfleet.report.page import render

        page, path = render(history), output or Path(f"{history.row.id}.html")
    path.write_text(page, encoding="utf-8")
    say(f"Wrote {path}")
