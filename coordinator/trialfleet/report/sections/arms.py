"""The arms compared: a leaderboard, paired differences by replicate, and the tests."""

import numpy as np

from trialfleet.report.data import GREY, ReportData, ReportSection
from trialfleet.report.panels import Panel, Picture, shape_for
from trialfleet.report.scales import Numbers, Scale, evenly_spaced
from trialfleet.results.text import count
from trialfleet_core.digests import Json

_REPLICATES_DRAWN = 300
_PAIRS_DRAWN = 6
_TIE = 1e-12


def section(run: ReportData) -> ReportSection | None:
    """An active run gets no interval and no p-value: stopping when they look good would make them false."""
    verdict, shows_tests = run.history.findings["verdict"], run.summary["verdict"] is not None
    if len(run.colours) < 2 or not verdict["arms"]:
        return None
    rows = _drawn_pairs(verdict)
    leads = [
        np.array([ranks[row["arm"]] - ranks[row["against"]] for ranks in run.scores.values()]) for row in rows
    ]
    largest = max([0.05, *(float(np.abs(some).max()) for some in leads)])
    y, shape = Scale.around(np.concatenate([[-largest / 3, largest / 3], *leads])), shape_for(len(rows))
    content = {
        "verdict": verdict,
        "shows_tests": shows_tests,
        "pictures": [
            _picture(run, row, some, y, shape) for row, some in zip(rows, leads, strict=True) if len(some) > 1
        ],
        "thinned": _REPLICATES_DRAWN if len(run.scores) > _REPLICATES_DRAWN else None,
    }
    return ReportSection("arms", "Arms compared", content)


def _drawn_pairs(verdict: Json) -> list[Json]:
    """The verdict's own comparisons, and then the best arm against each other arm."""
    own = {frozenset((row["arm"], row["against"])) for row in verdict["comparisons"]}
    leader = verdict["arms"][0]["arm"]
    others = [
        row
        for row in verdict.get("pairs", ())
        if row["arm"] == leader and {leader, row["against"]} not in own
    ]
    return [*verdict["comparisons"], *others][:_PAIRS_DRAWN]


def _picture(run: ReportData, row: Json, leads: Numbers, y: Scale, shape: str) -> Picture:
    shown = evenly_spaced(len(leads), _REPLICATES_DRAWN)
    x, drawn = np.array(list(run.scores))[shown], leads[shown]
    across = Scale.around(x, whole=True)
    panel, edges, own = Panel(across, y, shape), across.ends, run.colours[row["arm"]]
    if run.summary["verdict"] and row["interval"]:
        panel.band(edges, [row["interval"][0]] * 2, [row["interval"][1]] * 2, own)
    panel.line(edges, [0, 0], GREY, 1.5)
    panel.line(edges, [row["effect"]] * 2, own, 1.5, stroke="--")
    for side, colour in (
        (drawn > _TIE, own),
        (drawn < -_TIE, run.colours[row["against"]]),
        (abs(drawn) <= _TIE, GREY),
    ):
        panel.segments((x[side], x[side]), (0, drawn[side]), colour)
        panel.dots(x[side], drawn[side], colour, 7 if len(x) <= 30 else 4.5)
    note = f"ahead in {int((leads > _TIE).sum()):,} of {count(len(leads), 'replicate')}"
    if ties := int((abs(leads) <= _TIE).sum()):
        note += f", tied in {ties:,}"
    return panel.picture(f"{row['arm']} against {row['against']}", "replicate", "lead in mean rank", note)
