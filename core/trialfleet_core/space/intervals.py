"""Choosing a parameter's value within an interval, for many points at once, on its steps or its levels."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialfleet_core.space.axes import Numbers, extent, nth
from trialfleet_core.space.options import Column

_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(300)])


@dataclass(frozen=True)
class Variable:
    """A parameter that constraints name. It works with values, where a point holds a level's index."""

    column: Column
    width: float = math.inf
    """How far the constraints let it vary, which decides how many digits its values need."""

    @cached_property
    def _levels(self) -> Numbers:
        return np.array(self.column.levels, np.float64)

    @cached_property
    def _count(self) -> int | None:
        return extent(self.column)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        if (span := self.column.range) is None:
            return float(self._levels[0]), float(self._levels[-1])
        return span.min, span.max if self._count is None else span.min + (self._count - 1) * self.step

    @cached_property
    def step(self) -> float:
        """The largest gap between its values, which is 0 if it is continuous."""
        if (span := self.column.range) is None:
            return float(np.diff(self._levels).max(initial=0)) or math.inf
        return span.step or float(span.integer)

    def choose(self, low: Numbers, high: Numbers, error: float, wanted: Numbers, grain: float) -> Numbers:
        """The values nearest to `wanted`. If an interval holds none, the value is just outside it.

        `error` is how far the ends may be off through rounding, and `grain` is the share of the parameter's
        width to which a new value is rounded.
        """
        if self._count is None:
            inside = (wanted >= low - error) & (wanted <= high + error)
            return np.where(
                inside, wanted, self._rounded(np.clip(wanted, low, high), low, high, error, grain)
            )
        first, last = self._indices(low - error, high + error)
        return self._at(np.clip(self._index(wanted), first, last))

    def draw(self, low: Numbers, high: Numbers, error: float, units: Numbers, grain: float) -> Numbers:
        """The values at these places, from 0 to 1, in the intervals. A log range is cut on its log scale."""
        log = self.column.range is not None and self.column.range.log
        if self._count is None:
            low, high = np.clip([low, high], *self.bounds)  # those of an inactive variable lie around 0
            exact = low * np.exp(units * np.log(high / low)) if log else low + units * (high - low)
            return self._rounded(exact, low, high, error, grain)
        first, last = self._indices(low - error, high + error)
        if not log:
            return self._at(first + np.floor(units * np.maximum(last - first + 1, 0)))
        start, end = self._at(first) - 0.5, self._at(last) + 0.5
        return self._at(np.clip(self._index(start * np.exp(units * np.log(end / start))), first, last))

    def at_exactly(self, exact: Numbers, error: float) -> Numbers:
        """The values without their `error`. One that is not on a step or a level becomes one that is."""
        if self._count is None:
            return np.clip(_within(exact, -math.inf, math.inf, 10 * error), *self.bounds) + 0.0
        return self._at(self._index(exact - error))

    def numbers(self, values: Numbers) -> Numbers:
        """What a point holds for these values."""
        return values if self._count is None else nth(self.column, self._index(values))

    def _index(self, values: Numbers) -> Numbers:
        if self.column.range:
            return np.rint((values - self.bounds[0]) / self.step)
        return np.searchsorted(self._levels, values).astype(np.float64)

    def _indices(self, low: Numbers, high: Numbers) -> tuple[Numbers, Numbers]:
        """The first and last index within each interval."""
        if self.column.range:
            return np.ceil((low - self.bounds[0]) / self.step), np.floor((high - self.bounds[0]) / self.step)
        return self._index(low), np.searchsorted(self._levels, high, "right").astype(np.float64) - 1

    def _at(self, indices: Numbers) -> Numbers:
        indices = np.clip(indices, 0, (self._count or 1) - 1)
        if self.column.range:
            return self.bounds[0] + indices * self.step
        return self._levels[indices.astype(np.intp)]

    def _rounded(self, exact: Numbers, low: Numbers, high: Numbers, error: float, grain: float) -> Numbers:
        """Short decimals within the intervals.

        Where an equality leaves one value, rounding removes only the error of floating point. So the
        decimals that are printed add up exactly.
        """
        (least, most), size = self.bounds, high - low
        log = self.column.range is not None and self.column.range.log
        unit = np.minimum(exact if log else most - least, self.width) * grain
        determined = size <= 100 * error
        usual = _within(exact, low - error, high + error, unit)
        fits = ~determined & (usual >= low - error) & (usual <= high + error)
        slack = np.where(determined, np.inf, 0)
        finer = _within(exact, low - slack, high + slack, np.where(determined, 10 * error, size))
        rounded: Numbers = np.clip(np.where(fits, usual, finer), least, most) + 0.0  # -0.0 becomes 0.0
        return rounded


def _within(exact: Numbers, low: Numbers | float, high: Numbers | float, unit: Numbers | float) -> Numbers:
    """The nearest multiples, from `low` to `high`, of the largest power of ten that is at most `unit`."""
    digits = -np.floor(np.log10(unit) + 1e-9)
    up, down = (_POWERS_OF_TEN[np.clip(sign * digits, 0, 299).astype(np.intp)] for sign in (1, -1))
    whole = np.clip(np.rint(exact * up / down), np.ceil(low * up / down), np.floor(high * up / down))
    rounded: Numbers = whole * down / up
    return rounded
