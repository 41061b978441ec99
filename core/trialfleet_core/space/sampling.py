"""A blind sample of listed options that uses each parameter's levels evenly."""

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.options import Catalogue
from trialfleet_core.versions import Drawing


def spread_rows(options: Catalogue, count: int, seed: int, drawing: Drawing) -> NDArray[np.intp]:
    """Repeatedly take the options whose levels are least used so far, from a window in seeded order.

    A large sample is chosen in blocks, so that it costs a bounded number of array operations.
    """
    pool = np.argsort(options.tie_break_keys(seed))[: max(drawing.sample_pool, 2 * count)]
    if count >= len(pool):
        return pool
    strata = _strata(options.take(pool), count)
    used = np.zeros(int(strata.max()) + 1, np.intp)
    block = -(-count // drawing.sample_blocks)
    waiting, chosen = np.arange(len(pool)), [np.empty(0, np.intp)]
    for done in range(0, count, block):
        window = waiting[: max(drawing.sample_window, 2 * block)]
        order = np.argsort(used[strata[window]].sum(axis=1), kind="stable")
        size = min(block, count - done)
        chosen.append(window[order[:size]])
        np.add.at(used, strata[chosen[-1]], 1)
        waiting = np.concatenate([waiting[len(window) :], window[np.sort(order[size:])]])
    return pool[np.concatenate(chosen)]


def _strata(options: Catalogue, count: int) -> NDArray[np.intp]:
    """Codes that are distinct across columns. Numbers with more levels than picks fall into bands."""
    strata, start = options.codes.astype(np.intp), 0
    for index, column in enumerate(options.columns):
        levels = len(column.levels)
        bands = min(levels, count) if column.kind == "number" else levels
        strata[:, index] = start + strata[:, index] * bands // levels
        start += bands
    return strata
