"""`options.grid` and `options.text`, read into columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Self

from pydantic import model_validator

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import Column, Range, Value, fold, spelling
from trialfleet_core.space.values import is_number, matched, plain, positions, shown
from trialfleet_core.study.sections import Section

MAX_PARAMETERS = 1000
MAX_LEVELS = 1_000_000
MAX_MAGNITUDE = 1e150
MAX_WHOLE = 2**53
"""Doubles hold every whole number up to here."""


class _RangeTable(Section):
    min: int | float
    max: int | float
    log: bool = False
    integer: bool = False
    step: int | float | None = None

    @property
    def numbers(self) -> tuple[float, ...]:
        return self.min, self.max, 1 if self.step is None else self.step

    @property
    def whole(self) -> bool:
        """Whole steps from a whole start give whole numbers, and a program should get 10 and not 10.0."""
        return self.integer or (isinstance(self.min, int) and isinstance(self.step, int))

    @model_validator(mode="after")
    def _has_numbers(self) -> Self:
        largest = max(map(abs, self.numbers))
        if largest > (limit := MAX_WHOLE if self.whole else MAX_MAGNITUDE):
            raise ValueError(f"has a number past the limit of {limit:.4g} for such a range; change the unit")
        if self.min >= self.max:
            raise ValueError("needs min below max; for a constant, give the value alone")
        if self.log and self.min < 1 / MAX_MAGNITUDE:
            raise ValueError(f"has log = true, so min must be above 0 (at least {1 / MAX_MAGNITUDE:g})")
        if self.integer and any(number % 1 for number in self.numbers):
            raise ValueError("has integer = true, so min, max and step must be whole numbers")
        return self

    @model_validator(mode="after")
    def _has_steps(self) -> Self:
        if self.step is None:
            return self
        if self.log:
            raise ValueError("cannot have both log and step; drop one, or list the values")
        if not 0 < self.step <= (self.max - self.min) * (1 + 1e-12):
            raise ValueError("needs a step above 0 and no larger than max - min")
        if not self.whole and self.step < 1e-14 * max(abs(self.min), abs(self.max)):
            raise ValueError("has a step too small to tell its numbers apart; leave step out")
        return self


def grid_columns(grid: Json) -> tuple[Column, ...]:
    """A column for each key, in order of name."""
    if not 1 <= len(grid) <= MAX_PARAMETERS:
        raise BadInput(f"[options] grid has {len(grid):,} parameters; give it 1 to {MAX_PARAMETERS:,}")
    columns: dict[str, Column] = {}
    for name, value in grid.items():
        if not fold(name):
            raise BadInput("[options] grid has a parameter with a blank name; name it")
        if fold(name) in columns:
            raise BadInput(
                f"[options] grid has both {shown(columns[fold(name)].name)} and {shown(name)}, "
                "which differ only in case or spaces; rename one"
            )
        columns[fold(name)] = _column(name, value)
    return tuple(columns[name] for name in sorted(columns))


def grid_defaults(grid: Json) -> Json:
    """For each parameter that has one, the value that it had in the runs before it was added."""
    return {
        name: value["default"]
        for name, value in grid.items()
        if isinstance(value, Mapping) and "default" in value
    }


def _column(name: str, given: object) -> Column:
    if not isinstance(given, Mapping):
        return _listed(name, given)
    table = {key: value for key, value in given.items() if key not in ("default", "when")}
    if not table and given:
        raise BadInput(f'[options] grid.{name} needs "values", or "min" and "max"')
    if "values" in table and len(table) > 1:
        other = next(key for key in table if key != "values")
        raise BadInput(f'[options] grid.{name} has "values", and so cannot have {shown(other)}')
    column = _listed(name, table["values"]) if "values" in table else _ranged(name, table)
    if "default" in given:
        matched(column, given["default"], f"[options] grid.{name}.default")
    return column


def with_text(columns: Sequence[Column], names: Sequence[str]) -> tuple[Column, ...]:
    marked = list(columns)
    for index in positions(names, columns, "[options] text"):
        column = columns[index]
        if column.range or not all(level is None or isinstance(level, str) for level in column.levels):
            raise BadInput(f"[options] text names {shown(column.name)}, whose values are not all strings")
        marked[index] = replace(column, kind="text")
    return tuple(marked)


def _ranged(name: str, table: Mapping[str, object]) -> Column:
    for key, value in table.items():
        if key not in _RangeTable.model_fields and isinstance(value, list | tuple | Mapping):
            if "min" in table or get_close_matches(key, ["values"], cutoff=0.8):
                raise BadInput(
                    f'[options] grid.{name} has no key "{key}"{suggestion(key, ("when", "values"))}'
                )
            raise BadInput(
                f'[options] grid.{name} is a table but not a range; write a name with a dot as "{name}.{key}"'
            )
        if key in ("min", "max", "step") and not is_number(value):
            raise BadInput(f"[options] grid.{name}.{key} is {shown(value)}, but should be a finite number")
    given = _RangeTable.parse(table, "options", "grid", name)
    kind = int if given.whole else float
    step = None if given.step is None else kind(given.step)
    top = int(given.max // 1) if given.whole else float(given.max)
    return Column(name, "number", (), Range(kind(given.min), top, given.log, given.whole, step))


def _listed(name: str, given: object) -> Column:
    place = f"[options] grid.{name}"
    values = given if isinstance(given, list | tuple) else [given]
    if not 1 <= len(values) <= MAX_LEVELS:
        raise BadInput(f"{place} has {len(values):,} values; give it 1 to {MAX_LEVELS:,}, or a range")
    levels: dict[bytes, Value] = {}
    for value in values:
        level = plain(value, place)
        if (key := spelling(level)) in levels:
            raise BadInput(f"{place} has {shown(level)} twice; keep one")
        levels[key] = level
    present = [level for level in levels.values() if level is not None]
    numeric = present and all(map(is_number, present))
    return Column(name, "number" if numeric else "category", tuple(sorted(levels.values(), key=_order)))


def _order(level: Value) -> tuple[int, float, str]:
    if level is None:
        return 0, 0, ""
    if isinstance(level, str):
        return 3, 0, level
    if isinstance(level, list):
        return 4, len(level), spelling(level).decode()
    return 1 if isinstance(level, bool) else 2, level, ""
