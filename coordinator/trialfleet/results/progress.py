"""A run's progress as one line, from its row in the ledger alone."""

from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.results.text import count, duration, number


def evaluations_so_far(row: RunRow) -> str:
    return (
        f"{row.evaluations:,} of {row.planned:,} evaluations"
        if row.planned
        else count(row.evaluations, "evaluation")
    )


def progress_details(row: RunRow) -> list[str]:
    """The best so far, failures, slots, time left and evidence, for a design that records them."""
    progress = row.progress or {}
    details = [f"best {name} {number(value)}" for name, value in (progress.get("best") or {}).items()]
    if pruned := progress.get("pruned"):
        details.append(f"{pruned:,} pruned")
    if failures := progress.get("failures"):
        details.append(f"{failures:,} failed")
    if row.state in ACTIVE and progress.get("slots"):
        details.append(f"{progress['busy']:,}/{progress['slots']:,} slots busy")
    if row.state in ACTIVE and (progress.get("seconds_left") or 0) >= 0.1:
        details.append(f"about {duration(progress['seconds_left'])} left")
    if e_values := progress.get("e_values"):
        details.append("e-values " + ", ".join(f"{value:.3g} {arm}" for arm, value in e_values.items()))
    return details
