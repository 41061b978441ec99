"""`verify`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, opened
from trialfleet.cli.terminal import show
from trialfleet.results.text import one_line, second_look

if TYPE_CHECKING:
    from trialfleet.audit.artifacts import CheckedArtifacts
    from trialfleet.audit.recompute import Recomputed
    from trialfleet.results.history import History


def verify(
    run: Annotated[
        str, typer.Argument(metavar="RUN|FILE", help="A run's id, a study's name, or a bundle's file.")
    ],
    head: Annotated[str | None, typer.Option(metavar="HASH", help="A head that you kept earlier.")] = None,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Also derive samples, picks and verdict again.")
    ] = False,
    skip_artifacts: Annotated[
        bool, typer.Option("--skip-artifacts", help="Do not read the artifacts, which may be large.")
    ] = False,
    ledger: LedgerUrl = None,
) -> None:
    """Check that a run or a bundle is unaltered, and that nothing was measured before it was picked."""
    from trialfleet.audit import verification
    from trialfleet.audit.artifacts import verify_artifacts
    from trialfleet.audit.bundle import read_bundle
    from trialfleet.results.text import count

    kept = None if head is None else head.strip().lower()
    bundled = Path(run).is_file() or "/" in run or run.endswith(".zip")
    source: AbstractContextManager[History] = read_bundle(Path(run)) if bundled else opened(run, ledger)
    with source as history:
        has_sealed = not (bundled or history.row.config.get("imported"))
        found = verification.verify(history, kept, sealed=has_sealed)
        stores = history.plan.evaluator.traits.stores_files or history.plan.inheritance
        files = verify_artifacts(history) if stores and not skip_artifacts else None
        derived = _recomputed(history) if recompute else None
        sealed = 0 if has_sealed else len(history.plan.evaluator.sealed)
    counts = [
        count(found.receipts, "receipt"),
        count(found.payloads, "payload"),
        count(found.results, "result"),
    ]
    name = one_line(history.row.id)
    show(f"{name} verifies: {', '.join(counts)}; phases are in order, and picks precede outcomes.")
    if history.receipts[-1].phase != "verdict":
        show("The run is unfinished: its chain has no verdict.")
    if sealed:
        show(f"The bundle has {count(sealed, 'sealed file')} by digest only.")
        if earlier := history.row.config.get("sealed", {}).get("earlier_runs"):
            show(second_look(earlier))
    if files and files.files:
        _show_artifacts(files)
    if derived:
        _show_derived(derived)
    show(
        f"Head: {found.head}"
        + " (the run has gone on since the head that you kept)" * (kept not in (None, found.head))
    )


def _show_artifacts(checked: "CheckedArtifacts") -> None:
    from trialfleet.results.text import count, size

    endings = {
        "kept": f"({size(checked.bytes)}) kept and unaltered",
        "removed": "removed by retention",
        "absent": "by digest only",
    }
    parts = [f"{count(n, 'file')} {endings[state]}" for state, n in checked.files.items()]
    show(f"Artifacts: {'; '.join(parts)}.")


def _recomputed(history: "History") -> "Recomputed":
    from trialfleet.audit.recompute import recompute

    return recompute(history)


def _show_derived(derived: "Recomputed") -> None:
    from trialfleet.results.text import count

    if derived.receipts:
        parts = [count(derived.samples, "sample"), count(derived.allocations, "allocation")]
        among = ", ".join(parts) + " and the verdict" * derived.verdict
        show(f"Derived again, and the same: {count(derived.receipts, 'receipt')}, with {among}.")
    for gap in derived.gaps:
        show(f"Not derived again: {one_line(gap)}.")
