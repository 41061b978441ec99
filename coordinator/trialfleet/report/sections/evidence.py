"""The evidence for the verdict of one search: each control's e-value after each of its comparisons."""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np

from trialfleet.report.data import GREEN, GREY, RED, ReportData, ReportSection
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale, evenly_spaced
from trialfleet.results.text import count
from trialfleet_core.designs.asynchronous.comparisons import COMPARED_PICKS, Comparisons
from trialfleet_core.digests import Json
from trialfleet_core.stats.betting import THRESHOLD, EProcess

_POINTS = 150
_LOWEST_DRAWN = 0.1


def section(run: ReportData) -> ReportSection | None:
    verdict = run.summary["verdict"]
    rows = verdict["comparisons"]
    if not any(row["n"] for row in rows):
        return None
    paths = e_values(run)
    shows_harm = any(row["harm_e_value"] > row["e_value"] or row["decided"] == "harms" for row in rows)
    drawn = {arm: path[:, : 1 + shows_harm] for arm, path in paths.items()}
    values = np.concatenate([[1, THRESHOLD], *(path.ravel() for path in drawn.values())])
    x = Scale.around([0, *(row["n"] for row in rows)], whole=True)
    y = Scale(math.log10(max(values.min(), _LOWEST_DRAWN) / 1.3), math.log10(values.max() * 1.3), log=True)
    inheritance = run.plan.inheritance
    content = {
        "rows": rows,
        "pictures": [_picture(run, row, drawn[row["against"]], x, y) for row in rows],
        "colours": {f"threshold of {THRESHOLD:g}": GREEN} | ({"evidence of harm": RED} if shows_harm else {}),
        "shows_harm": shows_harm,
        "compared_picks": COMPARED_PICKS,
        "control_evaluations": verdict["control_evaluations"],
        "carried_over": inheritance.comparisons if inheritance else 0,
    }
    return ReportSection("evidence", "Evidence for the verdict", content)


def e_values(run: ReportData) -> dict[str, Numbers]:
    """For each control, row n has the e-values for help and for harm after n comparisons."""
    comparisons, paths = Comparisons.among(run.plan, run.history.picks), {}
    for arm in (row["against"] for row in run.summary["verdict"]["comparisons"]):
        tests = accumulate(comparisons.test(arm, run.finished).values, EProcess.after, initial=EProcess())
        paths[arm] = np.array([(test.e_value, test.mirror_e_value) for test in tests])
    return paths


def _picture(run: ReportData, row: Json, path: Numbers, x: Scale, y: Scale) -> Picture:
    panel, shown = Panel(x, y), evenly_spaced(len(path), _POINTS)
    panel.line(x.ends, [1, 1], GREY, 1)
    panel.line(x.ends, [THRESHOLD, THRESHOLD], GREEN, 1.5, stroke="--")
    for values, colour in zip(path[shown].T, (run.colours[row["against"]], RED), strict=False):
        panel.line(shown, values, colour, 2.25)
        panel.dots(shown, values, colour, 6 if len(shown) <= 40 else 3)
    state = {"helps": "memory is better", "harms": "memory is worse", None: "undecided"}[row["decided"]]
    note = f"{state} after {count(row['n'], 'comparison')}"
    picture = panel.picture(f"memory against {row['against']}", "comparisons", "e-value", note)
    threshold = float(y.place(THRESHOLD))
    ticks = [tick for tick in picture.y_ticks if abs(tick[0] - threshold) > 0.07]
    return replace(picture, y_ticks=[*ticks, (threshold, f"{THRESHOLD:g}")])
