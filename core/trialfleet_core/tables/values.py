"""Converting a cell's text to a value. Every file format uses these functions, so all of them agree."""

import math
import re
from collections.abc import Iterable, Sequence

from trialfleet_core.space.options import Value

_PLACEHOLDERS = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "nil", "none", "missing", "nd", "n.d.", "tbd"}
    | {"-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "?", ".", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)
_BOOLEANS = {"true": True, "false": False}
_GROUPING = "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_EXACT = 2**53


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    # A plain space groups digits only before a decimal mark, since "64 128" may be two numbers.
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:[{grouping}]\d{{3}})+|(?: \d{{3}})+(?=[{mark}])))"
    return re.compile(
        rf"[-+\N{{MINUS SIGN}}]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_NUMBER = {".": _pattern(".", "," + _GROUPING), ",": _pattern(",", "." + _GROUPING)}
_TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(f"{other} {_GROUPING}"), mark: ".", "\N{MINUS SIGN}": "-"})
    for mark, other in (".,", ",.")
}
_ORDINARY = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][-+]?\d\d?)?", re.ASCII)
_NOT_DETECTED = re.compile(
    r"n[./ ]*d\.?|(not|none) detect(ed|able)|undetect(ed|able)|traces?|b\.?d\.?l\.?|bl[oq]q?|"
    r"(<|below) ?(the )?(l?lo[dq]|dl|detection( limit)?|limit)",
    re.IGNORECASE,
)
_BOUND = re.compile(
    r"(?:(?P<below>[<\u2264\uff1c]=?|less than|below|under)|[>\u2265\uff1e]=?|more than|above|over)"
    r" ?(?P<limit>-?[\d.,]+(?:e-?\d+)?)\D{0,20}",
    re.IGNORECASE,
)
_CODE = re.compile(r"0\d+|\d{21,}", re.ASCII)


def is_placeholder(text: str) -> bool:
    """Whether the text is a way of writing "no value". This applies only in numeric and boolean columns."""
    return text.casefold() in _PLACEHOLDERS


def number_advice(text: str) -> str | None:
    """What to write in place of a measurement such as "n.d.", "<5" or "85%", if it is one of those kinds."""
    if _NOT_DETECTED.fullmatch(text):
        return "if nothing was detected, write 0 or a value below the detection limit"
    if bound := _BOUND.fullmatch(text):
        if bound["below"]:
            return f"write 0, or a value below the limit of {bound['limit']}, such as half of it"
        return f"write your best estimate of a value above the limit of {bound['limit']}"
    if text.endswith("%") and is_number(amount := text[:-1].strip()):
        return (
            f"write {amount} if the other results are out of 100, or else the fraction; in a spreadsheet, "
            "first change the cell's format from Percentage to Number"
        )
    return None


def boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text.casefold())


def is_number(text: str) -> bool:
    """Whether the text is a number, with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text))


def number(text: str, mark: str) -> int | float | None:
    """The finite number that `text` spells with this decimal mark; an `int` if it is whole."""
    if mark != "." or not _ORDINARY.fullmatch(text):
        if not _NUMBER[mark].fullmatch(text):
            return None
        text = text.translate(_TO_PYTHON[mark])
        if len(text) <= 21 and text.lstrip("+-").isdigit():
            return int(text)
    value = float(text)
    if value.is_integer() and abs(value) <= _EXACT:
        return int(value)
    return value if math.isfinite(value) else None


def ordinary_numbers(texts: Sequence[str]) -> bool:
    """Whether every text is a plain number without digit grouping, which `float` can read directly."""
    return all(map(_ORDINARY.fullmatch, texts))


def decimal_evidence(texts: Iterable[str]) -> dict[str, str]:
    """For each decimal mark, a text that is a number with that mark and none with the other."""
    found: dict[str, str] = {}
    for text in texts:
        for mark, other in (".,", ",."):
            if mark in found or mark not in text:
                continue
            if _NUMBER[mark].fullmatch(text) and not _NUMBER[other].fullmatch(text):
                found[mark] = text
    return found


def parameter_values(texts: Sequence[str], mark: str) -> list[Value]:
    """A value for each of a column's distinct texts. It depends on the set of them, not on their order."""
    if mark == "." and ordinary_numbers(texts):
        floats = [float(text) + 0.0 for text in texts]  # adding zero turns -0.0 into 0.0
        whole = all(map(float.is_integer, floats)) and max(map(abs, floats)) <= _EXACT
        return list(map(int, floats)) if whole else list(floats)
    if any(map(_CODE.fullmatch, texts)):
        return [text or None for text in texts]
    real = [text for text in texts if not is_placeholder(text)]
    if real and all(boolean(text) is not None for text in real):
        return list(map(boolean, texts))
    if real and all(_NUMBER[mark].fullmatch(text) for text in real):
        numbers = {text: number(text, mark) for text in real}
        if None not in numbers.values():
            return _one_type([numbers.get(text) for text in texts])
    return [mixed_column_value(text, mark) for text in texts]


def _one_type(numbers: list[int | float | None]) -> list[Value]:
    if not any(isinstance(value, float) for value in numbers):
        return list(numbers)
    return [value if value is None or abs(value) > _EXACT else float(value) for value in numbers]


def mixed_column_value(text: str, mark: str) -> Value:
    """Read a cell of a column with text in it. `0.5` and `TRUE` are values; `1.10` and `2E3` stay text."""
    if (value := number(text, mark)) is not None:
        return value if text.replace(mark, ".") in (str(value), f"{value}.0") else text
    return (text or None) if (truth := boolean(text)) is None else truth


def level_order(value: Value) -> tuple[int, str | float]:
    """Missing first, then booleans, numbers and names, each ascending."""
    if value is None:
        return 0, 0
    assert not isinstance(value, list)  # only a grid has lists
    return (3 if isinstance(value, str) else 1 if isinstance(value, bool) else 2), value
