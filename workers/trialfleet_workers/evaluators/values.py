"""From what an evaluation reports to the value of each metric: nested keys, and reducing over steps."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.protocol.cases import CASES, is_case_table

_MAX_DEPTH = 8
_PLAIN = frozenset({int, float, str})


def flattened(values: Mapping[Any, Any]) -> Json:
    """Name nested keys with dots, as in "val.loss". If two get one name, the less nested one counts.

    Scores by case are also kept whole.
    """
    if _PLAIN.issuperset(map(type, values.values())):  # A program may report a million such steps.
        return {str(key): value for key, value in values.items()}
    flat: Json = {}
    for name, value in _leaves(values, "", 1):
        flat.setdefault(name, value)
    return flat


def _leaves(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    nested = []
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and depth < _MAX_DEPTH and name != "notes":
            nested.append((name, value))
            if name == CASES and is_case_table(value):
                yield name, value
        else:
            yield name, value
    for name, value in nested:
        yield from _leaves(value, f"{name}.", depth + 1)


class Reduction:
    """The last, lowest or highest value so far of each metric that has a `reduce`.

    `min` and `max` pass over values that are not finite numbers, unless there is no other.
    """

    def __init__(self, reduce: Mapping[str, str]) -> None:
        self._reduce = reduce
        self.values: Json = {}

    def add(self, values: Mapping[str, Any]) -> None:
        for name, how in self._reduce.items():
            if (value := values.get(name)) is None:
                continue
            best: Any = self.values.get(name)
            if how == "last" or not _is_finite(best):
                self.values[name] = value
            elif _is_finite(value):
                self.values[name] = min(best, value) if how == "min" else max(best, value)

    def applied_to(self, result: Mapping[str, Any]) -> Json:
        """The result, which counts as one more step, with the reduced values in place of its own."""
        self.add(result)
        return {**result, **self.values}


def _is_finite(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def as_number(text: str) -> float | str:
    """Text that is no number is kept, so that the reason for the failure can quote it."""
    try:
        return float(text)
    except ValueError:
        return text
