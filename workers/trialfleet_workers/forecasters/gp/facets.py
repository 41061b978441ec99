"""Facets: the ways in which two options can differ. Each gets a length scale of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.axes import locate
from trialfleet_core.space.options import Catalogue, Column, Option, Value, fold, spelling
from trialfleet_core.space.values import is_number
from trialfleet_workers.forecasters.gp.text import embed

Numbers = NDArray[np.float64]
Codes = NDArray[np.integer]

# The length scales expected before any evidence, in a space of four parameters.
_NUMBER_LENGTH = 0.33
_STEPS_LENGTH = 2.5  # and at least so many steps of a short list: people list values that lie close
_CATEGORY_LENGTH = 1.5
_NUMBER_REACH = 0.25
_FEW_DESCRIPTORS = 6


@dataclass(frozen=True, eq=False)
class Facet:
    """`options` and `evidence` hold codes, which index `places`. Without places, codes only match or not."""

    options: Codes
    evidence: Codes
    length: float
    """The length scale that is expected of it among the others."""
    places: NDArray[np.floating] | None = None
    reach: float = 1.0
    """The length scale of its effect alone."""
    unordered: bool = False
    """It has three or more levels, and none lies between two others."""

    def gaps(self, these: Codes, those: Codes) -> Numbers:
        """Squared distances, a row for each of `these`. They are about 1 between unlike levels."""
        if self.places is None:
            return np.asarray(these[:, None] != those, dtype=np.float64)
        left, right = self.places[these].astype(np.float64), self.places[those].astype(np.float64)
        if left.shape[1] == 1:
            return np.square(left - right.T)
        gaps: Numbers = (
            np.square(left).sum(axis=1)[:, None] + np.square(right).sum(axis=1) - 2 * left @ right.T
        )
        return np.maximum(gaps, 0)

    def seeing(self, rows: Codes) -> Self:
        """The same facet with only these rows of the evidence."""
        return replace(self, evidence=self.evidence[rows])


def facets_of(options: Catalogue, seen: Sequence[Option]) -> list[Facet]:
    """The facets in which `options`, and the options `seen` in the evidence, are not all alike."""
    by_column = [
        list(_column_facets(column, options.codes[:, index], values))
        for index, (column, values) in enumerate(zip(options.columns, _values(options, seen), strict=True))
    ]
    # Distances add up over parameters, so length scales grow with their number.
    stretch = math.sqrt(sum(map(bool, by_column)) / 4)
    return [replace(facet, length=facet.length * stretch) for facets in by_column for facet in facets]


def disorder(facets: Sequence[Facet]) -> float:
    """How much a space is one of categories: 0 with none, and 1 once they are half of its facets."""
    return min(1.0, 2 * sum(facet.unordered for facet in facets) / len(facets))


def _values(options: Catalogue, seen: Sequence[Option]) -> list[list[Value]]:
    names = [column.name for column in options.columns]
    try:
        return [[one.params[name] for one in seen] for name in names]
    except KeyError:
        folded = [{fold(name): value for name, value in one.params.items()} for one in seen]
        return [[params.get(name) for params in folded] for name in map(fold, names)]


def _column_facets(column: Column, codes: Codes, values: Sequence[Value]) -> Iterator[Facet]:
    levels = len(column.levels)
    if column.kind == "number" and (column.range or levels > 2 or not set(values) <= set(column.levels)):
        own = levels + np.arange(len(values))
        units = _numbers(column, values)
        steps = math.inf if column.range else max(len(np.unique(units[:, 0])) - 1, 1)
        yield Facet(codes, own, max(_NUMBER_LENGTH, _STEPS_LENGTH / steps), units, _NUMBER_REACH)
        return
    seen, strangers = _coded(column, values)
    if levels + len(strangers) < 2:
        return
    described = list(_descriptions(column, strangers))
    # What descriptions leave unexplained falls to a level's identity, so each takes half the distance.
    yield Facet(codes, seen, _CATEGORY_LENGTH * (math.sqrt(2) if described else 1), unordered=levels > 2)
    for places in described:
        yield Facet(codes, seen, _CATEGORY_LENGTH * math.sqrt(len(described)), places)


def _coded(column: Column, values: Sequence[Value]) -> tuple[Codes, list[Value]]:
    """Each value's code. Strangers, which are not among the levels, get codes past the last level's."""
    known = {_key(level): code for code, level in enumerate(column.levels)}
    strangers = {_key(value): value for value in values if _key(value) not in known}
    known |= {key: len(column.levels) + index for index, key in enumerate(strangers)}
    return np.array([known[_key(value)] for value in values], np.intp), list(strangers.values())


def _key(value: Value) -> object:
    """Python equates true with 1, and options do not."""
    return spelling(value) if isinstance(value, bool) else value


def _numbers(column: Column, values: Sequence[Value]) -> Numbers:
    """Levels and then values, from 0 to 1: along the range, or else by rank, which suits any spacing."""
    if column.range:
        units = locate(column, [*column.levels, *values])[1]
    else:
        levels = np.array(column.levels, dtype=np.float64)
        given = np.array([value if is_number(value) else None for value in values], dtype=np.float64)
        known = np.unique(np.concatenate([levels, given]))
        known = known[~np.isnan(known)]
        ranks = np.searchsorted(known, numbers := np.concatenate([levels, given]))
        units = np.where(np.isnan(numbers), np.nan, ranks / max(len(known) - 1, 1))
    missing = np.isnan(units)
    return (
        np.column_stack([np.where(missing, 0.5, units), missing * 0.5]) if missing.any() else units[:, None]
    )


def _descriptions(column: Column, strangers: Sequence[Value]) -> Iterator[NDArray[np.floating]]:
    """Places for levels and strangers, from a text's words or a category's descriptors."""
    if column.kind == "text":
        vectors = _embedded(column.levels)
        yield from _spread(np.concatenate([vectors, embed(strangers, vectors.shape[1])]))
    if column.descriptors:
        table = np.array(column.descriptors, dtype=np.float64)
        table = table[:, (table != table[0]).any(axis=0)]
        table /= np.abs(table).max(axis=0)
        table = (table - table.mean(axis=0)) / table.std(axis=0)
        table = np.concatenate([table, np.zeros((len(strangers), table.shape[1]))])
        for part in table.T[:, :, None] if table.shape[1] <= _FEW_DESCRIPTORS else [table]:
            yield from _spread(part)


@lru_cache(maxsize=8)
def _embedded(texts: tuple[Value, ...]) -> NDArray[np.float32]:
    return embed(texts, 512 if len(texts) <= 10_000 else 64)


def _spread(places: NDArray[np.floating]) -> Iterator[NDArray[np.floating]]:
    """The places scaled to a mean squared distance of 1, unless they all coincide."""
    if (variance := float(places.var(axis=0).sum())) > 0:
        yield places / math.sqrt(2 * variance)
