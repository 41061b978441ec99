"""Seeded points of a space that is not listed: over the whole of it, and near given options.

Recorded runs depend on every number drawn here. See `versions.py` before you change one.
"""

from collections.abc import Sequence

import numpy as np

from trialfleet_core.space.axes import Numbers, at, extent, locate
from trialfleet_core.space.options import Column, Option, fold
from trialfleet_core.versions import Drawing


class Rng:
    """Uniform numbers from raw PCG64 bits, the one stream that NumPy promises never to change."""

    def __init__(self, seed: int) -> None:
        self._bits = np.random.PCG64(seed % 2**64)

    def uniform(self, *shape: int) -> Numbers:
        return (self._bits.random_raw(shape) >> np.uint64(11)) * 2.0**-53


def scattered(columns: Sequence[Column], count: int, grain: float, rng: Rng) -> Numbers:
    """A Latin hypercube: each parameter's axis is cut into `count` parts, and each part is used once."""
    points, grains = np.empty((count, len(columns))), np.full(count, grain)
    for index, column in enumerate(columns):
        # A shared offset gives each level of a list its exact share.
        offsets = rng.uniform(count if column.range else 1)
        units = (np.argsort(rng.uniform(count), kind="stable") + offsets) / count
        points[:, index] = at(column, units, grains)
    return points


def nearby(
    columns: Sequence[Column], near: Sequence[Option], count: int, rng: Rng, drawing: Drawing
) -> Numbers:
    """Variations on the first few of `near`, most on the first, from small changes to large ones."""
    parents = [{fold(name): value for name, value in one.params.items()} for one in near[: drawing.parents]]
    parent = (rng.uniform(count) ** drawing.parent_bias * len(parents)).astype(np.intp)
    radius = drawing.widest_radius * (drawing.narrowest_radius / drawing.widest_radius) ** (
        rng.uniform(count) ** 2
    )
    free = max(1, sum(extent(column) != 1 for column in columns))
    share = float(free) ** -rng.uniform(count)  # the chance that each parameter changes
    points = np.empty((count, len(columns)))
    for index, column in enumerate(columns):
        numbers, places = locate(column, [one.get(fold(column.name)) for one in parents])
        start, anywhere = places[parent], rng.uniform(count)
        if column.kind == "number":
            reach = np.maximum(radius, 1.5 / (extent(column) or np.inf))
            end, chance = np.clip(start + reach * (anywhere - rng.uniform(count)), 0, 1), share
        else:
            end, chance = anywhere, np.minimum(share, drawing.category_change)
        stays = (rng.uniform(count) >= chance) & ~np.isnan(start)
        units = np.where(np.isnan(start), anywhere, np.where(stays, start, end))
        points[:, index] = at(column, units, radius / 20)
        if extent(column) is None:
            points[stays, index] = numbers[parent[stays]]  # rounding it again would move it
    return points
