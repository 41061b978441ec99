"""Progress: each arm's best so far, and its typical pick, against the evaluations that it has made."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trialfleet.report.data import GREY, ReportData, ReportSection, axis_name
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale, evenly_spaced, quartiles
from trialfleet_core.protocol.outcomes import Outcome

_POINTS = 150
_STROKES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Curve:
    """Quartiles of the metric's `quantity`. A quartile that falls on a failure is infinite."""

    x: Numbers
    worse: Numbers
    median: Numbers
    better: Numbers


Draw = Callable[[Panel, Curve, str, int, int], None]


def of_several_lineages(run: ReportData) -> ReportSection | None:
    """With one lineage, the lineage section shows the same."""
    return section(run) if len(run.plan.arms) * run.plan.design.replicates > 1 else None


def section(run: ReportData) -> ReportSection | None:
    best, typical = best_so_far(run), typical_picks(run)
    if not any(np.isfinite(curve.median).any() for curve in best.values()):
        return None
    name, colours = axis_name(run.primary), dict.fromkeys(best, GREY) | run.colours
    pictures = _pictures("Best so far", best, colours, "evaluations made by an arm", name, _steps)
    if any(np.isfinite(curve.median).any() for curve in typical.values()):
        start = run.shown.start
        pictures += _pictures("Typical pick", typical, colours, f"round (0 is the {start})", name, _ranges)
    content = {
        "pictures": pictures,
        "colours": {arm: colours[arm] for arm in best},
        "replicates": len({one.replicate for one in run.compared}),
        "picked": bool(typical),
        "failing": not run.table.feasible[run.table.searched].all(),
    }
    return ReportSection("progress", "Progress", content)


def _score(run: ReportData, outcome: Outcome | None) -> float:
    """More is better. What failed or broke a limit is worse than any number."""
    if outcome and outcome.feasible(run.plan.metrics):
        return run.primary.score(outcome.metrics[run.primary.name])
    return -np.inf


def _curve(run: ReportData, x: Sequence[int], scores: Sequence[Sequence[float] | Numbers]) -> Curve:
    return Curve(
        np.array(x, dtype=np.float64), *(run.primary.sign * np.array([quartiles(some) for some in scores]).T)
    )


def best_so_far(run: ReportData) -> dict[str, Curve]:
    """Each arm's curve from the end of the shared sample, or the sample's if no arm has picked yet."""
    scores_by_arm: dict[str | None, dict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    for one in run.compared:
        scores_by_arm[one.arm][one.replicate].append(_score(run, run.history.design.credited(one)))
    samples = scores_by_arm.pop(None, {})
    if not scores_by_arm:
        return {"sample": _running_best(run, list(samples.values()), 1)} if samples else {}
    start = max(map(len, samples.values()), default=0)
    sample_best = {replicate: max(scores) for replicate, scores in samples.items()}
    return {
        arm: _running_best(
            run,
            [[sample_best.get(replicate, -np.inf), *own] for replicate, own in scores_by_arm[arm].items()],
            start,
        )
        for arm in run.colours
        if arm in scores_by_arm
    }


def _running_best(run: ReportData, replicates: Sequence[Sequence[float]], start: int) -> Curve:
    """Each point is over the replicates that have reached it."""
    bests = [np.maximum.accumulate(scores) for scores in replicates]
    places = evenly_spaced(max(map(len, bests)), _POINTS).tolist()
    reached = [[best[place] for best in bests if place < len(best)] for place in places]
    return _curve(run, [start + place for place in places], reached)


def typical_picks(run: ReportData) -> dict[str, Curve]:
    rounds: dict[str | None, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for one in run.compared:
        rounds[one.arm][one.round or 0].append(_score(run, one.outcome))
    curves = {}
    for arm in (arm for arm in run.colours if arm in rounds):
        own = sorted((rounds[None] | rounds[arm]).items())
        shown = [own[place] for place in evenly_spaced(len(own), _POINTS)]
        curves[arm] = _curve(run, [round for round, _ in shown], [scores for _, scores in shown])
    return curves


def _pictures(
    title: str, curves: dict[str, Curve], colours: dict[str, str], across: str, up: str, draw: Draw
) -> list[Picture]:
    """Many arms get a picture each, on the same scales, since their bands would hide one another."""
    x = Scale.around(np.concatenate([curve.x for curve in curves.values()]), whole=True)
    y = Scale.around(np.concatenate([(c.worse, c.median, c.better) for c in curves.values()], axis=None))
    together = len(curves) <= len(_STROKES)
    groups = {title: list(curves)} if together else {f"{title}: {arm}": [arm] for arm in curves}
    pictures = []
    for name, arms in groups.items():
        panel = Panel(x, y, "box" if together else "square")
        for place, arm in enumerate(arms):
            draw(panel, curves[arm], colours[arm], place, len(arms))
        pictures.append(panel.picture(name, across, up))
    return pictures


def _steps(panel: Panel, curve: Curve, colour: str, place: int, among: int) -> None:
    """Each further line has shorter dashes, so that all are visible where arms tie."""
    x = curve.x.repeat(2)[1:]
    worse, median, better = (row.repeat(2)[:-1] for row in (curve.worse, curve.median, curve.better))
    panel.band(x, np.nan_to_num(worse), better, colour, 0.16 if among == 1 else 0.11)
    panel.line(x, median, colour, 2.25, stroke=_STROKES[place])
    panel.dots(curve.x[-1:], curve.median[-1:], colour, 6)


def _ranges(panel: Panel, curve: Curve, colour: str, place: int, among: int) -> None:
    """Arms are shifted sideways within a round, so that their bars do not overlap."""
    x, few = curve.x + (place - (among - 1) / 2) * min(0.15, np.ptp(curve.x) / 45), len(curve.x) <= 20
    panel.segments((x, x), (np.nan_to_num(curve.worse), curve.better), colour, 4 if few else 1)
    panel.line(x, curve.median, colour, 1.75)
    panel.dots(x, curve.median, colour, 6.5 if few else 3)
