"""Lineages. A lineage is the candidates of one arm in one replicate."""

from collections import defaultdict
from collections.abc import Sequence

from trialfleet_core.designs.evolve.candidates import Candidate, candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.study.spec import Metric


def lineages(picks: Sequence[Evaluation]) -> list[list[Candidate]]:
    found = defaultdict(list)
    for candidate in candidates_in(picks):
        found[candidate.replicate, candidate.arm].append(candidate)
    return list(found.values())


def ancestry(candidate: Candidate, picks: Sequence[Evaluation]) -> list[Candidate]:
    """The candidates that lead from the starting tree to this one, which is the last."""
    by_name = {one.name: one for one in candidates_in(picks)}
    path = [candidate]
    while (parent := path[-1].parent) is not None:
        path.append(by_name[parent])
    return path[::-1]


def tip(lineage: Sequence[Candidate]) -> Candidate | None:
    """A lineage's present tree: the candidate that a person approved, or else the last one kept."""
    kept = [one for one in lineage if one.decision == Decision.KEEP]
    return max(kept, key=lambda one: (one.approved, one.round or 0), default=None)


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
