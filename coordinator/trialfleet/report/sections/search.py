"""The progress of one search: every evaluation in the order of its pick, and the best so far."""

from dataclasses import dataclass

import numpy as np

from trialfleet.report.data import BROWN, GREEN, PINK, STATUS_COLOURS, ReportData, ReportSection, axis_name
from trialfleet.report.evaluations import Mask, quantities
from trialfleet.report.panels import Panel
from trialfleet.report.scales import Numbers, Scale, thinned
from trialfleet.results.text import count

_DOTS_OF_A_KIND = 300
_STEPS_DRAWN = 150


@dataclass(frozen=True)
class Trace:
    """Each array has an entry for each row of the run's table."""

    values: Numbers
    """The quantity of the first metric, or NaN if the row has none or is not of the search."""
    eligible: Mask
    """Whether it can be the best: it is in the space, and meets every limit."""
    best: Numbers
    """The best value so far, or NaN before the first."""


def trace_of(run: ReportData) -> Trace:
    table, sign = run.table, run.primary.sign
    values = np.where(table.searched, quantities(run.primary, table.metrics[0].values), np.nan)
    eligible = table.searched & table.contends & table.feasible
    return Trace(values, eligible, sign * np.fmax.accumulate(np.where(eligible, sign * values, np.nan)))


def section(run: ReportData) -> ReportSection | None:
    table, trace = run.table, trace_of(run)
    if not (known := np.isfinite(trace.values)).any():
        return None
    last = int(np.flatnonzero(table.searched)[-1])
    y = Scale.without_worst(trace.values[known], run.primary.sign, keep=trace.best[-1:])
    panel = Panel(Scale.around([1, last + 1], whole=True), y, "banner")
    draw_best(panel, trace.best[: last + 1], GREEN)
    # Memory has the most dots, so the other arms' are drawn over them.
    colours = {"inherited": BROWN, "sample": PINK, **run.colours}
    kinds = {kind: known & table.having(table.origin, kind) for kind in colours}
    kinds |= {"pruned": table.searched & table.pruned, "failed": table.searched & table.failed}
    colours = {
        kind: colour
        for kind, colour in (colours | STATUS_COLOURS).items()
        if kind in kinds and kinds[kind].any()
    }
    heights = np.where(known, trace.values, y.ends[run.primary.sign < 0])
    total, drawn = int(table.searched.sum()), 0
    size = 6 if total <= 200 else 3.5
    for kind, colour in colours.items():
        rows = thinned(kinds[kind], _DOTS_OF_A_KIND)
        filled, drawn = trace.eligible[rows], drawn + len(rows)
        panel.dots(rows[filled] + 1, heights[rows[filled]], colour, size, 0.85)
        marker = {"failed": "x", "pruned": "|"}.get(kind, "o")
        panel.outlines(rows[~filled] + 1, heights[rows[~filled]], colour, size, marker)
        panel.link(rows + 1, heights[rows], run.links(rows))
    note = count(total, "evaluation") + f", of which {drawn:,} are drawn" * (drawn < total)
    across = "evaluations, in the order of their picks"
    content = {
        "picture": panel.picture("Best so far", across, axis_name(run.primary), note),
        "colours": ({"best so far": GREEN} if trace.eligible.any() else {}) | colours,
        "rings": int((known & ~trace.eligible).sum()),
        "unknown": int((~known & table.searched & table.succeeded).sum()),
        "beyond": y.count_beyond(trace.values),
    }
    return ReportSection("search", "Progress", content)


def draw_best(panel: Panel, best: Numbers, colour: str, stroke: str = "-") -> None:
    improved = np.isfinite(best) & (best != np.append(np.nan, best[:-1]))
    steps = np.append(thinned(improved, _STEPS_DRAWN), len(best) - 1)
    panel.line(steps.repeat(2)[1:] + 1, best[steps].repeat(2)[:-1], colour, 2.25, stroke=stroke)
