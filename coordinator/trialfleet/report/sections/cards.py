"""Cards: the lessons that a model last drew from each arm's evidence."""

from trialfleet.report.data import ReportData, ReportSection
from trialfleet_core.digests import Json

_REPLICATES_SHOWN = 3
_CARDS_SHOWN = 12


def section(run: ReportData) -> ReportSection | None:
    latest: dict[int, dict[str | None, tuple[int | None, list[Json]]]] = {}
    total = 0
    for position, cards in run.history.cards():
        total += len(cards)
        if cards:
            latest.setdefault(position.replicate or 0, {})[position.arm] = (
                position.round,
                cards[:_CARDS_SHOWN],
            )
    if not latest:
        return None
    content = {"replicates": sorted(latest.items())[:_REPLICATES_SHOWN], "total": total}
    return ReportSection("cards", "Cards", content)
