"""The few rows of a large forecast that are worth recording for an allocator to choose from."""

import numpy as np

from trialfleet_workers.plugins.interfaces import AllocateRequest

_HIGH_RISK = 3.0


def shortlist(request: AllocateRequest, size: int) -> list[int]:
    """`size` rows of `request.options`, ascending: at least `request.batch`, and at most all of them.

    They include the batch that `improvement` would pick with its default settings, given the pending picks.
    The allocator may have other settings or be another one, so the rest come in turn from its runners-up,
    the best medians, the options with the most upside, and a uniform sample. If the forecast is flat, all
    are a uniform sample. The result depends on `request.seed`, and not on the order of the rows.
    """
    size = max(size, request.batch)
    by_key = np.argsort(request.options.tie_break_keys(request.seed))
    if size >= len(by_key) or request.forecast.flat:
        return sorted(by_key[:size].tolist())
    # SciPy is slow to import, and a flat forecast does not need it.
    from trialfleet_workers.allocators.batch import Ranker

    ranker = Ranker(request, by_key)
    default = ranker.ranking(risk=1, diversity=1)
    rankings = [default[request.batch :], ranker.ranking(0, 0), ranker.ranking(_HIGH_RISK, 0), by_key]
    in_turn = (row for rows in zip(*(one[:size].tolist() for one in rankings), strict=False) for row in rows)
    distinct = dict.fromkeys([*default[: request.batch].tolist(), *in_turn])
    return sorted(list(distinct)[:size])
