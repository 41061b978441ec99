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
    """A share that is not exactly 0 or 1 is never shown as 0% or 100%."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def p_value(p: float) -> str:
    return "< 0.0001" if p < 0.0001 else f"{p:.2g}"
