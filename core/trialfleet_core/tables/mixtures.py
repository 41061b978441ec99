"""Recognising the ingredients of a mixture among the columns of a table."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.options import Column
from trialfleet_core.tables.cells import Codes

_MAX_ROWS, _MAX_COLUMNS = 2000, 200
_ROUNDING = 0.025
"""How far a row's total may lie from the usual one, as a share of it."""


def ingredients(parameters: Sequence[tuple[Column, Codes]], likely: Collection[str]) -> set[str]:
    """The names of the numeric parameters that add up to the same total in nearly every row.

    The `likely` ones are tried together, and with each of them left out.
    """
    numeric = [pair for pair in parameters if pair[0].kind == "number" and len(pair[0].levels) > 1]
    if not 2 <= len(numeric) <= _MAX_COLUMNS:
        return set()
    step = 1 + len(numeric[0][1]) // _MAX_ROWS
    amounts = np.column_stack(
        [np.array([level or 0 for level in column.levels], float)[codes[::step]] for column, codes in numeric]
    )
    # In the weighted sum of the columns that is nearest to a constant, one mixture's weights are equal.
    weights = np.linalg.lstsq(amounts, np.ones(len(amounts)))[0]
    groups = [np.flatnonzero(np.abs(weights - weight) <= 0.2 * weight) for weight in weights[weights > 0]]
    # Those weights are not unique if the ingredients also obey another linear rule, as along a gradient.
    suspects = np.flatnonzero([column.name in likely for column, _ in numeric])
    groups += [np.arange(len(numeric)), suspects, *(suspects[suspects != one] for one in suspects)]
    found: set[str] = set()
    for group in (group for group in groups if len(group) > 1):
        totals = amounts[:, group].sum(axis=1)
        deviation, spread = _deviation(totals), amounts[:, group].std(axis=0).max()
        if deviation <= min(_ROUNDING * np.median(totals), 0.2 * spread):
            # A column of small numbers can hide in the rounding, but the total is steadier without it.
            needed = (one for one in group if _deviation(totals - amounts[:, one]) >= deviation)
            found |= {numeric[index][0].name for index in needed}
    return found


def _deviation(totals: NDArray[np.float64]) -> float:
    return float(np.quantile(np.abs(totals - np.median(totals)), 0.9))
