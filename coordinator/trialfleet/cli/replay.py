"""The `replay` command."""

from typing import Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, RunName, opened
from trialfleet.cli.terminal import Exit, show
from trialfleet.results.text import one_line


def replay(
    run: RunName,
    option: Annotated[str | None, typer.Option(metavar="ID", help="Only this option's evaluations.")] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Run evaluations again from recorded replies, and say where they diverge."""
    from trialfleet.audit import replay as replaying
    from trialfleet.results.text import count, values

    diverged = 0
    with opened(run, ledger) as history:
        tasks = replaying.replayable(history, option or "")
        for one in replaying.replay(history, tasks):
            diverged += one.divergence is not None
            result = (
                f"diverges: {one.divergence}" if one.divergence else f"same, {count(one.matched, 'call')}"
            )
            show(one_line(f"option {one.task.args['option']} ({values(one.task.args['params'])}): {result}"))
    show(f"Replayed {count(len(tasks), 'evaluation')} of {history.row.id}; {diverged or 'none'} diverged.")
    if diverged:
        raise typer.Exit(Exit.FAILED)
