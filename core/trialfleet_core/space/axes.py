"""Each parameter as an axis from 0 to 1.

A *point* has a number for each column: the value itself for a range, and otherwise the level's index.
It is NaN if the parameter is inactive.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.options import Catalogue, Column, Range, Value, spelling
from trialfleet_core.space.values import is_number, level_codes

Numbers = NDArray[np.float64]

_EXACT_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])


def extent(column: Column) -> int | None:
    """How many values a parameter can take; `None` if there are infinitely many."""
    span = column.range
    if span is None:
        return len(column.levels)
    if span.step is None and not span.integer:
        return None
    return int((_decimal(span.max) - _decimal(span.min)) / _decimal(span.step or 1)) + 1


def nth(column: Column, indices: Numbers) -> Numbers:
    """The numbers at these indices of a parameter that has an extent."""
    span = column.range
    if span is None:
        return indices
    if span.integer:
        return span.min + indices * (span.step or 1)
    # In decimal, so that the third step of 0.1 is the 0.3 of a table and not 0.30000000000000004.
    start, step = _decimal(span.min), _decimal(span.step or 1)
    distinct, inverse = np.unique(indices, return_inverse=True)
    return np.array([float(start + int(index) * step) for index in distinct.tolist()])[inverse]


def at(column: Column, units: Numbers, grain: Numbers) -> Numbers:
    """The numbers at these places on the axis, with only the digits needed to be within `grain` of them."""
    span, count = column.range, extent(column)
    if span is None or (count is not None and not span.log):
        assert count is not None
        return nth(column, np.minimum(np.floor(units * count), count - 1))
    low, high = _ends(span)
    exact = low + units * (high - low)
    exact, slack = (np.exp(exact), np.exp(exact) * grain) if span.log else (exact, grain)
    if span.integer:
        return np.clip(np.rint(exact), span.min, span.max)
    digits = -np.floor(np.log10(slack) + math.log10(min(high - low, 10) if span.log else high - low))
    rounded = round_each(exact, digits.astype(int))
    rounded[units <= 0], rounded[units >= 1] = span.min, span.max
    return np.clip(rounded, span.min, span.max) + 0.0  # adding zero turns -0.0 into 0.0


def round_each(numbers: Numbers, digits: NDArray[np.int_]) -> Numbers:
    """Exactly what `round(number, digits)` gives for each pair.

    Dividing a whole number by an exact power of ten gives the float nearest to that decimal, as `round`
    does. So `round` is needed only where the error of scaling could change the whole number.
    """
    has_power = (digits >= 0) & (digits < len(_EXACT_POWERS_OF_TEN))
    power = _EXACT_POWERS_OF_TEN[np.where(has_power, digits, 0)]
    scaled = np.clip(numbers, -(2.0**40), 2.0**40) * power
    whole = np.rint(scaled)
    rounded: Numbers = whole / power
    unsure = ~(has_power & (np.abs(scaled) < 2.0**40) & (np.abs(scaled - whole) < 0.499))
    rounded[unsure] = list(map(round, numbers[unsure].tolist(), digits[unsure].tolist()))
    return rounded


def locate(column: Column, values: Sequence[Value]) -> tuple[Numbers, Numbers]:
    """The values' numbers and their places on the axis, or NaN for one that is not on it."""
    span, count = column.range, extent(column)
    if span is None:
        codes = level_codes(column)
        numbers = np.array([codes.get(spelling(value), np.nan) for value in values], dtype=np.float64)
        return numbers, (numbers + 0.5) / len(column.levels)
    if set(map(type, values)) != {float}:  # the thousands of levels of drawn options need no check each
        values = [float(value) if is_number(value) else np.nan for value in values]
    numbers = np.array(values, np.float64)
    numbers = np.clip(np.where(np.isfinite(numbers), numbers, np.nan), span.min, span.max)
    if count is not None and not span.log:
        return numbers, ((numbers - span.min) / (span.step or 1) + 0.5) / count
    low, high = _ends(span)
    return numbers, ((np.log(numbers) if span.log else numbers) - low) / (high - low)


def on_axis(column: Column, values: Sequence[Value]) -> NDArray[np.bool_]:
    """For each value, whether the parameter can take it."""
    span = column.range
    if span is None:
        return ~np.isnan(locate(column, values)[0])

    def possible(value: Value) -> bool:
        if not (is_number(value) and span.min <= value <= span.max):
            return False
        return extent(column) is None or not (_decimal(value) - _decimal(span.min)) % _decimal(span.step or 1)

    return np.array(list(map(possible, values)), bool)


def bound_reached(column: Column, value: Value) -> str | None:
    """Which end of a range the value is at, or within a hundredth of the range of: "min" or "max"."""
    span, count = column.range, extent(column)
    if span is None or not is_number(value) or (count is not None and count < 3):
        return None
    place = float(locate(column, [value])[1][0])
    if value <= span.min or place <= 0.01:
        return "min"
    return "max" if value + (span.step or 0) > span.max or value == span.max or place >= 0.99 else None


def catalogue_of(columns: Sequence[Column], points: Numbers) -> Catalogue:
    """The options at these points. A range's levels become the values that it has among them."""
    filled, codes = list(columns), np.empty(points.shape, np.uint32)
    for index, column in enumerate(columns):
        active = ~np.isnan(points[:, index])
        if column.range is None:
            codes[active, index] = points[active, index]
        else:
            values, codes[active, index] = np.unique(points[active, index], return_inverse=True)
            levels = values.astype(np.int64) if column.range.integer else values
            column = replace(column, levels=tuple(levels.tolist()))
        codes[~active, index] = len(column.levels)
        filled[index] = column.with_inactive_level()
    return Catalogue.build(filled, codes)


def every_point(columns: Sequence[Column]) -> Numbers:
    """The whole of a space in which every parameter has an extent."""
    axes = [nth(column, np.arange(extent(column) or 0, dtype=np.float64)) for column in columns]
    points = np.empty((math.prod(map(len, axes)), len(axes)))
    rest = np.arange(len(points))
    for index, axis in enumerate(axes):
        rest, which = np.divmod(rest, len(axis))
        points[:, index] = axis[which]
    return points


def _ends(span: Range) -> tuple[float, float]:
    """The ends of the axis. An integer range extends half a unit, so its bounds are as likely as the rest."""
    low, high = (span.min - 0.5, span.max + 0.5) if span.integer else (span.min, span.max)
    if not span.log:
        return low, high
    return math.log(low), max(math.log(high), math.nextafter(math.log(low), math.inf))


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number))
