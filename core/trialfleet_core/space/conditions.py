"""`when`: a parameter is active only if other parameters are active and have certain values.

In a point an inactive parameter is NaN, which no condition and no rule of `exclude` matches.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.space.axes import Numbers
from trialfleet_core.space.exclusions import Condition, read_rule
from trialfleet_core.space.options import Column, Params, Value, fold, spelling
from trialfleet_core.space.values import is_number, level_codes, shown

Test = Sequence[Value] | Mapping[str, float]
"""What a condition asks of one parameter: to be among these values, or within "min" and "max"."""


def with_conditions(columns: Sequence[Column], grid: Json) -> tuple[Column, ...]:
    tables = {name: one["when"] for name, one in grid.items() if isinstance(one, Mapping) and "when" in one}
    codes = [level_codes(column) for column in columns] if tables else []
    found = tuple(
        replace(column, when=_read(column.name, tables[column.name], columns, codes))
        if column.name in tables
        else column
        for column in columns
    )
    try:
        parents_first(found)
    except CycleError as error:
        names = error.args[1][::-1]
        raise BadInput(
            f"[options] grid.{names[0]}.when is part of a cycle of conditions: "
            f"{', which depends on '.join(names)}; remove one of these conditions"
        ) from None
    return found


def _read(name: str, table: object, columns: Sequence[Column], codes: Sequence[dict[bytes, int]]) -> Json:
    place = f"[options] grid.{name}.when"
    if not isinstance(table, Mapping) or not table:
        raise BadInput(f'{place} is {shown(table)}, but should be a table such as {{ optimiser = "sgd" }}')
    written, when = {fold(key): test for key, test in table.items()}, dict[str, Test]()
    for condition in read_rule(table, columns, codes, place):
        parent, bounds = columns[condition.column], condition.bounds
        if (bounds[0] > bounds[1]) if bounds else not condition.among:
            raise BadInput(f"{place}: {parent.name} is never within those bounds, so {name} is never active")
        if isinstance(test := written[fold(parent.name)], Mapping):
            # Bounds are kept as written, so that they also decide for earlier results outside the space.
            when[parent.name] = dict(test)
        else:
            when[parent.name] = [one if parent.range else parent.levels[int(one)] for one in condition.among]
    return when


def parents_first(columns: Sequence[Column]) -> list[int]:
    """The columns' indices, each after those that its condition names."""
    parents = {column.name: sorted(column.when or ()) for column in columns}
    depth: dict[str, int] = {}
    for name in TopologicalSorter(parents).static_order():
        depth[name] = 1 + max((depth[parent] for parent in parents[name]), default=0)
    return sorted(range(len(columns)), key=lambda index: depth[columns[index].name])


def is_active(column: Column, params: Params) -> bool:
    """`params` has the values of the column's parents, if they are active."""
    return all(name in params and _passes(test, params[name]) for name, test in (column.when or {}).items())


def active_rows(column: Column, columns: Sequence[Column], points: Numbers) -> NDArray[np.bool_]:
    """For each point whose other columns are settled, whether `column` is active in it."""
    active = np.ones(len(points), bool)
    for index, parent in enumerate(columns if column.when else ()):
        if (test := (column.when or {}).get(parent.name)) is None:
            continue
        if parent.levels:
            condition = Condition(index, [n for n, level in enumerate(parent.levels) if _passes(test, level)])
        else:
            condition = (
                Condition(index, bounds=_ends(test)) if isinstance(test, Mapping) else Condition(index, test)
            )
        active &= condition.holds(points[:, index])
    return active


def without_inactive(columns: Sequence[Column], points: Numbers) -> Numbers:
    """The points with NaN for each inactive parameter."""
    if not any(column.when for column in columns):
        return points
    points = points.copy()
    for index in parents_first(columns):
        points[~active_rows(columns[index], columns, points), index] = np.nan
    return points


def deactivated(
    columns: Sequence[Column], codes: NDArray[np.uint32]
) -> tuple[list[Column], NDArray[np.uint32]]:
    """A table's columns and codes as a catalogue needs them, whatever its inactive cells hold."""
    if not any(column.when for column in columns):
        return list(columns), codes
    points = without_inactive(columns, codes.astype(np.float64))
    last = [len(column.levels) for column in columns]
    return [one.with_inactive_level() for one in columns], np.where(np.isnan(points), last, codes).astype(
        np.uint32
    )


def describe_condition(column: Column) -> str:
    def words(test: Test) -> str:
        if not isinstance(test, Mapping):
            return " or ".join(map(shown, test[:5])) + " or ..." * (len(test) > 5)
        ends = {"min": "at least", "max": "at most"}
        return " and ".join(f"{word} {test[key]:g}" for key, word in ends.items() if key in test)

    return " and ".join(f"{name} is {words(test)}" for name, test in (column.when or {}).items())


def _passes(test: Test, value: Value) -> bool:
    if isinstance(test, Mapping):
        low, high = _ends(test)
        return is_number(value) and low <= value <= high
    return spelling(value) in map(spelling, test)


def _ends(bounds: Mapping[str, float]) -> tuple[float, float]:
    return bounds.get("min", -math.inf), bounds.get("max", math.inf)
