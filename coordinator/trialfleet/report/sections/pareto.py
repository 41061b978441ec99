"""The Pareto front: the first metric against each of the others."""

from collections.abc import Mapping, Sequence

import numpy as np

from trialfleet.report.data import BLUE, GREY, ORANGE, ReportData, ReportSection, direction
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale, evenly_spaced
from trialfleet_core.study.spec import Metric

_OPTIONS_DRAWN = 800
_METRICS_DRAWN = 6
_MEMBERS_LISTED = 30


def section(run: ReportData) -> ReportSection | None:
    measured = [
        outcome.metrics
        for option, outcome in run.options
        if outcome.status == "ok" and outcome.is_complete(run.plan.metrics) and option.id in run.contenders
    ]
    if "pareto" not in run.summary or not measured:
        return None
    members = run.summary["pareto"]
    front = [member["metrics"] for member in members]
    content = {
        "pictures": [
            _picture(run, other, measured, front) for other in run.plan.metrics[1 : _METRICS_DRAWN + 1]
        ],
        "members": len(members),
        "left_out": sum(outcome.status == "ok" for _, outcome in run.options) - len(measured),
        "listed": [members[place] for place in evenly_spaced(len(members), _MEMBERS_LISTED)],
        "colours": {"on the front": BLUE, "other options": GREY}
        | ({"a limit": ORANGE} if any(map(_limits, run.plan.metrics)) else {}),
    }
    return ReportSection("pareto", "The Pareto front", content)


def _limits(metric: Metric) -> list[float]:
    return [limit for limit in (metric.at_least, metric.at_most) if limit is not None]


def _points(options: Sequence[Mapping[str, float]], *metrics: Metric) -> list[Numbers]:
    shown = evenly_spaced(len(options), _OPTIONS_DRAWN)
    return [np.array([options[place][metric.name] for place in shown]) for metric in metrics]


def _picture(
    run: ReportData,
    other: Metric,
    measured: Sequence[Mapping[str, float]],
    front: Sequence[Mapping[str, float]],
) -> Picture:
    pair = (other, run.primary)
    points, on_front = _points(measured, *pair), _points(front, *pair)
    x, y = (
        Scale.around([*rest, *best, *_limits(metric)])
        for rest, best, metric in zip(points, on_front, pair, strict=True)
    )
    panel = Panel(x, y)
    panel.dots(points[0], points[1], GREY, 3.5, 0.45)
    for limit in _limits(other):
        panel.line([limit, limit], y.ends, ORANGE, 1.5, stroke="--")
    for limit in _limits(run.primary):
        panel.line(x.ends, [limit, limit], ORANGE, 1.5, stroke="--")
    if len(run.plan.metrics) == 2:  # with more, the front is a surface and no line joins it
        panel.line(on_front[0].repeat(2)[:-1], on_front[1].repeat(2)[1:], BLUE, 1.25)
    panel.dots(on_front[0], on_front[1], BLUE, 6)
    corner = (
        f"{'top' if run.primary.goal == 'max' else 'bottom'} {'right' if other.goal == 'max' else 'left'}"
    )
    note = f"the best corner is {corner}"
    if len(measured) > _OPTIONS_DRAWN:
        note += f"; {_OPTIONS_DRAWN:,} of {len(measured):,} options drawn"
    across, up = (f"{metric.name} ({direction(metric)})" for metric in pair)
    return panel.picture(f"{run.primary.name} against {other.name}", across, up, note)
