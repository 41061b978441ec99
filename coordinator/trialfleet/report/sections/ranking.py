"""The best options in order, with their ties."""

import numpy as np

from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.evaluations import scores
from trialfleet_core.study.spec import objectives

_LISTED = 10
_LISTED_WITH_TIES = 200


def section(run: ReportData) -> ReportSection | None:
    options, best = run.options, run.summary["best"]
    if not (eligible := np.flatnonzero(options.can_be_best)).size:
        return None
    winner = options.index.get(best["option"], -1) if best else -1
    aims = objectives(run.plan.metrics)
    first, *others = (-scores(aim, own[eligible]) for aim, own in zip(aims, options.means, strict=False))
    order = np.lexsort((*others[::-1], eligible != winner, first))
    ordered, first = eligible[order], first[order]
    ahead, through = (np.searchsorted(first, first, side) for side in ("left", "right"))
    end = int(through[min(_LISTED, len(ordered)) - 1])
    # A tie for first place is listed whole. A long one further down would only bury the leaders.
    shown = min(end, max(int(through[0]), 2 * _LISTED), _LISTED_WITH_TIES)
    places = sorted({*range(shown), *np.flatnonzero(ordered == winner).tolist()})
    content = {
        "listed": ordered[places].tolist(),
        "ranks": [f"{'=' * int(through[n] - ahead[n] > 1)}{ahead[n] + 1:,}" for n in places],
        "winner": winner,
        "winner_leads": winner < 0 or not ahead[ordered == winner].any(),
        "ties": int(through[0]),
        "ties_left_out": end - shown,
        "total": len(ordered),
    }
    return ReportSection("ranking", "The best options", content)
