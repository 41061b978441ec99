"""Which parameters matter: how much of the options' ranking each one accounts for by itself."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.scales import Numbers, Scale, quartiles
from trialfleet.report.text import clipped
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option, Value

_FEWEST_OPTIONS = 10
_PARAMETERS_DRAWN = 6
_LEVELS_DRAWN = 12
_BINS = 5


@dataclass(frozen=True)
class Level:
    """`quartiles` are of the first metric, over those of its options that succeeded."""

    label: str
    failed: float
    quartiles: list[float] | None


@dataclass(frozen=True)
class Influence:
    name: str
    share: float
    levels: list[Level]
    hidden: int
    """How many levels between the best and the worst are not drawn."""


def section(run: ReportData) -> ReportSection | None:
    if not (found := influences(run)):
        return None
    drawn = found[:_PARAMETERS_DRAWN]
    scale = Scale.around([value for one in drawn for level in one.levels for value in level.quartiles or ()])
    judged = {one.name for one in found}
    options = _ranked_options(run)
    content = {
        "drawn": drawn,
        "others": found[len(drawn) :],
        "unjudged": [name for name in options[0][0].params if name not in judged],
        "scale": scale,
        "options": len(options),
    }
    return ReportSection("parameters", "Which parameters matter", content)


def _ranked_options(run: ReportData) -> list[tuple[Option, Outcome]]:
    """An inherited success may lack the first metric. It has no rank, and must not count as a failure."""
    return [pair for pair in run.options if pair[1].is_complete([run.primary])]


def influences(run: ReportData) -> list[Influence]:
    """The largest share first. Each option counts once, however often it was picked."""
    options = _ranked_options(run)
    standings = [outcome.standing(run.plan.metrics) for _, outcome in options]
    if len(standings) < _FEWEST_OPTIONS or len(set(standings)) < 2:
        return []
    ranks = _midranks(standings)
    measured = np.array([outcome.metrics.get(run.primary.name, np.nan) for _, outcome in options])
    found = []
    for name in options[0][0].params:
        groups, ordered = _groups([option.params.get(name) for option, _ in options])
        if 2 <= len(groups) <= len(ranks) / 2:
            share = explained(ranks, [rows for _, rows in groups])
            if not ordered:
                groups.sort(key=lambda group: -np.median(ranks[group[1]]))
            hidden = max(0, len(groups) - _LEVELS_DRAWN)
            del groups[_LEVELS_DRAWN // 2 : _LEVELS_DRAWN // 2 + hidden]
            found.append(
                Influence(name, share, [_level(label, measured[rows]) for label, rows in groups], hidden)
            )
    return sorted(found, key=lambda one: -one.share)


def explained(ranks: Numbers, groups: Sequence[list[int]]) -> float:
    """Epsilon squared: the share of variance between the groups, less what chance would put there."""
    within = sum(ranks[rows].var() * len(rows) for rows in groups) / (len(ranks) - len(groups))
    return max(0.0, float(1 - within / ranks.var(ddof=1)))


def _midranks(standings: Sequence[tuple[int, float]]) -> Numbers:
    ranks, below = np.empty(len(standings)), 0
    for _, tied in groupby(sorted(range(len(standings)), key=standings.__getitem__), standings.__getitem__):
        rows = list(tied)
        ranks[rows] = below + len(rows) / 2
        below += len(rows)
    return ranks


def _groups(values: Sequence[Value]) -> tuple[list[tuple[str, list[int]]], bool]:
    """Each level's label and rows, and whether they have an order of their own."""
    rows: dict[tuple[bool, Value], list[int]] = defaultdict(list)
    for row, value in enumerate(values):
        rows[isinstance(value, bool), value].append(row)  # or `true` and 1 would be one key
    missing = [("(missing)", rows.pop((False, None)))] if (False, None) in rows else []
    numbers = sorted(value for is_bool, value in rows if isinstance(value, int | float) and not is_bool)
    if len(numbers) < len(rows):
        return [(clipped(value, 80), own) for (_, value), own in rows.items()] + missing, False
    if len(numbers) < min(_LEVELS_DRAWN, len(values) / 2):
        return [(clipped(number), rows[False, number]) for number in numbers] + missing, True
    bins: dict[int, list[float]] = defaultdict(list)
    below, parts = 0, min(_BINS, len(values) // 3)
    for number in numbers:
        bins[below * parts // len(values)].append(number)
        below += len(rows[False, number])
    binned = [(_range(own), [row for number in own for row in rows[False, number]]) for own in bins.values()]
    return binned + missing, True


def _range(numbers: Sequence[float]) -> str:
    ends = dict.fromkeys((numbers[0], numbers[-1]))
    return " to ".join(f"{end:,.0f}" if 1000 <= abs(end) < 1e12 else f"{end:.4g}" for end in ends)


def _level(label: str, measured: Numbers) -> Level:
    good = measured[~np.isnan(measured)]
    return Level(label, 1 - len(good) / len(measured), quartiles(good).tolist() if len(good) else None)
