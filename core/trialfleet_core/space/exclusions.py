"""`options.exclude`: combinations of values that are ruled out. Rules are data, and nothing is evaluated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import Column, spelling
from trialfleet_core.space.values import is_number, level_codes, plain, positions, shown

MAX_RULES = 10_000


@dataclass(frozen=True)
class Condition:
    """Holds where a point's number in `column` is `among` these, or else is within `bounds`."""

    column: int
    among: Sequence[float] = ()
    bounds: Sequence[float] = ()

    def to_json(self) -> Json:
        """It is part of run ids, so a new field must be left out while it has its default."""
        return {"column": self.column, "among": self.among, "bounds": self.bounds}

    def holds(self, numbers: NDArray[np.float64 | np.uint32]) -> NDArray[np.bool_]:
        if self.bounds:
            return (numbers >= self.bounds[0]) & (numbers <= self.bounds[1])
        return np.isin(numbers, self.among)


Rule = tuple[Condition, ...]


def read_rules(tables: Sequence[Json], columns: Sequence[Column]) -> tuple[Rule, ...]:
    if len(tables) > MAX_RULES:
        raise BadInput(
            f"[options] exclude has {len(tables):,} rules, and the limit is {MAX_RULES:,}; "
            "join them with lists or bounds, or put the allowed options in a file"
        )
    codes = [level_codes(column) for column in columns] if tables else []
    rules = []
    for number, table in enumerate(tables, start=1):
        place = f"[options] exclude, rule {number}"
        if not table:
            raise BadInput(f"{place} is empty, and would rule out every option; name a parameter in it")
        rules.append(read_rule(table, columns, codes, place))
    return tuple(rules)


def read_rule(
    table: Mapping[str, Any], columns: Sequence[Column], codes: Sequence[Mapping[bytes, int]], place: str
) -> Rule:
    """`codes` are each column's `level_codes`."""
    rule = []
    for index, given in zip(positions(table, columns, place), table.values(), strict=True):
        column, key = columns[index], f"{place}: {columns[index].name}"
        if isinstance(given, Mapping):
            rule.append(_bounded(index, column, given, key))
        else:
            rule.append(Condition(index, _among(column, codes[index], given, key)))
    return tuple(sorted(rule, key=lambda condition: condition.column))


def allowed(rules: Sequence[Rule], points: NDArray[np.float64 | np.uint32]) -> NDArray[np.bool_]:
    """For each point, whether no rule matches it."""
    keep = np.ones(len(points), bool)
    for first, *others in rules:
        rows = np.flatnonzero(first.holds(points[:, first.column]))
        for condition in others:
            rows = rows[condition.holds(points[rows, condition.column])]
        keep[rows] = False
    return keep


def _among(column: Column, codes: Mapping[bytes, int], given: object, place: str) -> list[float]:
    whole = plain(given, place)
    # A list stands for its items, unless it is itself one of the parameter's values.
    values = whole if isinstance(whole, list) and spelling(whole) not in codes else [whole]
    if not values:
        raise BadInput(f"{place} is an empty list, which matches nothing; give it a value")
    numbers: set[float] = set()
    for value in values:
        if column.range and is_number(value) and column.range.min <= value <= column.range.max:
            numbers.add(float(value))
        elif column.range:
            raise BadInput(f"{place} is never {shown(value)}; it is {column.range.min} to {column.range.max}")
        elif (code := codes.get(spelling(value))) is not None:
            numbers.add(code)
        else:
            known = [shown(level).strip('"') for level in column.levels[:1000] if level is not None]
            hint = suggestion(shown(value).strip('"'), known)
            if shown(value).strip('"') in known:
                hint = "; write it without quotes" if isinstance(value, str) else "; write it in quotes"
            raise BadInput(f"{place} is never {shown(value)}{hint}")
    return sorted(numbers)


def _bounded(index: int, column: Column, bounds: Mapping[str, Any], place: str) -> Condition:
    for key, value in bounds.items():
        if key not in ("min", "max"):
            raise BadInput(f"{place} has no key {shown(key)}{suggestion(key, ('min', 'max'))}")
        if not is_number(value):
            raise BadInput(f"{place}.{key} is {shown(value)}, but should be a finite number")
    low, high = bounds.get("min", -math.inf), bounds.get("max", math.inf)
    if not bounds or low > high:
        raise BadInput(f"{place} needs min, max or both, and min no larger than max")
    if column.range:
        return Condition(
            index, bounds=[float(max(low, column.range.min)), float(min(high, column.range.max))]
        )
    numbers = {code: level for code, level in enumerate(column.levels) if is_number(level)}
    if not numbers:
        raise BadInput(f"{place} has bounds, but its values are not numbers; list the values instead")
    return Condition(index, [code for code, level in numbers.items() if low <= level <= high])
