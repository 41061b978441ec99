"""Short forms of values for the page. Whatever a user or a model wrote is cut to a bounded length."""

import json
from collections.abc import Mapping
from itertools import islice

from trialfleet.results.text import values


def clipped(value: object, most: int = 120) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= most else text[: most - 1] + "…"


def setting(params: Mapping[str, object]) -> str:
    """An option on one line."""
    return clipped(values(dict(islice(params.items(), 100)), 40), 400)


def percent(share: float) -> str:
    """Rounding never turns a few into none, or most into all."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def p_value(p: float) -> str:
    return "< 0.0001" if p < 0.0001 else f"{p:.2g}"


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit in which this much time reads best, and its length in seconds."""
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    return next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))


def duration(seconds: float) -> str:
    name, length = time_unit(seconds)
    amount = seconds / length
    return "under 0.1 seconds" if amount < 0.1 else f"{amount:,.{int(amount < 10)}f} {name}"
