"""The Pareto front: the first objective against each of the others."""

from dataclasses import replace

import numpy as np

from trialfleet.report.data import BLUE, GREY, ORANGE, ReportData, ReportSection, axis_name
from trialfleet.report.evaluations import Mask, Rows, quantities
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Scale, evenly_spaced, thinned
from trialfleet.report.selection import EVERYTHING, Selection
from trialfleet_core.study.spec import Metric, objectives

_OPTIONS_DRAWN = 600
_METRICS_DRAWN = 6
_MEMBERS_LISTED = 200


def section(run: ReportData, selection: Selection = EVERYTHING) -> ReportSection | None:
    if "pareto" not in run.summary:
        return None
    options, aims = run.options, objectives(run.plan.metrics)
    succeeded = run.table.succeeded[options.rows]
    drawable = (
        succeeded & run.table.contends[options.rows] & ~np.isnan(options.means[: len(aims)]).any(axis=0)
    )
    if not drawable.any():
        return None
    ids = (member["option"] for member in run.summary["pareto"])
    members = np.array([options.index[one] for one in ids if one in options.index], np.intp)
    listed = members[evenly_spaced(len(members), _MEMBERS_LISTED)]
    selected = selection.matching(run.table)[options.rows]
    content = {
        "pictures": [
            _picture(run, other, drawable, listed, selected)
            for other in range(1, min(len(aims), _METRICS_DRAWN + 1))
        ],
        "members": len(members),
        "left_out": int((succeeded & ~drawable).sum()),
        "listed": listed.tolist(),
        "colours": {"on the front": BLUE, "other options": GREY}
        | ({"a limit": ORANGE} if any(map(_limits, aims)) else {}),
    }
    return ReportSection("pareto", "The Pareto front", content)


def _limits(metric: Metric) -> list[float]:
    """Those that can be drawn. An axis of distances from a target has no single place for a limit."""
    limits = (metric.at_least, metric.at_most) if metric.target is None else ()
    return [limit for limit in limits if limit is not None]


def _picture(run: ReportData, other: int, drawable: Mask, front: Rows, selected: Mask) -> Picture:
    options, rest = run.options, drawable.copy()
    rest[front] = False
    across, up = run.plan.metrics[other], run.primary
    xs, ys = quantities(across, options.means[other]), quantities(up, options.means[0])
    x, y = (Scale.around([*own[drawable], *_limits(metric)]) for own, metric in ((xs, across), (ys, up)))
    panel = Panel(x, y)
    faint, others = thinned(rest & ~selected, _OPTIONS_DRAWN), thinned(rest & selected, _OPTIONS_DRAWN)
    panel.dots(xs[faint], ys[faint], GREY, 3, 0.15)
    panel.dots(xs[others], ys[others], GREY, 4, 0.6)
    for limit in _limits(across):
        panel.line([limit, limit], y.ends, ORANGE, 1.5, stroke="--")
    for limit in _limits(up):
        panel.line(x.ends, [limit, limit], ORANGE, 1.5, stroke="--")
    if len(objectives(run.plan.metrics)) == 2:  # with more, the front is a surface and no line joins it
        panel.line(xs[front].repeat(2)[:-1], ys[front].repeat(2)[1:], BLUE, 1.25)
    for own, alpha in ((front[~selected[front]], 0.25), (front[selected[front]], 1)):
        panel.dots(xs[own], ys[own], BLUE, 6, alpha)
    panel.link(xs[others], ys[others], run.links(options.rows[others]))
    links = run.links(options.rows[front])
    if not run.live:
        links = [replace(link, href=f"#front-{link.number}") for link in links]
    panel.link(xs[front], ys[front], links)
    note = f"the best corner is {'top' if up.sign > 0 else 'bottom'} {'right' if across.sign > 0 else 'left'}"
    if (drawn := len(faint) + len(others) + len(front)) < drawable.sum():
        note += f"; {drawn:,} of {drawable.sum():,} options drawn"
    picture = panel.picture(f"{up.name} against {across.name}", axis_name(across), axis_name(up), note)
    sides = {"x": (across, x), "y": (up, y)}
    brush = {
        side: {"key": f"metrics.{metric.name}", **vars(scale)}
        for side, (metric, scale) in sides.items()
        if metric.target is None
    }
    return replace(picture, brush=brush)
