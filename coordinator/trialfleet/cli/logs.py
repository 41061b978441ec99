"""`logs`."""

import sys
from typing import Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, RunName, opened
from trialfleet.cli.terminal import Exit, show


def logs(
    run: RunName,
    failed: Annotated[bool, typer.Option("--failed", help="Only what failed or timed out.")] = False,
    option: Annotated[str | None, typer.Option(metavar="ID", help="Only this option's evaluations.")] = None,
    calls: Annotated[bool, typer.Option("--calls", help="Also every prompt and reply.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on with steps and output as they come, until it halts.")
    ] = False,
    ledger: LedgerUrl = None,
) -> None:
    """Show programs' output, agents' conversations, cards, and attempts that failed."""
    from trialfleet.results.logs import Selection, followed_lines, log_lines

    with opened(run, ledger) as history:
        try:
            for line in (followed_lines if follow else log_lines)(history, Selection(failed, option, calls)):
                show(line)
                if follow:
                    sys.stdout.flush()
        except KeyboardInterrupt:
            raise typer.Exit(Exit.INTERRUPTED) from None
