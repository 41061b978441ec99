"""Which parameters matter: how much of the options' ranking each one accounts for by itself."""

from dataclasses import dataclass

import numpy as np

from trialfleet.report.columns import Column
from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.evaluations import Rows, quantities
from trialfleet.report.scales import Numbers, Scale

FEW_OPTIONS = 5
"""A median of fewer options than this is marked as unreliable."""
_FEWEST_OPTIONS = 10
_PARAMETERS_DRAWN = 12
_LEVELS_DRAWN = 24
_NUMBERS_UNBINNED = 12
_BINS = 5


@dataclass(frozen=True)
class Level:
    label: str
    token: str
    """The filter that selects its evaluations."""
    options: int
    succeeded: int
    failed: int
    pruned: int
    quartiles: list[float] | None
    """Of the first metric, over its options that succeeded."""


@dataclass(frozen=True)
class Influence:
    key: str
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
    content = {
        "drawn": drawn,
        "others": found[len(drawn) :],
        "unjudged": [column.name for column in run.table.parameters if column.name not in judged],
        "scale": scale,
        "options": int(run.options.ranked.sum()),
        "few": FEW_OPTIONS,
    }
    return ReportSection("parameters", "Which parameters matter", content)


def influences(run: ReportData) -> list[Influence]:
    """The largest share first. Each option counts once, however often it was picked."""
    options = run.options
    rows, ranks = options.rows[options.ranked], options.ranks[options.ranked]
    if len(ranks) < _FEWEST_OPTIONS or not np.ptp(ranks):
        return []
    measured = quantities(run.primary, options.means[0][options.ranked])
    found = []
    for column in run.table.parameters:
        groups = _groups(column, column.values[rows])
        if 2 <= groups.max() + 1 <= len(ranks) / 2:
            levels, hidden = _levels(run, column, rows, groups, measured)
            found.append(Influence(column.key, column.name, explained(ranks, groups), levels, hidden))
    return sorted(found, key=lambda one: -one.share)


def explained(ranks: Numbers, groups: Rows) -> float:
    """Epsilon squared: the share of variance between the groups, less what chance would put there."""
    means = np.bincount(groups, ranks) / np.bincount(groups)
    within = ((ranks - means[groups]) ** 2).sum() / (len(ranks) - len(means))
    return max(0.0, float(1 - within / ranks.var(ddof=1)))


def _groups(column: Column, values: Numbers) -> Rows:
    """Each option's level, in the column's order, with options that have no value last."""
    different, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if column.levels is not None or len(different) < min(_NUMBERS_UNBINNED, len(values) / 2):
        return groups
    known, parts = ~np.isnan(different), min(_BINS, len(values) // 3)
    bins = np.where(known, (np.cumsum(sizes) - sizes) * parts // max(sizes[known].sum(), 1), parts)
    return np.asarray(np.unique(bins, return_inverse=True)[1][groups])


def _levels(
    run: ReportData, column: Column, rows: Rows, groups: Rows, measured: Numbers
) -> tuple[list[Level], int]:
    """Numbers keep their own order. Other values are ordered by the medians that are shown."""
    succeeded, quartiles = _quartiles_by_group(groups, measured)
    order = np.arange(len(succeeded))
    if column.levels is not None:
        order = np.argsort(-run.primary.sign * quartiles[:, 1], kind="stable")
    hidden = max(0, len(order) - _LEVELS_DRAWN)
    levels = []
    for group in np.delete(order, slice(_LEVELS_DRAWN // 2, _LEVELS_DRAWN // 2 + hidden)):
        own = rows[groups == group]
        failed, pruned = int(run.table.failed[own].sum()), int(run.table.pruned[own].sum())
        label, token = _named(column, column.values[own].min(), column.values[own].max())
        middle = quartiles[group].tolist() if succeeded[group] else None
        levels.append(Level(label, token, len(own), int(succeeded[group]), failed, pruned, middle))
    return levels, hidden


def _quartiles_by_group(groups: Rows, measured: Numbers) -> tuple[Rows, Numbers]:
    """How many values each group has, and their quartiles, which are NaN if it has none."""
    sizes = np.bincount(groups)
    known = np.bincount(groups[~np.isnan(measured)], minlength=len(sizes))
    ordered = measured[np.lexsort((measured, groups))]  # NaN comes last in each group
    places = (np.cumsum(sizes) - sizes)[:, None] + np.outer((known - 1).clip(0), [0.25, 0.5, 0.75])
    return known, ordered[np.floor(places).astype(int)] / 2 + ordered[np.ceil(places).astype(int)] / 2


def _named(column: Column, low: float, high: float) -> tuple[str, str]:
    if np.isnan(low):
        return "(not set)", ""
    if low == high:
        return column.label(low), column.token(low)
    ends = (f"{end:,.0f}" if 1000 <= abs(end) < 1e12 else f"{end:.4g}" for end in (low, high))
    return " to ".join(ends), f"{column.token(low)}..{column.token(high)}"
