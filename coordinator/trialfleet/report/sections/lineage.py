"""The lineage of an evolved repository: every candidate's score, what was kept, and why the rest was not."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trialfleet.report.data import BLUE, GREY, ReportData, ReportSection, axis_name
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale, thinned
from trialfleet.report.sections import family_tree
from trialfleet.results.text import count
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.designs.evolve.lineage import lineages, open_reviews
from trialfleet_core.protocol.evaluations import average
from trialfleet_core.protocol.outcomes import Outcome

_CANDIDATES_DRAWN = 800
_MARKS_DRAWN = 150
_REASONS_LISTED = 6
_MARKS = (family_tree.MEMBER, family_tree.REVIEW, family_tree.BEST)


def section(run: ReportData) -> ReportSection | None:
    if not (every := lineages([one for one in run.history.picks if not one.withdrawn])):
        return None
    shown = _leading(run, every)
    tree, kinds = family_tree.picture(run, shown)
    content = {
        "picture": _candidates(run, sorted(shown, key=lambda one: one.place), len(every) > 1),
        "tree": tree,
        "colours": {kind: colour for kind, colour in reversed(family_tree.COLOURS.items()) if kind in kinds},
        "lineages": len(every),
        "candidates": sum(map(len, every)),
        "reasons": reasons([line for lineage in every for line in lineage]),
        "most": _REASONS_LISTED,
    }
    return ReportSection("lineage", "Lineage", content)


def _leading(run: ReportData, every: Sequence[list[Candidate]]) -> list[Candidate]:
    """The lineage with the best kept candidate, or else with the best open review, or else the first."""
    leader = [*run.keeps, *open_reviews(run.history.picks, run.plan.metrics), every[0][0]][0]
    return next(one for one in every if one[0].lineage == leader.lineage)


def reasons(lines: Sequence[Candidate]) -> list[tuple[str, list[tuple[str, int]]]]:
    """For each decision, its reasons and their counts, commonest first."""
    counts: dict[str, Counter[str]] = {decision: Counter() for decision in (*Decision, "undecided")}
    for line in lines:
        counts[line.decision or "undecided"][line.why or "it is still to be measured or retested"] += 1
    return [(decision, own.most_common()) for decision, own in counts.items()]


def score(run: ReportData, line: Candidate) -> float:
    """The retest's mean if there is one, which is unbiased. Otherwise the first measurement, or NaN."""
    if line.decision == Decision.CRASH or line.outcome is None:
        return np.nan
    return _quantity(run, line.retested if line.retest else line.outcome)


def _quantity(run: ReportData, outcome: Outcome) -> float:
    value = outcome.metrics.get(run.primary.name)
    return np.nan if value is None else run.primary.quantity(value)


def incumbent(run: ReportData, lineage: Sequence[Candidate]) -> Numbers:
    """The incumbent's score before the first candidate and after each one."""
    first = lineage[0].replicate
    starts = [one.outcome for one in run.starts if one.replicate == first and one.outcome]
    scores = [_quantity(run, average(starts, run.plan.metrics))]
    for line in lineage:
        scores.append(score(run, line) if family_tree.kind_of(line) == family_tree.BEST else scores[-1])
    return np.array(scores)


def _candidates(run: ReportData, lineage: Sequence[Candidate], named: bool) -> Picture:
    scores, incumbents = np.array([np.nan, *(score(run, line) for line in lineage)]), incumbent(run, lineage)
    kinds = np.array(["", *map(family_tree.kind_of, lineage)])
    marked, measured = np.isin(kinds, _MARKS), np.isfinite(scores)
    scale = Scale.without_worst(
        scores[measured], run.primary.sign, keep=np.append(incumbents, scores[marked])
    )
    panel = Panel(Scale.around([0, len(lineage)], whole=True), scale, "banner")
    others = thinned(measured & ~marked, _CANDIDATES_DRAWN)
    panel.dots(others, scores[others], GREY, 4.5 if len(others) < 200 else 2.5, 0.6)
    steps = np.r_[0, thinned(kinds == family_tree.BEST, _MARKS_DRAWN), len(lineage)]
    panel.line(steps.repeat(2)[1:], incumbents[steps].repeat(2)[:-1], BLUE, 2)
    for kind in _MARKS:
        own = thinned(kinds == kind, _MARKS_DRAWN)
        panel.dots(own, scores[own], family_tree.COLOURS[kind], 7 if len(own) < 40 else 4)
    linked = np.append(others, thinned(marked, _MARKS_DRAWN))
    rows = {id(one): row for row, one in enumerate(run.table.rows)}
    panel.link(linked, scores[linked], run.links(rows[id(lineage[place - 1])] for place in linked.tolist()))
    note = f"{int(measured.sum()):,} of {count(len(lineage), 'candidate')} scored"
    if beyond := scale.count_beyond(scores):
        note += f"; {beyond:,} beyond the scale, drawn at its edge"
    title = f"Candidates of {lineage[0].arm}, replicate {lineage[0].replicate}" if named else "Candidates"
    return panel.picture(title, "candidate (0 is the starting tree)", axis_name(run.primary), note)
