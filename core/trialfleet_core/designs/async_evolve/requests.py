"""What each proposal starts from, and what makes it differ from those that run beside it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trialfleet_core.designs.async_evolve.family import Merge
from trialfleet_core.designs.async_evolve.population import Tree
from trialfleet_core.digests import Json, shuffled
from trialfleet_core.protocol.cases import clipped
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.spec import Metric

MAX_SIBLINGS = 16
MAX_HYPOTHESIS = 400
MAX_FOCUS = 3
FOLLOW_UPS = 8
"""So many children of a tree are pointed to the cases that it improved."""
EXAMPLES, EXAMPLES_AMONG = 2, 10
"""A proposer is pointed to so many of the best so many experiments in its history."""


@dataclass(frozen=True)
class Assignment:
    """All of a request but its feedback, which is the one thing in which the arms of a comparison differ.

    Cases and examples are given as ranks. Each arm applies them to the outcomes that it is shown, so they
    tell a control nothing more.
    """

    parent: Tree
    seed: int
    focus: Sequence[int] = ()
    """Among the parent's cases, where 0 is the worst."""
    examples: Sequence[int] = ()
    """Among the experiments of the history, where 0 is the best."""
    merge: Merge | None = None

    @classmethod
    def beside(
        cls, siblings: Sequence["Assignment"], parent: Tree, seed: int, experiments: int
    ) -> "Assignment":
        """With the cases and examples that the fewest siblings with this parent have."""
        alike, scores = [one for one in siblings if one.parent is parent], parent.outcome.case_scores
        ranked, before = _worst_first(scores), parent.parent.outcome.case_scores if parent.parent else {}
        ranks, top = shuffled(range(len(ranked)), seed), max(scores.values(), default=0)
        # A case that the parent improved is the likeliest to improve further, until several have tried.
        rising = [rank for rank in ranks if scores[ranked[rank]] > before.get(ranked[rank], math.inf)]
        weak = [rank for rank in ranks if scores[ranked[rank]] < top] or ranks
        wanted = rising if rising and parent.children < FOLLOW_UPS else weak
        focus = _least_used(wanted, [one.focus for one in alike])[: min(1 + len(wanted) // 8, MAX_FOCUS)]
        best = shuffled(range(min(experiments, EXAMPLES_AMONG)), seed)
        examples = _least_used(best, [one.examples for one in alike])
        return cls(
            parent, seed, sorted(focus), sorted(examples[: 1 if len(best) < EXAMPLES_AMONG else EXAMPLES])
        )

    def cases(self, scores: Mapping[str, float]) -> list[str]:
        ranked = _worst_first(scores)
        return list(dict.fromkeys(ranked[rank % len(ranked)] for rank in self.focus)) if ranked else []

    def briefing(
        self, feedback: Json, siblings: Sequence[tuple["Assignment", str | None]], metrics: Sequence[Metric]
    ) -> Json:
        """Each sibling comes with its hypothesis, or with `None` while its proposer is still at work."""
        shown = feedback.get("cases", {}).items()
        scores = {name: case["score"] for name, case in shown if case.get("score") is not None}
        measured = [one for one in feedback["history"] if one["status"] == "ok" and one["metrics"]]
        measured.sort(key=lambda one: Outcome("ok", one["metrics"]).standing(metrics), reverse=True)
        examples = [measured[rank] for rank in self.examples if rank < len(measured)]
        told: Json = {
            "parent": _hypothesis(self.parent),
            "focus": self.cases(scores),
            "examples": [
                {"hypothesis": _short(one["hypothesis"]), "metrics": one["metrics"]} for one in examples
            ],
            "siblings": [
                {
                    "hypothesis": hypothesis and _short(hypothesis),
                    "parent": _hypothesis(one.parent),
                    "focus": one.cases(scores) if one.parent is self.parent else [],
                }
                for one, hypothesis in siblings[-MAX_SIBLINGS:]
            ],
        }
        if self.merge:
            donor = self.merge.donor
            told["second_parent"] = {"hypothesis": _hypothesis(donor), "metrics": donor.outcome.metrics}
        return feedback | told


def _least_used(ranks: Sequence[int], used: Sequence[Sequence[int]]) -> list[int]:
    return sorted(ranks, key=lambda rank: sum(rank in one for one in used))


def _worst_first(scores: Mapping[str, float]) -> list[str]:
    """The cases that may yet improve. If no score is above 1, then 1 is taken to be perfect."""
    perfect = 1 if max(scores.values(), default=0) <= 1 else math.inf
    return sorted((name for name in scores if scores[name] < perfect), key=lambda name: (scores[name], name))


def _hypothesis(tree: Tree) -> str | None:
    return _short(tree.candidate.hypothesis) if tree.candidate else None


def _short(hypothesis: str) -> str:
    return clipped(hypothesis, MAX_HYPOTHESIS)
