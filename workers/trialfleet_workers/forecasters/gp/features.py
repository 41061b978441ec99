"""Features: the inputs of the kernel, derived from the parameters. Each has its own length scale."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.axes import locate
from trialfleet_core.space.options import Catalogue, Column, Option, Value, fold, spelling
from trialfleet_core.space.values import is_number
from trialfleet_workers.forecasters.gp.text import embed

Numbers = NDArray[np.float64]
Codes = NDArray[np.integer]

# The prior medians of the length scales, in a space of four parameters.
_NUMBER_LENGTH = 0.33
# A listed number's length scale spans at least this many levels, since people list values that are close.
_STEPS_LENGTH = 2.5
_CATEGORY_LENGTH = 1.5
_NUMBER_ADDITIVE_LENGTH = 0.25
_FEW_DESCRIPTORS = 6


@dataclass(frozen=True, eq=False)
class Feature:
    """`options` and `evidence` hold rows of `coordinates`, or if there are none, codes of categories."""

    options: Codes
    evidence: Codes
    length: float
    """The prior median of its length scale in the joint term of the kernel."""
    coordinates: NDArray[np.floating] | None = None
    additive_length: float = 1.0
    """Its length scale in its own additive term."""
    unordered: bool = False
    """Whether it is a category with three or more levels."""
    is_number: bool = False
    """Whether `coordinates` are places from 0 to 1, with a second column if some values are missing."""

    def squared_distances(self, these: Codes, those: Codes) -> Numbers:
        """A matrix with a row for each of `these`. Two different levels are about 1 apart."""
        if self.coordinates is None:
            return np.asarray(these[:, None] != those, dtype=np.float64)
        left, right = self.coordinates[these].astype(np.float64), self.coordinates[those].astype(np.float64)
        if left.shape[1] == 1:
            return np.square(left - right.T)
        distances: Numbers = (
            np.square(left).sum(axis=1)[:, None] + np.square(right).sum(axis=1) - 2 * left @ right.T
        )
        return np.maximum(distances, 0)

    def with_evidence_rows(self, rows: Codes) -> Self:
        """The same feature with only these rows of the evidence."""
        return replace(self, evidence=self.evidence[rows])


def features_of(options: Catalogue, seen: Sequence[Option]) -> list[Feature]:
    """The features that vary among `options` and the options `seen` in the evidence."""
    by_column = [
        list(_column_features(column, options.codes[:, index], values))
        for index, (column, values) in enumerate(zip(options.columns, _values(options, seen), strict=True))
    ]
    # Distances add up over parameters, so length scales grow with their number.
    stretch = math.sqrt(sum(map(bool, by_column)) / 4)
    return [
        replace(feature, length=feature.length * stretch) for features in by_column for feature in features
    ]


def categorical_weight(features: Sequence[Feature]) -> float:
    """How categorical the space is: 0 with no unordered feature, rising to 1 when half are unordered."""
    return min(1.0, 2 * sum(feature.unordered for feature in features) / len(features))


def _values(options: Catalogue, seen: Sequence[Option]) -> list[list[Value]]:
    names = [column.name for column in options.columns]
    rows = [one.params for one in seen]
    try:
        return [list(map(itemgetter(name), rows)) for name in names]
    except KeyError:
        folded = [{fold(name): value for name, value in params.items()} for params in rows]
        return [[params.get(name) for params in folded] for name in map(fold, names)]


def _column_features(column: Column, codes: Codes, values: Sequence[Value]) -> Iterator[Feature]:
    levels = len(column.levels)
    if column.kind == "number" and (column.range or levels > 2 or not set(values) <= set(column.levels)):
        own = levels + np.arange(len(values))
        units = _numbers(column, values)
        steps = math.inf if column.range else max(len(np.unique(units[:, 0])) - 1, 1)
        length = max(_NUMBER_LENGTH, _STEPS_LENGTH / steps)
        yield Feature(codes, own, length, units, _NUMBER_ADDITIVE_LENGTH, is_number=True)
        return
    seen, unlisted = _coded(column, values)
    if levels + len(unlisted) < 2:
        return
    described = list(_embeddings(column, unlisted))
    # Embeddings do not explain everything, so they and the level's identity each give half the distance.
    yield Feature(codes, seen, _CATEGORY_LENGTH * (math.sqrt(2) if described else 1), unordered=levels > 2)
    for coordinates in described:
        yield Feature(codes, seen, _CATEGORY_LENGTH * math.sqrt(len(described)), coordinates)


def _coded(column: Column, values: Sequence[Value]) -> tuple[Codes, list[Value]]:
    """Each value's code, and the values that are not among the levels, whose codes follow the levels'."""
    known = {key: code for code, key in enumerate(_keys(column.levels))}
    distinct, index = _distinct(values)
    unlisted = {key: value for key, value in distinct.items() if key not in known}
    known |= {key: len(column.levels) + position for position, key in enumerate(unlisted)}
    return np.array([known[key] for key in distinct], np.intp)[index], list(unlisted.values())


def _distinct(values: Sequence[Value]) -> tuple[dict[object, Value], Codes]:
    """The distinct values by key, and each value's position among them. Long evidence repeats few values."""
    keys = _keys(values)
    distinct = dict(zip(keys, values, strict=True))
    positions = {key: position for position, key in enumerate(distinct)}
    return distinct, np.fromiter(map(positions.__getitem__, keys), np.intp, len(keys))


