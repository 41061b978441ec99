"""Scales: the position of a value along an axis, and the ticks of that axis."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.float64]

_LARGEST = 1e300  # programs give the largest float as a penalty, and a margin around that would overflow
_LOG_RATIO = 300
_MARGIN = 0.05


@dataclass(frozen=True)
class Scale:
    """On a log scale, `low` and `high` are exponents."""

    low: float
    high: float
    log: bool = False
    whole: bool = False

    @classmethod
    def around(cls, values: ArrayLike, whole: bool = False) -> Self:
        """A scale with room for every finite value: logarithmic if they span orders of magnitude."""
        numbers = np.asarray(values, dtype=np.float64)
        finite = numbers[np.isfinite(numbers)].clip(-_LARGEST, _LARGEST)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        log = not whole and low > 0 and high > low * _LOG_RATIO and np.median(finite) < high / 20
        if log:
            low, high = math.log10(low), math.log10(high)
        constant = high - low <= max(abs(high) * 1e-9, 1 / _LARGEST)
        margin = (
            max(abs(high) * _MARGIN, whole, 1 / _LARGEST if high else 1)
            if constant
            else (high - low) * _MARGIN
        )
        return cls(low - margin, high + margin, bool(log), whole)

    @classmethod
    def without_worst(cls, values: Numbers, sign: int, keep: Numbers) -> Self:
        """A scale for `keep` and `values`, less their worst tenth if those would flatten the rest."""
        ordered = np.sort(sign * values)
        most, every = (cls.around(np.append(keep, sign * ordered[n:])) for n in (len(ordered) // 10, 0))
        return (
            every if every.log == most.log and every.high - every.low < 1.6 * (most.high - most.low) else most
        )

    def count_beyond(self, values: Numbers) -> int:
        low, high = self.ends
        return int(((values < low) | (values > high)).sum())

    @property
    def ends(self) -> list[float]:
        return [10 ** min(end, 308) if self.log else end for end in (self.low, self.high)]

    def place(self, values: ArrayLike) -> Numbers:
        """Positions from 0 to 1. A value beyond the scale is clipped, and one that is not finite is NaN."""
        numbers = np.asarray(values, dtype=np.float64)
        numbers = np.where(np.isfinite(numbers), numbers, np.nan)
        if self.log:
            numbers = np.log10(numbers.clip(np.finfo(np.float64).tiny))
        return np.asarray((numbers.clip(self.low, self.high) - self.low) / (self.high - self.low))

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """The position and label of some round values."""
        locator = MaxNLocator(
            most, steps=[1, 2, 5, 10], integer=self.whole or self.log, min_n_ticks=1 if self.whole else 2
        )
        marks = [float(mark) for mark in locator.tick_values(self.low, self.high)]
        step = marks[1] - marks[0]
        inside = [0.0 if abs(mark) < step / 1e6 else mark for mark in marks if self.low <= mark <= self.high]
        values = [10**mark for mark in inside if mark < 308] if self.log else inside
        return [(float(self.place(value)), _label(value)) for value in values]


def _label(value: float) -> str:
    if value and not 1e-4 <= abs(value) < 1e7:
        return (
            np.format_float_scientific(value, precision=9, trim="-", exp_digits=1)
            .replace(".e", "e")
            .replace("+", "")
        )
    return f"{value:,.11g}"


def quartiles(values: ArrayLike) -> Numbers:
    """It averages neighbours, because NumPy's interpolation overflows, and gives NaN for infinities."""
    ordered = np.sort(np.asarray(values, dtype=np.float64))
    places = np.array([0.25, 0.5, 0.75]) * (len(ordered) - 1)
    below, above = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    return np.asarray(below / 2 + above / 2)


def evenly_spaced(total: int, most: int) -> NDArray[np.intp]:
    """At most `most` evenly spaced indices below `total`, including the first and the last."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(np.intp)


def thinned(chosen: NDArray[np.bool_], most: int) -> NDArray[np.intp]:
    """At most `most` of the indices at which `chosen` is true."""
    rows = np.flatnonzero(chosen)
    return rows[evenly_spaced(len(rows), most)]
