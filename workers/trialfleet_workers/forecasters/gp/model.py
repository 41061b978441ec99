"""From evidence to a forecast: one process for each metric, and one for success."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from trialfleet_core.digests import shuffled
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_workers.forecasters.gp.facets import Codes, Facet, Numbers, facets_of
from trialfleet_workers.forecasters.gp.process import fit, predict
from trialfleet_workers.forecasters.gp.warp import Warp
from trialfleet_workers.plugins.interfaces import ForecastRequest

MAX_FITTED = 128
"""The most observations that choose a kernel."""
MAX_REMEMBERED = 512
"""The most observations that a prediction rests on."""
_MIN_KEPT = 48
_FIT_CELLS = 2_000_000
_PREDICT_CELLS = 100_000_000
# A normal's deciles are at 1.28. A fitted kernel is itself uncertain, so outcomes stray a little further.
_DECILES = np.array([-1.4, 0, 1.4])


def informed(request: ForecastRequest, flat: Forecast) -> Forecast:
    """`flat`, with every part replaced about which the evidence says something."""
    facets = facets_of(request.options, [one.option for one in request.evidence])
    worked = np.array([one.outcome.status == "ok" for one in request.evidence])
    rows = np.flatnonzero(worked)
    if not facets:
        return flat
    if not worked.all():
        flat = replace(flat, success=_success(facets, worked, request.seed))
    if not len(rows):
        return flat
    facets, quantiles = [facet.seeing(rows) for facet in facets], []
    for metric in request.metrics:
        values = [request.evidence[row].outcome.metrics[metric.name] for row in rows.tolist()]
        deciles = _deciles(facets, metric.sign * np.array(values, dtype=np.float64), request.seed)
        quantiles.append(np.sort(metric.sign * deciles, axis=1))
    return replace(flat, quantiles=np.stack(quantiles, axis=1))


def _deciles(facets: Sequence[Facet], values: Numbers, seed: int) -> Numbers:
    warp = Warp.fit(values)
    scores = warp.to_scores(values)
    mean, variance = _regress(facets, scores, _priority(scores, seed))
    return warp.to_values(mean[:, None] + np.sqrt(variance)[:, None] * _DECILES)


def _success(facets: Sequence[Facet], worked: Codes, seed: int) -> Numbers:
    """Regress on 1 for success and -1 for failure, and take the chance that the score is positive."""
    rate = (worked.sum() + 1) / (len(worked) + 2)
    centre, spread = 2 * rate - 1, 2 * math.sqrt(rate * (1 - rate))
    scores = (2.0 * worked - 1 - centre) / spread
    mean, variance = _regress(facets, scores, _priority(np.abs(scores), seed))
    chance: Numbers = ndtr((mean + centre / spread) / np.sqrt(variance))
    return np.clip(chance, 1e-6, 1 - 1e-6)


def _regress(facets: Sequence[Facet], scores: Numbers, order: Codes) -> tuple[Numbers, Numbers]:
    """Fit and predict from as much of the front of `order` as a bounded amount of work allows."""
    fitted = order[: _within(math.isqrt(_FIT_CELLS // len(facets)), MAX_FITTED)]
    kernel = fit([facet.seeing(fitted) for facet in facets], scores[fitted])
    kept = order[: _within(_PREDICT_CELLS // (len(facets[0].options) * (len(facets) + 4)), MAX_REMEMBERED)]
    return predict(kernel, [facet.seeing(kept) for facet in facets], scores[kept])


def _within(affordable: int, most: int) -> int:
    return max(_MIN_KEPT, min(affordable, most))


def _priority(merit: Numbers, seed: int) -> Codes:
    """Rows, alternately the best remaining and any: the peak in detail, and the rest in outline."""
    anyhow = np.array(shuffled(range(len(merit)), seed))
    both = np.column_stack([anyhow[np.argsort(-merit[anyhow], kind="stable")], anyhow]).ravel()
    return both[np.sort(np.unique(both, return_index=True)[1])]
