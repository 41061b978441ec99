"""The changes to an evolved repository that were kept, or await review, each with its evidence and diff."""

from collections.abc import Sequence
from dataclasses import dataclass

from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.text import clipped
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.lineage import open_reviews

_KEEPS_SHOWN, _REVIEWS_SHOWN = 30, 10
_DIFF_LINES, _MEAN_LINE, _LINE_CHARACTERS = 120, 50, 400
_KINDS = {"+": "added", "-": "removed", "@": "hunk"}


@dataclass(frozen=True)
class Diff:
    lines: list[tuple[str, str]]
    """The kind and text of the first lines."""
    added: int
    removed: int
    left_out: int


def section(run: ReportData) -> ReportSection | None:
    keeps, reviews = run.keeps, open_reviews(run.history.picks, run.plan.metrics)
    if not keeps and not reviews:
        return None
    content = {
        "keeps": _with_diffs(run, _largest(keeps, _KEEPS_SHOWN)),
        "reviews": _with_diffs(run, _largest(reviews, _REVIEWS_SHOWN)),
        "in_review": len(reviews),
    }
    return ReportSection("changes", "Changes", content)


def _largest(lines: Sequence[Candidate], most: int) -> list[Candidate]:
    """Those that gained most, in the order in which they were made."""
    chosen = sorted(lines, key=lambda line: -((line.retest and line.retest.gain) or 0))[:most]
    return sorted(chosen, key=lambda line: (line.lineage, line.place))


def _with_diffs(run: ReportData, lines: Sequence[Candidate]) -> list[tuple[Candidate, Diff]]:
    return [(line, read_diff(run.history.payload(line.patch or "").decode())) for line in lines]


def read_diff(patch: str, most_lines: int = _DIFF_LINES) -> Diff:
    """Headers are found by position, because a removed SQL comment also begins with three dashes."""
    lines: list[tuple[str, str]] = []
    counts, room, heading = (
        dict.fromkeys(("file", "same", *_KINDS.values()), 0),
        most_lines * _MEAN_LINE,
        True,
    )
    for text in patch.removesuffix("\n").split("\n"):
        heading = text.startswith("diff ") or (heading and not text.startswith("@@"))
        counts[kind := "file" if heading else _KINDS.get(text[:1], "same")] += 1
        if room > 0 and len(lines) < most_lines:
            lines.append((kind, clipped(text, _LINE_CHARACTERS)))
            room -= len(lines[-1][1])
    return Diff(lines, counts["added"], counts["removed"], sum(counts.values()) - len(lines))
