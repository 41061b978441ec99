"""Names and values that a user wrote, matched to columns and levels."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeGuard

from trialfleet_core.digests import encode
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import Column, Value, fold, spelling


def is_number(value: object) -> TypeGuard[int | float]:
    """Whether it is a finite number, and not a truth value."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def shown(value: object, most: int = 60) -> str:
    """A value for a message, much as it is written in a study file."""
    text = encode(value).decode() if isinstance(value, bool | str) else repr(value)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def plain(value: object, place: str) -> Value:
    if value is None or isinstance(value, str | bool) or is_number(value):
        return value
    if isinstance(value, list | tuple):
        return [plain(item, place) for item in value]
    raise BadInput(
        f"{place} has {shown(value)}, but a value must be a string, a finite number, true or false, "
        "or a list of those; put anything else in quotes"
    )


def positions(names: Iterable[str], columns: Sequence[Column], place: str) -> list[int]:
    """The column that each name means. No two may mean the same one."""
    known = {fold(column.name): index for index, column in enumerate(columns)}
    found: list[int] = []
    for name in names:
        if fold(name) not in known:
            near = suggestion(name, (column.name for column in columns))
            raise BadInput(f"{place} names {shown(name)}, which is not a parameter{near}")
        if known[fold(name)] in found:
            raise BadInput(f"{place} names {shown(name)} twice; keep one")
        found.append(known[fold(name)])
    return found


def level_codes(column: Column) -> dict[bytes, int]:
    """Each level's index by its spelling. TOML has no null, so "" stands for a missing value."""
    codes = {spelling(level): code for code, level in enumerate(column.levels)}
    if None in column.levels[:1]:
        codes.setdefault(spelling(""), 0)
    return codes


def matched(column: Column, value: object, place: str) -> Value:
    """The level that equals `value`, or else `value` itself if the column holds its type."""
    given = plain(value, place)
    if (code := level_codes(column).get(spelling(given))) is not None:
        return column.levels[code]
    wanted = {"a number"} if column.range else {_type(level) for level in column.levels if level is not None}
    if _type(given) not in wanted:
        raise BadInput(f"{place} is {shown(given)}, but should be {' or '.join(sorted(wanted)) or 'blank'}")
    if column.range and column.range.integer and isinstance(given, float):
        if not given.is_integer():
            raise BadInput(f"{place} is {shown(given)}, but should be a whole number")
        return int(given)
    return given


def _type(value: Value) -> str:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, list):
        return "a list"
    return "blank" if value is None else "a string" if isinstance(value, str) else "a number"
