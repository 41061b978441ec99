"""Forecasts, and the compact arrays in which they are stored."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault, FaultKind

_SHAPE = struct.Struct("<II")
_LARGEST = np.finfo(np.float64).max


@dataclass(frozen=True, eq=False)
class Forecast:
    """For each eligible option, in order: its chance of success, and p10, p50 and p90 of each metric.

    `success` has the shape (options,), and `quantiles` (options, metrics, 3), in the metrics' own units.
    """

    success: NDArray[np.float64]
    quantiles: NDArray[np.float64]

    @property
    def flat(self) -> bool:
        """Whether every option has the same forecast."""
        return bool((self.success == self.success[0]).all() and (self.quantiles == self.quantiles[0]).all())

    def take(self, rows: Sequence[int] | NDArray[np.integer]) -> Self:
        """The forecast of these rows, in this order."""
        index = np.asarray(rows, dtype=np.intp)
        return type(self)(self.success[index], self.quantiles[index])

    def check(self, options: int, metrics: int) -> None:
        """Raise a `Fault` unless the forecast is complete and finite, with its quantiles in order."""
        if self.success.shape != (options,) or self.quantiles.shape != (options, metrics, 3):
            problem = f"does not cover each of {options} options and {metrics} metrics exactly once"
        elif not (np.isfinite(self.success).all() and np.isfinite(self.quantiles).all()):
            problem = "has a number that is not finite"
        elif ((self.success < 0) | (self.success > 1)).any():
            problem = "has a chance of success outside 0 to 1"
        elif (self.quantiles[..., :-1] > self.quantiles[..., 1:]).any():
            problem = "has quantiles that are not in the order p10, p50, p90"
        else:
            return
        raise Fault(f"the forecast {problem}", FaultKind.INVALID)

    def encode(self) -> bytes:
        """Single precision, after centring and scaling each metric so that large offsets lose no digits."""
        medians = np.sort(self.quantiles[:, :, 1], axis=0)
        centre = medians[len(medians) // 2]
        offsets = self.quantiles / 2 - centre[:, None] / 2  # halved, so that no difference overflows
        scale = np.maximum(np.abs(offsets).max(axis=(0, 2)), np.finfo(float).tiny)
        arrays = (centre.astype("<f8"), scale.astype("<f8"), self.success.astype("<f4"))
        scaled = (offsets / scale[:, None]).astype("<f4")
        return _SHAPE.pack(*self.quantiles.shape[:2]) + b"".join(a.tobytes() for a in (*arrays, scaled))

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        options, metrics = _SHAPE.unpack_from(payload)
        centre, scale = np.frombuffer(payload, "<f8", 2 * metrics, _SHAPE.size).reshape(2, metrics, 1)
        numbers = np.frombuffer(payload, "<f4", offset=_SHAPE.size + 16 * metrics).astype(np.float64)
        with np.errstate(over="ignore"):
            quantiles = (numbers[options:].reshape(options, metrics, 3) * scale + centre / 2) * 2
        # Rounding to single precision can carry a quantile near the largest finite number beyond it.
        return cls(numbers[:options], quantiles.clip(-_LARGEST, _LARGEST))

    @classmethod
    def join(cls, parts: Sequence["Forecast"]) -> Self:
        return cls(np.concatenate([p.success for p in parts]), np.concatenate([p.quantiles for p in parts]))


def read_parts(parts: Sequence[Json], read: Callable[[str], bytes]) -> tuple[Forecast, list[int]]:
    """The recorded forecast of a compact view, and the rows of its eligible options that it covers.

    A part lists its `rows` if it was cut to a shortlist. A flat forecast is recorded for one option only.
    """
    forecasts, rows = [], list[int]()
    for part in parts:
        own = part.get("rows") or range(*part["part"])
        forecast = Forecast.decode(read(part["blob"]))
        forecasts.append(forecast if len(forecast.success) == len(own) else forecast.take([0] * len(own)))
        rows += own
    return Forecast.join(forecasts), rows
