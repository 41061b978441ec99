"""Pareto sets and hypervolume. A point is a row, and more is better in every column."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Points = NDArray[np.float64]

# Below this many pairs, comparing all of them at once is quicker than dividing further.
_FEW_PAIRS = 2**16


def pareto_rows(points: ArrayLike) -> NDArray[np.intp]:
    """The rows that no other row dominates, ascending. Equal points are all kept or all dropped."""
    table = np.asarray(points, dtype=np.float64)
    if not len(table):
        return np.empty(0, np.intp)
    if table.shape[1] == 1:
        return np.flatnonzero(table == table.max())
    order = np.lexsort(-table.T[::-1])
    ordered = table[order]
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    return np.sort(order[_undominated(ordered[is_new])[np.cumsum(is_new) - 1]])


def hypervolume(points: ArrayLike, reference: ArrayLike) -> float:
    """The exact volume that `points` dominate above `reference`. The cost grows steeply with columns."""
    corner = np.asarray(reference, dtype=np.float64)
    gains = np.asarray(points, dtype=np.float64).reshape(-1, len(corner)) - corner
    return _volume(gains[(gains > 0).all(axis=1)])


def _undominated(ordered: Points) -> NDArray[np.bool_]:
    """Kung's algorithm. Points are distinct and in descending order, so only earlier ones can dominate."""
    rest = ordered[:, 1:]
    if len(ordered) ** 2 <= _FEW_PAIRS:
        return np.asarray(~np.tril(_pairs(rest, rest), -1).any(axis=1))
    half = len(ordered) // 2
    upper, lower = _undominated(ordered[:half]), _undominated(ordered[half:])
    lower[lower] = ~_covered(rest[half:][lower], rest[:half][upper])
    return np.concatenate([upper, lower])


def _covered(points: Points, rivals: Points) -> NDArray[np.bool_]:
    """For each point, whether some rival is at least as good in every column."""
    if len(points) * len(rivals) <= _FEW_PAIRS or not points.shape[1]:
        return np.asarray(_pairs(points, rivals).any(axis=1))
    # Rivals sort before equal points, so every rival that could cover a point comes before it.
    order = np.argsort(-np.concatenate([rivals[:, 0], points[:, 0]]), kind="stable")
    place = np.argsort(order)
    if points.shape[1] <= 2:
        last = np.concatenate([rivals[:, -1], np.full(len(points), -np.inf)])
        return np.maximum.accumulate(last[order])[place[len(rivals) :]] >= points[:, -1]
    high_rival, high = np.split(place < len(place) // 2, [len(rivals)])
    covered = np.empty(len(points), bool)
    covered[high] = _covered(points[high], rivals[high_rival])
    covered[~high] = _covered(points[~high, 1:], rivals[high_rival, 1:])
    undecided = ~high & ~covered
    covered[undecided] = _covered(points[undecided], rivals[~high_rival])
    return covered


def _pairs(points: Points, rivals: Points) -> NDArray[np.bool_]:
    covers = np.ones((len(points), len(rivals)), bool)
    for column in range(points.shape[1]):
        covers &= points[:, column, None] <= rivals[:, column]
    return covers


def _volume(gains: Points) -> float:
    """Sweeps down the last column. Each point adds the part of its cross-section not yet covered."""
    if len(gains) <= 1 or gains.shape[1] == 1:
        return float(gains.max(axis=0, initial=0).prod())
    if gains.shape[1] > 2:
        gains = gains[pareto_rows(gains)]
    ordered = gains[np.argsort(-gains[:, -1])]
    faces, depths = ordered[:, :-1], ordered[:, -1]
    if gains.shape[1] == 2:
        return float(np.diff(np.maximum.accumulate(faces[:, 0]), prepend=0) @ depths)
    hidden = [_volume(np.minimum(faces[:row], faces[row])) for row in range(len(faces))]
    return float((faces.prod(axis=1) - hidden) @ depths)
