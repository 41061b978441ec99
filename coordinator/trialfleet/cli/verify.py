"""`verify`."""

from typing import Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, RunName, opened
from trialfleet.cli.terminal import show


def verify(
    run: RunName,
    head: Annotated[str | None, typer.Option(metavar="HASH", help="A head that you kept earlier.")] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Check a run's chain, payloads, phase order and firewall."""
    from trialfleet import verification
    from trialfleet.wording import count

    kept = None if head is None else head.strip().lower()
    with opened(run, ledger) as history:
        found = verification.verify(history, kept)
    counts = [
        count(found.receipts, "receipt"),
        count(found.payloads, "payload"),
        count(found.results, "result"),
    ]
    show(f"{history.row.id} verifies: {', '.join(counts)}; phases are in order, and the firewall held.")
    show(
        f"Head: {found.head}"
        + " (the run has gone on since the head that you kept)" * (kept not in (None, found.head))
    )
