"""Lineages. A lineage is the candidates of one arm in one replicate, or all those of an async search."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from trialfleet_core.designs.evolve.candidates import Candidate, candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.study.spec import Metric


def lineages(picks: Sequence[Evaluation]) -> list[list[Candidate]]:
    found = defaultdict(list)
    for candidate in candidates_in(picks):
        found[candidate.lineage].append(candidate)
    return list(found.values())


def ancestry(candidate: Candidate, picks: Sequence[Evaluation]) -> list[Candidate]:
    """The candidates that lead from the starting tree to this one, each after its parents."""
    wanted, found = {candidate.name}, []
    for one in reversed(candidates_in(picks)):
        if one.name in wanted:
            wanted.update(one.parents)
            found.append(one)
    return found[::-1]


def tip(lineage: Sequence[Candidate]) -> Candidate | None:
    """A lineage's present tree: the candidate that a person approved, or else the last one kept."""
    return _foremost(one for one in lineage if one.decision == Decision.KEEP)


def incumbent_of(lineage: Sequence[Candidate]) -> Candidate | None:
    """Of an async search, the tree that it builds on. Unlike the tip, it may still await review."""
    return _foremost(one for one in lineage if one.decision in (Decision.KEEP, Decision.REVIEW))


def _foremost(candidates: Iterable[Candidate]) -> Candidate | None:
    return max(
        (one for one in candidates if one.precedence), key=lambda one: one.precedence or (), default=None
    )


def tips(picks: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[Candidate]:
    """The tip of each lineage that has kept a candidate, best first."""
    found = [one for lineage in lineages(picks) if (one := tip(lineage))]
    return sorted(found, key=lambda one: one.retested.standing(metrics), reverse=True)


def open_reviews(picks: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[Candidate]:
    """The candidates that await review and are better than their lineage's tip, best first."""

    def value(candidate: Candidate) -> float:
        return candidate.retested.standing(metrics)[1]

    found = [
        one
        for lineage in lineages(picks)
        for one in lineage
        if one.decision == Decision.REVIEW and ((kept := tip(lineage)) is None or value(one) > value(kept))
    ]
    return sorted(found, key=value, reverse=True)
