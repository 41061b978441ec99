"""Several runs side by side."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from trialfleet.report.data import BLUE, FURTHER, ORANGE, ReportData, axis_name
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale
from trialfleet.report.sections.search import draw_best
from trialfleet.results.comparison import compare_runs, comparison_rows, search_of

MAX_COMPARED = 8


def compared(runs: Sequence[ReportData]) -> dict[str, object]:
    """What the template shows. Runs share a picture if they have the same first metric and goal."""
    colours = dict(zip((run.history.row.id for run in runs), cycle((BLUE, ORANGE, *FURTHER))))
    curves: dict[str, dict[str, Numbers]] = defaultdict(dict)
    for run in runs:
        if np.isfinite(best := _best_so_far(run)).any():
            curves[axis_name(run.primary)][run.history.row.id] = best
    settings = [
        dict(run.shown.settings()) | {k: ", ".join(v) for k, v in run.shown.roles().items()} for run in runs
    ]
    labels = dict.fromkeys(label for own in settings for label in own)
    return {
        "colours": colours,
        "pictures": [_picture(name, own, colours) for name, own in curves.items()],
        "rows": comparison_rows(compare_runs([run.history for run in runs]))[1:],
        "settings": [[label, *(own.get(label, "") for own in settings)] for label in labels],
    }


def _best_so_far(run: ReportData) -> Numbers:
    search, design = search_of(run.history), run.history.design
    contenders = set(map(id, design.contenders(search)))
    outcomes = (design.credited(one) if id(one) in contenders else None for one in search)
    standings = (one.standing(run.plan.metrics) if one else (0, 0.0) for one in outcomes)
    scores = np.array([score if grade == 2 else np.nan for grade, score in standings], np.float64)
    return run.primary.sign * np.fmax.accumulate(scores)


def _picture(name: str, curves: dict[str, Numbers], colours: dict[str, str]) -> Picture:
    x = Scale.around([1, max(map(len, curves.values()))], whole=True)
    # A run's first results are often far worse than the rest, and would flatten the lines.
    y = Scale.around(np.concatenate([best[len(best) // 10 :] for best in curves.values()]))
    panel = Panel(x, y, "banner")
    # A run that inherits from another begins with the same line, and dashes let both be seen.
    for (run, best), stroke in zip(curves.items(), cycle(("-", "--", ":", "-."))):
        draw_best(panel, best, colours[run], stroke)
        panel.dots([len(best)], best[-1:], colours[run], 7)
    return panel.picture("Best so far", "evaluations", name)
