"""The progress of one search: every evaluation in the order of its pick, and the best so far."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trialfleet.report.data import BROWN, GREEN, PINK, RED, ReportData, ReportSection, direction
from trialfleet.report.panels import Panel
from trialfleet.report.scales import Numbers, Scale, thinned
from trialfleet.results.text import count

_DOTS_OF_A_KIND = 400
_STEPS_DRAWN = 150


@dataclass(frozen=True)
class Trace:
    """Each array has an entry for each evaluation of the search that has an outcome."""

    kinds: NDArray[np.str_]
    """The arm that picked it, or "sample", "inherited" or "failed"."""
    values: Numbers
    """The first metric, or NaN if it has none."""
    eligible: NDArray[np.bool_]
    """Whether it can be the best: it is in the space, and meets every limit."""
    best: Numbers
    """The best value so far, or NaN before the first."""


def trace_of(run: ReportData) -> Trace:
    metrics, sign = run.plan.metrics, run.primary.sign
    measured = [(one, one.outcome) for one in run.history.picks if one.phase == "evaluate" and one.outcome]
    kinds = [
        "failed" if outcome.status != "ok" else "inherited" if one.inherited_from else one.arm or "sample"
        for one, outcome in measured
    ]
    values = np.array([outcome.metrics.get(run.primary.name, np.nan) for _, outcome in measured], float)
    eligible = np.array(
        [one.option.id in run.contenders and outcome.feasible(metrics) for one, outcome in measured], bool
    )
    best = sign * np.fmax.accumulate(np.where(eligible, sign * values, np.nan))
    return Trace(np.array(kinds, str), values, eligible, best)


def section(run: ReportData) -> ReportSection | None:
    trace = trace_of(run)
    known, failed, total = np.isfinite(trace.values), trace.kinds == "failed", len(trace.values)
    if not known.any():
        return None
    y = Scale.without_worst(trace.values[known], run.primary.sign, keep=trace.best[-1:])
    panel = Panel(Scale.around([1, total], whole=True), y, "banner")
    _draw_best(panel, trace.best)
    # Memory has the most dots, so the other arms' are drawn over them.
    colours = {"inherited": BROWN, "sample": PINK, **run.colours, "failed": RED}
    colours = {kind: colours[kind] for kind in colours if ((known | failed) & (trace.kinds == kind)).any()}
    heights = np.where(failed, y.ends[run.primary.goal == "min"], trace.values)
    size, drawn = 6 if total <= 200 else 3.5, 0
    for kind, colour in colours.items():
        rows = thinned((trace.kinds == kind) & (known | failed), _DOTS_OF_A_KIND)
        filled, drawn = trace.eligible[rows], drawn + len(rows)
        panel.dots(rows[filled] + 1, heights[rows[filled]], colour, size, 0.85)
        panel.outlines(
            rows[~filled] + 1, heights[rows[~filled]], colour, size, "x" if kind == "failed" else "o"
        )
    note = count(total, "evaluation") + f", of which {drawn:,} are drawn" * (drawn < total)
    up = f"{run.primary.name} ({direction(run.primary)})"
    content = {
        "picture": panel.picture("Best so far", "evaluations, in the order of their picks", up, note),
        "colours": ({"best so far": GREEN} if trace.eligible.any() else {}) | colours,
        "rings": int((known & ~trace.eligible).sum()),
        "unknown": int((~known & ~failed).sum()),
        "beyond": y.count_beyond(trace.values),
    }
    return ReportSection("search", "Progress", content)


def _draw_best(panel: Panel, best: Numbers) -> None:
    improved = np.isfinite(best) & (best != np.append(np.nan, best[:-1]))
    steps = np.append(thinned(improved, _STEPS_DRAWN), len(best) - 1)
    panel.line(steps.repeat(2)[1:] + 1, best[steps].repeat(2)[:-1], GREEN, 2.25)
