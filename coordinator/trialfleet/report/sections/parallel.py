"""Parallel coordinates: each evaluation as a line through its parameters and metrics."""

from dataclasses import dataclass, replace

import numpy as np

from trialfleet.report.columns import Column, short_forms
from trialfleet.report.data import BLUE, GREY, RED, STATUS_COLOURS, ReportData, ReportSection
from trialfleet.report.evaluations import Mask, Rows
from trialfleet.report.panels import Panel
from trialfleet.report.scales import Numbers, Scale, evenly_spaced, thinned
from trialfleet.report.selection import EVERYTHING, Selection
from trialfleet_core.digests import Json

_PARAMETERS_DRAWN, _METRICS_DRAWN = 16, 4
_LINES_OF_A_KIND = 120
_LEVELS_NAMED = 14
_LABEL_CHARACTERS = 24
_ROOM_FOR_NONE = 0.1
"""The share of an axis, at its foot, that is kept for evaluations without a value."""


@dataclass(frozen=True)
class Axis:
    column: Column
    at: float
    scale: Scale
    ticks: list[tuple[float, str, str | None]]
    """Each has a position, a label and, unless it is only a number on the scale, a token to filter by."""

    def place(self, rows: Rows) -> Numbers:
        return np.nan_to_num(self.scale.place(self.column.values[rows]))

    @property
    def brush(self) -> Json:
        if self.column.levels is None:
            return {"key": self.column.key, "at": self.at, **vars(self.scale)}
        levels = evenly_spaced(len(self.column.levels), 100)
        tokens = [(at, self.column.token(n)) for n, at in zip(levels, self.scale.place(levels), strict=True)]
        return {"key": self.column.key, "at": self.at, "tokens": tokens}


def section(run: ReportData, selection: Selection = EVERYTHING) -> ReportSection | None:
    table = run.table
    parameters = [column for column in table.parameters if column.varies]
    if not parameters or table.searched.sum() < 2:
        return None
    columns = [*parameters[:_PARAMETERS_DRAWN], *table.metrics[:_METRICS_DRAWN]]
    drawable, selected = table.searched, selection.matching(table)
    places = (np.arange(len(columns)) + 0.5) / len(columns)
    axes = [_axis(column, at, drawable) for column, at in zip(columns, places.tolist(), strict=True)]
    leading = np.zeros(len(table), bool)
    contenders = table.best_first[(table.feasible & table.contends & drawable)[table.best_first]]
    leading[
        contenders[: min(max(len(contenders) // 10, min(len(contenders) // 3, 5), 1), _LINES_OF_A_KIND)]
    ] = True
    kinds = {
        "failed": (table.failed, RED, 0.3),
        "pruned": (table.pruned, STATUS_COLOURS["pruned"], 0.3),
        "others": (~leading & table.succeeded, GREY, 0.5),
        "the best": (leading, BLUE, 0.85),
    }
    panel, colours, drawn = Panel(Scale(0, 1), Scale(0, 1), "banner"), {}, 0
    faint = thinned(drawable & ~selected, _LINES_OF_A_KIND)
    panel.lines(_paths(axes, faint), GREY, 1, 0.08)
    for name, (own, colour, alpha) in kinds.items():
        if (rows := thinned(drawable & selected & own, _LINES_OF_A_KIND)).size:
            panel.lines(_paths(axes, rows), colour, 1.5, alpha, run.links(rows))
            colours[name], drawn = colour, drawn + len(rows)
    picture = panel.picture("Parallel coordinates", "", "")
    content = {
        "picture": replace(picture, brush={"axes": [axis.brush for axis in axes]}),
        "axes": axes,
        "colours": dict(reversed(colours.items())),
        "drawn": drawn,
        "total": int((drawable & selected).sum()),
        "left_out": max(len(parameters) - _PARAMETERS_DRAWN, 0),
    }
    return ReportSection("parallel", "Parallel coordinates", content)


def _paths(axes: list[Axis], rows: Rows) -> list[tuple[Numbers, Numbers]]:
    across = np.array([axis.at for axis in axes])
    return [(across, heights) for heights in np.column_stack([axis.place(rows) for axis in axes])]


def _axis(column: Column, at: float, drawable: Mask) -> Axis:
    values = column.values[drawable]
    known = values[~np.isnan(values)]
    scale = Scale.around(known, whole=bool(((known % 1 == 0) & (abs(known) < 100)).all()))
    room = _ROOM_FOR_NONE if len(known) < len(values) else 0
    if column.levels is not None:
        scale = Scale(-0.5, len(column.levels) - 0.5)
    scale = replace(scale, low=scale.low - (scale.high - scale.low) * room / (1 - room))
    ticks: list[tuple[float, str, str | None]] = [(0, "none", "")] if room else []
    if column.levels is None:
        return Axis(column, at, scale, ticks + [(y, text, None) for y, text in scale.ticks(6) if y >= room])
    labels = short_forms(column.levels, _LABEL_CHARACTERS)
    named = evenly_spaced(len(labels), _LEVELS_NAMED).tolist()
    return Axis(
        column, at, scale, ticks + [(float(scale.place(n)), labels[n], column.token(n)) for n in named]
    )
