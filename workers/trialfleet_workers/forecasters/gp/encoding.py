"""The features of version 2, which also describe lists and parameters that may be absent."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from trialfleet_core.digests import encode
from trialfleet_core.space.options import Catalogue, Column, Option
from trialfleet_core.space.values import is_number
from trialfleet_workers.forecasters.gp.features import Feature, features_of

_TREND_LENGTH = 0.6
_ARC_RADIANS = 2.0
_MAX_LIST_ITEMS = 32


def encoded(options: Catalogue, seen: Sequence[Option]) -> list[Feature]:
    """The features that vary among `options` and the options `seen` in the evidence."""
    options = replace(options, columns=tuple(map(_with_list_descriptors, options.columns)))
    return [_on_arc(one) if one.is_number else one for one in features_of(options, seen)]


def with_smooth_trends(features: Sequence[Feature]) -> list[Feature]:
    """The features for a metric, in which a number's effect alone is smoother than it is on success."""
    return [replace(one, additive_length=_TREND_LENGTH) if one.is_number else one for one in features]


def _on_arc(feature: Feature) -> Feature:
    """A number that may be absent lies on an arc, with absence at its centre.

    Absence is then equally far from every value, so it says nothing about which value is good.
    """
    if feature.coordinates is None or feature.coordinates.shape[1] == 1:
        return feature
    units, missing = feature.coordinates.T
    arc = np.column_stack([np.cos(_ARC_RADIANS * units), np.sin(_ARC_RADIANS * units)]) / _ARC_RADIANS
    return replace(feature, coordinates=arc * (missing == 0)[:, None])


def _with_list_descriptors(column: Column) -> Column:
    """A choice among lists gets descriptors. Levels that are not lists get the mean of the others."""
    if column.kind != "category" or column.descriptors:
        return column
    levels: Sequence[object] = column.levels
    lists = {code: level for code, level in enumerate(levels) if isinstance(level, list)}
    if len(lists) < 3:
        return column
    numeric = all(is_number(item) for level in lists.values() for item in level)
    known = np.array((_sizes if numeric else _memberships)(list(lists.values())), np.float64)
    known = known[:, np.ptp(known, axis=0) > 1e-9]
    table = np.tile(known.mean(axis=0), (len(levels), 1))
    table[list(lists)] = known
    return replace(column, descriptors=tuple(map(tuple, table.tolist())))


def _sizes(lists: Sequence[Sequence[float]]) -> list[list[float]]:
    """Each list's length, and its first, last and mean item on a scale that is logarithmic above 1."""
    scaled = [[math.asinh(item) for item in items] or [0.0] for items in lists]
    return [[len(items), own[0], own[-1], fmean(own)] for items, own in zip(lists, scaled, strict=True)]


def _memberships(lists: Sequence[Sequence[object]]) -> list[list[float]]:
    """Each list's length, and whether it holds each of the commonest items."""
    spelled = [list(map(encode, items)) for items in lists]
    common = Counter(item for items in spelled for item in items).most_common(_MAX_LIST_ITEMS)
    return [[len(items), *(item in items for item, _ in common)] for items in spelled]
