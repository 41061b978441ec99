"""Cards: the lessons that a model last drew from each arm's evidence."""

from trialfleet.report.reading import Reading, Section
from trialfleet_core.digests import Json

_REPLICATES_SHOWN = 3
_CARDS_SHOWN = 12


def section(run: Reading) -> Section | None:
    latest: dict[int, dict[str, tuple[int, list[Json]]]] = {}
    total = 0
    for replicate, round, arm, cards in run.history.cards():
        total += len(cards)
        if cards:
            latest.setdefault(replicate, {})[arm] = (round, cards[:_CARDS_SHOWN])
    if not latest:
        return None
    content = {"replicates": sorted(latest.items())[:_REPLICATES_SHOWN], "total": total}
    return Section("cards", "Cards", content)