def _keys(values: Sequence[Value]) -> Sequence[object]:
    """Dictionary keys that keep true and 1 apart, which Python treats as equal, and stand for lists."""
    if {bool, list}.isdisjoint(map(type, values)):
        return values
    return [spelling(value) if isinstance(value, bool | list) else value for value in values]


def _numbers(column: Column, values: Sequence[Value]) -> Numbers:
    """Coordinates from 0 to 1 for the levels and then `values`: along the range, or by rank in a list."""
    if column.range:
        units = locate(column, [*column.levels, *values])[1]
    else:
        levels = np.array(column.levels, dtype=np.float64)
        distinct, index = _distinct(values)
        given = np.array([one if is_number(one) else None for one in distinct.values()], np.float64)[index]
        known = np.unique(np.concatenate([levels, given]))
        known = known[~np.isnan(known)]
        ranks = np.searchsorted(known, numbers := np.concatenate([levels, given]))
        units = np.where(np.isnan(numbers), np.nan, ranks / max(len(known) - 1, 1))
    missing = np.isnan(units)
    return (
        np.column_stack([np.where(missing, 0.5, units), missing * 0.5]) if missing.any() else units[:, None]
    )


def _embeddings(column: Column, unlisted: Sequence[Value]) -> Iterator[NDArray[np.floating]]:
    """Coordinates for the levels and `unlisted` values, from a text's words or a category's descriptors."""
    if column.kind == "text":
        vectors = _embedded(tuple(None if level is None else str(level) for level in column.levels))
        yield from _normalised(np.concatenate([vectors, embed(unlisted, vectors.shape[1])]))
    if column.descriptors:
        table = np.array(column.descriptors, dtype=np.float64)
        table = table[:, (table != table[0]).any(axis=0)]
        table /= np.abs(table).max(axis=0)
        table = (table - table.mean(axis=0)) / table.std(axis=0)
        table = np.concatenate([table, np.zeros((len(unlisted), table.shape[1]))])
        for part in table.T[:, :, None] if table.shape[1] <= _FEW_DESCRIPTORS else [table]:
            yield from _normalised(part)


@lru_cache(maxsize=8)
def _embedded(texts: tuple[str | None, ...]) -> NDArray[np.float32]:
    return embed(texts, 512 if len(texts) <= 10_000 else 64)


def _normalised(coordinates: NDArray[np.floating]) -> Iterator[NDArray[np.floating]]:
    """The coordinates scaled to a mean squared distance of 1, unless they all coincide."""
    if (variance := float(coordinates.var(axis=0).sum())) > 0:
        yield coordinates / math.sqrt(2 * variance)
