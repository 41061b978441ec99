"""Text for people. It imports nothing heavy, because every command loads it."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trialfleet_core.study.spec import Metric

# Control and direction characters, with which a name or a program's output could redraw the screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Block:
    """A heading, with a table and paragraphs under it. A command prints it."""

    title: str
    rows: Sequence[Sequence[str]] = ()
    paragraphs: Sequence[str] = ()


def printable(text: str) -> str:
    """The text with its control characters written as escapes."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def first_line(text: str) -> str:
    return text.partition("\n")[0]


def number(value: float) -> str:
    if 1e4 <= abs(value) < 1e15:
        return f"{value:,.0f}" if value == round(value) or abs(value) >= 1e6 else f"{value:,.1f}"
    return f"{value:z.6g}"


def signed(value: float, sign: str = "+") -> str:
    """With two decimals. A value that rounds to zero has no sign."""
    return f"{value:{sign}.2f}" if round(value, 2) else "0.00"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def size(amount: int) -> str:
    """Bytes in decimal units."""
    for unit, length in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if amount >= 0.9995 * length:
            return f"{amount / length:,.{int(amount < 9.95 * length)}f} {unit}"
    return count(amount, "byte")


def date(seconds: float) -> str:
    """Unix seconds in local time."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def span(interval: Sequence[float]) -> str:
    return f"{number(interval[0])} to {number(interval[1])}"


def values(named: Mapping[str, object], most: int = 60) -> str:
    """Parameters or metrics on one line."""
    shown = {name: value if isinstance(value, str) else json.dumps(value) for name, value in named.items()}
    return ", ".join(
        f"{name} = {text if len(text) <= most else text[: most - 3] + '...'}" for name, text in shown.items()
    )


def few(items: Sequence[object], shown: Callable[[Any], str] = str) -> str:
    """A short list whole, and of a long one the first items and the last."""
    if len(items) <= 6:
        return ", ".join(map(shown, items))
    return ", ".join([*map(shown, items[:4]), "...", shown(items[-1])])


def metric_values(named: Mapping[str, float], metrics: Sequence["Metric"]) -> str:
    """Measured metrics on one line, in the study's order."""
    return ", ".join(f"{m.name} = {number(named[m.name])}" for m in metrics if m.name in named)


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit in which this much time reads best, and its length in seconds."""
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    return next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))


def duration(seconds: float) -> str:
    name, length = time_unit(seconds)
    amount = seconds / length
    return "under 0.1 seconds" if amount < 0.1 else f"{amount:,.{int(amount < 10)}f} {name}"


def second_look(earlier: Sequence[str]) -> str:
    return (
        f"This is a second look at the sealed cases, which were used before by {few(earlier)}. The best of "
        "several looks is probably too good; seal new cases for an independent figure."
    )
