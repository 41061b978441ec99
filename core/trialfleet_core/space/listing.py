"""Listing a finite space with conditions or constraints, without going through what they rule out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.axes import Numbers, extent, nth
from trialfleet_core.space.conditions import active_rows, parents_first
from trialfleet_core.space.constraints import TOLERANCE, Constraint, amounts, satisfied
from trialfleet_core.space.intervals import Variable
from trialfleet_core.space.options import Column

_MAX_CELLS = 1_000_000
"""Partial points are extended in parts of at most so many numbers."""


def feasible_points(
    columns: Sequence[Column], constraints: Sequence[Constraint], most: int
) -> Numbers | None:
    """Every point that meets the constraints, or `None` if there are over `most` at any stage."""
    extents = [extent(column) for column in columns]
    if any(count is None or count > most for count in extents):
        return None
    points, settled = np.full((1, len(columns)), np.nan), set[int]()
    for index in parents_first(columns):
        settled.add(index)
        numbers = nth(columns[index], np.arange(extents[index] or 0, dtype=np.float64))
        own = [one for one in constraints if index in one.columns]
        parts, size = [points[:0]], max(_MAX_CELLS // (len(numbers) * len(columns)), 1)
        if len(points) * len(numbers) > 100 * most:
            return None
        for start in range(0, len(points), size):
            extended = _extended(columns, index, numbers, points[start : start + size])
            for constraint in own:
                extended = extended[_can_hold(constraint, columns, settled, extended)]
            parts.append(extended)
            if sum(map(len, parts)) > most:
                return None
        points = np.concatenate(parts)
    return points[satisfied(constraints, columns, points)]


def _extended(columns: Sequence[Column], index: int, numbers: Numbers, points: Numbers) -> Numbers:
    active = active_rows(columns[index], columns, points)
    extended = np.repeat(points[active], len(numbers), axis=0)
    extended[:, index] = np.tile(numbers, active.sum())
    return np.concatenate([points[~active], extended])


def _can_hold(
    constraint: Constraint, columns: Sequence[Column], settled: set[int], points: Numbers
) -> NDArray[np.bool_]:
    """Whether the columns that are not `settled` have bounds within which the constraint may yet be met."""
    total, applies = np.full(len(points), -float(constraint.bound)), np.zeros(len(points), bool)
    least = most = 0.0
    size = abs(float(constraint.bound))
    for index, coefficient in constraint.terms:
        column = columns[index]
        ends = [coefficient * end for end in Variable(column).bounds] + [0] * bool(column.when)
        size += max(map(abs, ends))
        if index in settled:
            values = amounts(column, points[:, index])
            total += float(coefficient) * np.nan_to_num(values)
            applies |= ~np.isnan(values)
        else:
            least, most = least + min(ends), most + max(ends)
    reaches = (total + most >= -TOLERANCE * size) | (constraint.relation != "==")
    possible: NDArray[np.bool_] = (total + least <= TOLERANCE * size) & reaches
    return possible | ~applies
