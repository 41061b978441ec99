"""Finding distinct options of a space that is not listed.

Recorded runs depend on every number drawn here. See `versions.py` before you change one.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.axes import Numbers, catalogue_of, every_point, extent
from trialfleet_core.space.conditions import without_inactive
from trialfleet_core.space.constraints import Constraint, satisfied
from trialfleet_core.space.drawing import Rng, nearby, scattered
from trialfleet_core.space.exclusions import Rule, allowed
from trialfleet_core.space.listing import feasible_points
from trialfleet_core.space.options import Catalogue, Column, Option
from trialfleet_core.space.region import Region, regions
from trialfleet_core.versions import Drawing

MAX_LISTED = 250_000
MAX_CELLS = 25_000_000
"""The most values, options times parameters, that are ever listed or drawn at once."""

_FEW_POINTS = 20_000
"""Up to so many, finding every point of a drawn space with conditions or constraints is quick."""
_CONSTRAINED_DRAWS = (32, 128, 512, 2048, 8192)
"""The fewest points in each attempt to draw within constraints. Such a point costs more, and rarely fails."""


@dataclass(frozen=True, eq=False)
class Sampler:
    columns: tuple[Column, ...]
    rules: tuple[Rule, ...]
    constraints: tuple[Constraint, ...]
    drawing: Drawing

    @property
    def size(self) -> int | None:
        """At most how many options there are, or `None` if a parameter has infinitely many values."""
        if self._feasible is not None:
            return len(self._feasible)
        extents = [extent(column) for column in self.columns]
        return None if None in extents else math.prod(filter(None, extents))

    @cached_property
    def _regions(self) -> list[Region]:
        return regions(self.columns, self.constraints)

    @property
    def _is_product(self) -> bool:
        """Whether every combination of values is an option, but for exclusions."""
        return not self.constraints and not any(column.when for column in self.columns)

    @cached_property
    def _feasible(self) -> Numbers | None:
        """The points that conditions or constraints allow, if the space has those, and few points."""
        return None if self._is_product else self.whole(min(_FEW_POINTS, MAX_CELLS // len(self.columns)))

    def whole(self, most: int) -> Numbers | None:
        """The whole space, with what `exclude` rules out, or `None` if that is more than `most` points."""
        if not self._is_product:
            return feasible_points(self.columns, self.constraints, most)
        return every_point(self.columns) if (size := self.size) is not None and size <= most else None

    def allows(self, points: Numbers) -> NDArray[np.bool_]:
        return allowed(self.rules, points) & satisfied(self.constraints, self.columns, points)

    def gather(
        self, count: int, seed: int, near: Sequence[Option], taken: Collection[str], fixed: dict[int, float]
    ) -> Catalogue:
        """The first `count` drawn points that are distinct, allowed, not taken and have `fixed` numbers."""
        points, unwanted = np.empty((0, len(self.columns))), list(taken)
        for drawn in self._draws(count, Rng(seed), near, fixed):
            keep = self.allows(drawn)
            for index, number in fixed.items():
                keep &= np.isnan(drawn[:, index]) if math.isnan(number) else drawn[:, index] == number
            points = _distinct(np.concatenate([points, drawn[keep]]))
            # Finding the taken points needs their ids, which are costly, so wait until there are enough.
            if len(points) >= count and len(found := self._untaken(points, count, unwanted)) == count:
                return found
        return self._untaken(points, count, unwanted)

    def _untaken(self, points: Numbers, count: int, taken: Sequence[str]) -> Catalogue:
        options = catalogue_of(self.columns, points[: count + len(taken)])
        options = options.take(options.rows_without(taken))
        return options.take(np.sort(np.argsort(options.tie_break_keys(0))[:count]))

    def _draws(
        self, count: int, rng: Rng, near: Sequence[Option], fixed: dict[int, float]
    ) -> Iterator[Numbers]:
        """Ever larger and finer draws, and finally the whole space if it is small enough to list."""
        if near:
            close = nearby(self.columns, near, int(count * self.drawing.nearby_share), rng, self.drawing)
            yield self._settled(close, fixed, rng, 0.01, nearest=True)
        size = self.size
        for attempt, wanted in enumerate(self._attempts(count) if size is None or size > count else ()):
            grain = 0.01 / 10**attempt
            yield self._settled(scattered(self.columns, wanted, grain, rng), fixed, rng, grain, nearest=False)
        most = max(count, min(MAX_LISTED, MAX_CELLS // len(self.columns)))
        if (points := self.whole(most) if self._is_product else self._feasible) is not None:
            points = points[allowed(self.rules, points)]
            yield points[np.argsort(rng.uniform(len(points)), kind="stable")]

    def _attempts(self, count: int) -> list[int]:
        """How many points each attempt draws."""
        if self._feasible is not None:
            return [2 * count]
        if self.constraints:
            return [max(count, least) for least in _CONSTRAINED_DRAWS]
        most = max(count, MAX_CELLS // 16 // len(self.columns))
        return [max(min(count << n, most), min(4**n, 2**14)) for n in range(self.drawing.attempts)]

    def _settled(
        self, points: Numbers, fixed: dict[int, float], rng: Rng, grain: float, nearest: bool
    ) -> Numbers:
        """The points with the `fixed` values, within the constraints, and without inactive parameters."""
        for index, number in fixed.items():
            if not math.isnan(number):
                points[:, index] = number
        settled = without_inactive(self.columns, points)
        # Moving a point can change which parameters are active, and then it may have to move again.
        for _ in range(3 if self.constraints and len(points) else 0):
            active = ~np.isnan(settled)
            for region in self._regions:
                points = region.moved_inside(points, active, fixed, rng, grain, nearest)
            settled = without_inactive(self.columns, points)
            if (active != np.isnan(settled)).all():
                break
        return settled


def _distinct(points: Numbers) -> Numbers:
    """Without repeats, in the order of first appearance."""
    rows = np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}").ravel()
    return points[np.sort(np.unique(rows, return_index=True)[1])]
