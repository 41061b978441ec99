"""The family tree of an evolved repository: which candidate was built on which, and what led to the best."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from trialfleet.report.data import BLUE, GREEN, GREY, ORANGE, PINK, RED, ReportData
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale
from trialfleet.results.text import count
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.decisions import Decision

_CANDIDATES_DRAWN = 250
BEST, MEMBER, REVIEW, OTHER, FAILED, MERGED = (
    "became the best",
    "kept as a parent",
    "for review",
    "other candidates",
    "crashed or invalid",
    "line from the second parent of a merge",
)
COLOURS = {OTHER: GREY, FAILED: RED, MEMBER: GREEN, REVIEW: ORANGE, BEST: BLUE, MERGED: PINK}

Place = tuple[float, float]


def kind_of(candidate: Candidate) -> str:
    if candidate.decision == Decision.KEEP:
        return BEST if candidate.precedence else MEMBER
    return {Decision.REVIEW: REVIEW, Decision.CRASH: FAILED, Decision.INVALID: FAILED}.get(
        candidate.decision or Decision.REJECT, OTHER
    )


def picture(run: ReportData, lineage: Sequence[Candidate]) -> tuple[Picture, set[str]]:
    """The picture, and the keys of `COLOURS` that it uses."""
    path = {one.name for one in run.keeps}
    chosen = _chosen(lineage, path)
    places, drawn = layout(chosen), chosen[-_CANDIDATES_DRAWN:]
    x, y = np.array([places[drawn[0].parent], *(places[one.name] for one in drawn)]).T
    panel = Panel(Scale.around(x, whole=True), Scale.around(y), "banner")

    def edges(pairs: Iterable[tuple[str | None, str]], colour: str, width: float, alpha: float) -> None:
        if curves := [_curve(places[parent], places[child]) for parent, child in pairs]:
            panel.lines(curves, colour, width, alpha)

    merges = [(one.second_parent, one.name) for one in drawn if one.second_parent]
    edges(((one.parent, one.name) for one in drawn if one.name not in path), GREY, 1, 0.4)
    edges((pair for pair in merges if pair[1] not in path), PINK, 1, 0.4)
    edges((pair for pair in merges if pair[1] in path), PINK, 2, 0.9)
    edges(((one.parent, one.name) for one in drawn if one.name in path), BLUE, 2.25, 0.9)
    size = 6 if len(drawn) <= 60 else 4
    for kind, colour in COLOURS.items():
        if own := [places[one.name] for one in drawn if kind_of(one) == kind]:
            across, up = np.array(own).T
            panel.dots(across, up, colour, size * (0.65 if kind in (OTHER, FAILED) else 1))
    if drawn[0].parent is None:
        panel.outlines(x[:1], y[:1], GREY, 9, "s")
    rows = {id(one): row for row, one in enumerate(run.table.rows)}
    panel.link(x[1:], y[1:], run.links(rows[id(one)] for one in drawn))
    note = count(len(lineage), "candidate") + f", of which {len(drawn):,} are drawn" * (
        len(drawn) < len(lineage)
    )
    tree = panel.picture("Family tree", "generation (0 is the starting tree)", "", note)
    return replace(tree, y_ticks=[]), {*map(kind_of, drawn), *[MERGED] * bool(merges)}


def _chosen(lineage: Sequence[Candidate], path: set[str]) -> list[Candidate]:
    """The best tree's ancestry, then what was kept and then the latest, each only with all its ancestors."""
    named, chosen = {one.name: one for one in lineage}, set[str]()
    ranked = sorted(
        lineage, key=lambda one: (one.name not in path, kind_of(one) in (OTHER, FAILED), -one.place)
    )
    for candidate in ranked:
        missing = [candidate.name] if len(chosen) < _CANDIDATES_DRAWN else []
        while missing:
            if (name := missing.pop()) not in chosen:
                chosen.add(name)
                missing += named[name].parents
    return [one for one in lineage if one.name in chosen]


def layout(candidates: Sequence[Candidate]) -> dict[str | None, Place]:
    """Each one's generation and height. A tree is in the middle of the rows of those that descend from it.

    Parents must come before their children. `None` is the starting tree.
    """
    generation: dict[str | None, int] = {None: 0}
    for one in candidates:
        generation[one.name] = 1 + max((generation[name] for name in one.parents), default=0)
    rows: dict[str | None, int] = defaultdict(int)
    for one in reversed(candidates):
        rows[one.name] = rows[one.name] or 1
        rows[one.parent] += rows[one.name]
    free: dict[str | None, int] = {None: 0}
    places: dict[str | None, Place] = {None: (0, -rows[None] / 2)}
    for one in candidates:
        free[one.name] = first = free[one.parent]
        free[one.parent] += rows[one.name]
        places[one.name] = generation[one.name], -(first + rows[one.name] / 2)
    return places


def _curve(start: Place, end: Place) -> tuple[Numbers, Numbers]:
    """It leaves and arrives level, so that the edges of one parent are seen to belong together."""
    along = np.linspace(0, 1, 9)
    return start[0] + (end[0] - start[0]) * along, start[1] + (end[1] - start[1]) * along**2 * (3 - 2 * along)
