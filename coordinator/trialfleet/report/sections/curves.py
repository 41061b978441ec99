"""Learning curves: what evaluations reported at their steps, with those that were pruned marked."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from trialfleet.report.data import (
    BLUE,
    GREEN,
    GREY,
    RED,
    STATUS_COLOURS,
    ReportData,
    ReportSection,
    direction,
)
from trialfleet.report.evaluations import IN_PROGRESS, Rows
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale, evenly_spaced, thinned
from trialfleet.report.selection import EVERYTHING, Selection
from trialfleet_core.protocol.steps import STEP, Step

_CURVES_OF_A_KIND = 60
_POINTS = 60
_NAMES_DRAWN = 3
_KINDS = {
    "completed": (BLUE, 1.25, 0.6),
    "pruned": (STATUS_COLOURS["pruned"], 1.25, 0.7),
    "failed": (RED, 1.25, 0.6),
    IN_PROGRESS: (STATUS_COLOURS[IN_PROGRESS], 2, 0.95),
    "the best": (GREEN, 2.75, 1),
}


def section(run: ReportData, selection: Selection = EVERYTHING) -> ReportSection | None:
    table, every = run.table, run.steps
    if not every:
        return None
    selected, best = np.zeros(len(table), bool), np.zeros(len(table), bool)
    selected[list(every)] = True
    selected &= selection.matching(table)
    best[table.best_first[0]] = (table.feasible & table.contends)[table.best_first[0]]
    unfinished = ~(table.succeeded | table.pruned | table.failed)
    masks = dict(
        zip(_KINDS, (table.succeeded & ~best, table.pruned, table.failed, unfinished, best), strict=True)
    )
    drawn = {
        kind: rows for kind, own in masks.items() if (rows := thinned(own & selected, _CURVES_OF_A_KIND)).size
    }
    steps = {row: every[row] for rows in drawn.values() for row in rows.tolist()}
    names = reported_names(run, list(steps.values()))[:_NAMES_DRAWN]
    content = {
        "pictures": [_picture(run, name, drawn, steps) for name in names],
        "colours": {kind: _KINDS[kind][0] for kind in reversed(drawn)},
        "drawn": len(steps),
        "total": int(selected.sum()),
    }
    return ReportSection("curves", "Learning curves", content)


def reported_names(run: ReportData, curves: Sequence[Sequence[Step]]) -> list[str]:
    """The names that have a value at some step, with the study's metrics first."""
    steps = chain.from_iterable((*curve[:5], *curve[-5:]) for curve in curves)
    names = dict.fromkeys(name for step in steps for name in step if name != STEP and step[name] is not None)
    return list(
        dict.fromkeys([*(metric.name for metric in run.plan.metrics if metric.name in names), *names])
    )


def points(steps: Sequence[Step], name: str, most: int = _POINTS) -> tuple[Numbers, Numbers]:
    known = [step for step in steps if step.get(name) is not None]
    shown = [known[place] for place in evenly_spaced(len(known), most)]
    return np.array([step[STEP] for step in shown], float), np.array([step[name] for step in shown], float)


def step_scale(steps: Numbers) -> Scale:
    return Scale.around(steps, whole=bool((steps % 1 == 0).all()))


def _picture(run: ReportData, name: str, drawn: dict[str, Rows], steps: dict[int, Sequence[Step]]) -> Picture:
    curves = {row: points(own, name) for row, own in steps.items()}
    xs, ys = (np.concatenate(side) for side in zip(*curves.values(), strict=True))
    metric = next((one for one in run.plan.metrics if one.name == name and one.goal), None)
    ends = np.sort([metric.sign * y[-1] for _, y in curves.values() if y.size]) if metric else np.empty(0)
    y = (
        Scale.without_worst(ys, metric.sign, keep=metric.sign * ends[len(ends) // 4 :])
        if metric
        else Scale.around(ys)
    )
    panel = Panel(step_scale(xs), y, "banner")
    for rung in _rungs(run, xs.max()) if name == run.primary.name else ():
        panel.line([rung, rung], y.ends, GREY, 1, stroke=":")
    for kind, every in drawn.items():
        if not (rows := [row for row in every.tolist() if curves[row][0].size]):
            continue
        (colour, width, alpha), links = _KINDS[kind], run.links(rows)
        panel.lines([curves[row] for row in rows], colour, width, alpha, links)
        last = [[curves[row][side][-1] for row in rows] for side in (0, 1)]
        if kind in ("pruned", "failed"):
            panel.outlines(last[0], last[1], colour, 6.5, "x")
        else:
            panel.dots(last[0], last[1], colour, 2.5 * width, alpha)
        panel.link(last[0], last[1], links)
    note = "values too poor for the scale are drawn at its edge" * bool(y.count_beyond(ys))
    return panel.picture(name, "step", f"{name} ({direction(metric)})" if metric else name, note)


def _rungs(run: ReportData, last: float) -> list[float]:
    """The steps at which evaluations are judged."""
    prune, rungs = run.plan.prune, list[float]()
    while (
        prune and len(rungs) < 20 and (rung := prune.rung_after(rungs[-1]) if rungs else prune.grace) <= last
    ):
        rungs.append(rung)
    return rungs
