"""Which trees a lineage went through, read from its candidates' lines."""

from collections import defaultdict
from collections.abc import Sequence

from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.spec import Metric


def lineages(lines: Sequence[Evaluation]) -> list[list[Evaluation]]:
    """The candidates of each arm of each replicate."""
    found = defaultdict(list)
    for line in lines:
        if "candidate" in line.extra:
            found[line.replicate, line.arm].append(line)
    return list(found.values())


def ancestry(line: Evaluation, lineage: Sequence[Evaluation]) -> list[Evaluation]:
    """The candidates that lead from the starting tree to this one, which is the last."""
    by_name = {one.extra["candidate"]: one for one in lineage if "candidate" in one.extra}
    path = [line]
    while (parent := path[-1].extra["parent"]) is not None:
        path.append(by_name[parent])
    return path[::-1]


def tip(lineage: Sequence[Evaluation]) -> Evaluation | None:
    """Where a lineage stands: at a candidate that a person approved, or else at its last keep."""
    kept = [line for line in lineage if line.extra["decision"] == Decision.KEEP]
    return max(kept, key=lambda line: (line.extra.get("approved", False), line.round or 0), default=None)


def retested(line: Evaluation) -> Outcome:
    """The mean of a candidate's retest, which luck flatters less than its first measurement."""
    return Outcome("ok", line.extra["retest"]["metrics"])


def tips(lines: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[Evaluation]:
    """The tip of each lineage that has left the starting tree, best first."""
    found = [line for lineage in lineages(lines) if (line := tip(lineage))]
    return sorted(found, key=lambda line: retested(line).standing(metrics), reverse=True)


def open_reviews(lines: Sequence[Evaluation], metrics: Sequence[Metric]) -> list[Evaluation]:
    """Reviews that no keep of their lineage has outdone, best first."""

    def value(line: Evaluation) -> float:
        return retested(line).standing(metrics)[1]

    found = [
        line
        for lineage in lineages(lines)
        for line in lineage
        if line.extra["decision"] == Decision.REVIEW
        and ((kept := tip(lineage)) is None or value(line) > value(kept))
    ]
    return sorted(found, key=value, reverse=True)
