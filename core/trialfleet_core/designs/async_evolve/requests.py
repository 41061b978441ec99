"""What each proposal starts from, and what makes it differ from those that run beside it."""

from collections.abc import Callable, Mapping, Sequence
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
    """Among the cases on which the parent does badly, where 0 is the worst."""
    examples: Sequence[int] = ()
    """Among the experiments of the history, where 0 is the best."""
    merge: Merge | None = None

    @classmethod
    def beside(
        cls, siblings: Sequence["Assignment"], parent: Tree, seed: int, experiments: int
    ) -> "Assignment":
        """With the cases and examples that the fewest siblings with this parent have."""
        alike, weak = (
            [one for one in siblings if one.parent is parent],
            len(_weak(parent.outcome.case_scores)),
        )

        def least_used(count: int, among: int, of: Callable[[Assignment], Sequence[int]]) -> list[int]:
            ranks = sorted(
                shuffled(range(among), seed), key=lambda rank: sum(rank in of(one) for one in alike)
            )
            return sorted(ranks[:count])

        focus = least_used(min(1 + weak // 8, MAX_FOCUS), weak, lambda one: one.focus)
        count = 1 if experiments < EXAMPLES_AMONG else EXAMPLES
        return cls(
            parent, seed, focus, least_used(count, min(experiments, EXAMPLES_AMONG), lambda one: one.examples)
        )

    def cases(self, scores: Mapping[str, float]) -> list[str]:
        weak = _weak(scores)
        return list(dict.fromkeys(weak[rank % len(weak)] for rank in self.focus)) if weak else []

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


def _weak(scores: Mapping[str, float]) -> list[str]:
    """The cases below the highest score, or all of them if they tie, beginning with the worst."""
    top, ranked = max(scores.values(), default=0), sorted(scores, key=lambda name: (scores[name], name))
    return [name for name in ranked if scores[name] < top] or ranked


def _hypothesis(tree: Tree) -> str | None:
    return _short(tree.candidate.hypothesis) if tree.candidate else None


def _short(hypothesis: str) -> str:
    return clipped(hypothesis, MAX_HYPOTHESIS)
