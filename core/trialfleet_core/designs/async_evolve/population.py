"""The trees that proposals may start from beside the incumbent, for each value of `[evolve] parents`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from trialfleet_core.designs.async_evolve.candidates import AsyncCandidate
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Metric, objectives

_CLIMBING = 4
"""How many times likelier to be a parent an archive's member is if it gained on its own parent."""

Criterion: TypeAlias = tuple[str, str]
"""An objective or a case, as in `("case", "sort-3")`."""


@dataclass(eq=False)
class Tree:
    """A tree that was measured successfully."""

    candidate: AsyncCandidate | None
    """`None` for the starting tree."""
    option: Option
    outcome: Outcome
    """Its first measurement."""
    number: int
    ancestors: int
    """A bit for the `number` of each ancestor, and for its own. Parents have lower numbers than children."""
    parent: "Tree | None" = None
    children: int = 0
    """How many proposals have started from it."""

    @property
    def name(self) -> str | None:
        return self.candidate.name if self.candidate else None

    def descends_from(self, other: "Tree") -> bool:
        return bool(self.ancestors >> other.number & 1)


class Population:
    """This one, for `parents = "best"`, admits nothing."""

    refusal = ""
    """What to add to the reason for rejecting a tree that it does not hold."""
    takes_worse_trees = False
    """Whether it can admit a tree that is behind on everything, which no first stage may then stop."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics
        self.members: dict[Tree, str] = {}
        """Each with the reason why it is kept."""

    def offer(self, tree: Tree) -> None:
        """Admit a tree that meets every limit if it has a place, and drop the members that it displaces."""

    def discard(self, tree: Tree) -> None:
        self.members.pop(tree, None)

    def weight(self, member: Tree) -> float:
        """Its chance to be the next parent, relative to the other members."""
        return 1

    def complements(self, donor: Tree, *others: Tree) -> bool:
        """Whether a tree is better than all the others in some way that the first metric does not show."""
        return False


class ParetoPopulation(Population):
    """The trees that are the best on some case or objective, and that no other is as good as on all."""

    refusal = ", and is the best on no case or metric"

    def __init__(self, metrics: Sequence[Metric]) -> None:
        super().__init__(metrics)
        self._scores: dict[Tree, dict[Criterion, float]] = {}
        self._leads: dict[Tree, list[Criterion]] = {}

    def _scores_of(self, tree: Tree) -> dict[Criterion, float]:
        known = tree.outcome.metrics
        scores = {
            ("metric", m.name): m.score(known[m.name]) for m in objectives(self._metrics) if m.name in known
        }
        return scores | {("case", name): score for name, score in sorted(tree.outcome.case_scores.items())}

    def offer(self, tree: Tree) -> None:
        new = self._scores_of(tree)
        if not any(_covers(theirs, new) for theirs in self._scores.values()):
            others = {one: theirs for one, theirs in self._scores.items() if not _covers(new, theirs)}
            self._keep_leaders(others | {tree: new})

    def discard(self, tree: Tree) -> None:
        self._keep_leaders({one: scores for one, scores in self._scores.items() if one is not tree})

    def _keep_leaders(self, scores: Mapping[Tree, dict[Criterion, float]]) -> None:
        """A tie on a criterion goes to the tree with the best first metric, and then to the oldest."""
        leaders: dict[Criterion, Tree] = {}
        for tree in sorted(scores, key=lambda one: (-one.outcome.standing(self._metrics)[1], one.number)):
            for criterion, score in scores[tree].items():
                if criterion not in leaders or score > scores[leaders[criterion]][criterion]:
                    leaders[criterion] = tree
        self._leads = {}
        for criterion, tree in leaders.items():
            self._leads.setdefault(tree, []).append(criterion)
        self._scores = {tree: scores[tree] for tree in self._leads}
        self.members = {tree: _leading(criteria) for tree, criteria in self._leads.items()}

    def weight(self, member: Tree) -> float:
        return len(self._leads[member]) / (1 + member.children)

    def complements(self, donor: Tree, *others: Tree) -> bool:
        theirs = [self._scores_of(other) for other in others]
        return any(
            all(criterion not in one or self._scores[donor][criterion] > one[criterion] for one in theirs)
            for criterion in self._leads.get(donor, ())
        )


def _covers(ours: Mapping[Criterion, float], theirs: Mapping[Criterion, float]) -> bool:
    return all(criterion in ours and ours[criterion] >= score for criterion, score in theirs.items())


def _leading(criteria: Sequence[Criterion]) -> str:
    """No case is named, because proposers read the reason and a case's name can come from a hidden file."""
    metrics = [name for kind, name in criteria if kind == "metric"]
    cases = len(criteria) - len(metrics)
    return "it is the best on " + " and ".join(metrics + [f"{cases} case{'s' * (cases > 1)}"] * bool(cases))


class ArchivePopulation(Population):
    """The best tree in each cell of a grid, whose axes divide the range of each feature seen so far."""

    refusal = ", nor than the best of its cell"
    takes_worse_trees = True

    def __init__(self, metrics: Sequence[Metric], features: Sequence[str], cells: int) -> None:
        super().__init__(metrics)
        self._features, self._cells = features, cells
        self._offered: list[Tree] = []
        self._ranges: dict[str, tuple[float, float]] = {}
        self._best: dict[tuple[int, ...], Tree] = {}
        self._visits: Counter[tuple[int, ...]] = Counter()

    def offer(self, tree: Tree) -> None:
        values = tree.outcome.metrics
        if any(name not in values for name in self._features):
            return
        self._offered.append(tree)
        before = self._ranges
        self._ranges = {
            name: (min(seen := (values[name], *before.get(name, ()))), max(seen)) for name in self._features
        }
        if self._ranges == before:
            self._place(tree)
        else:
            self._place_all()

    def discard(self, tree: Tree) -> None:
        self._offered = [one for one in self._offered if one is not tree]
        self._place_all()

    def _place_all(self) -> None:
        self._best, self.members, self._visits = {}, {}, Counter()
        for tree in self._offered:
            self._place(tree)

    def _cell(self, tree: Tree) -> tuple[int, ...]:
        return tuple(self._part(tree.outcome.metrics[name], *self._ranges[name]) for name in self._features)

    def _place(self, tree: Tree) -> None:
        self._visits[cell := self._cell(tree)] += 1
        if held := self._best.get(cell):
            if held.outcome.standing(self._metrics) >= tree.outcome.standing(self._metrics):
                return
            del self.members[held]
        self._best[cell], self.members[tree] = tree, "it is the best of its cell"

    def _part(self, value: float, low: float, high: float) -> int:
        width = high / 2 - low / 2  # halved, since the difference of two finite numbers can overflow
        return min(int((value / 2 - low / 2) / width * self._cells), self._cells - 1) if width else 0

    def weight(self, member: Tree) -> float:
        """Most goes to members with few children in thinly visited parts, and to those that are climbing."""
        cell, parent = self._cell(member), member.parent
        visits = self._visits[cell] + sum(
            self._visits[(*cell[:axis], cell[axis] + step, *cell[axis + 1 :])]
            for axis in range(len(cell))
            for step in (-1, 1)
        )
        climbs = parent and member.outcome.standing(self._metrics) > parent.outcome.standing(self._metrics)
        return (_CLIMBING if climbs else 1) / (visits + member.children) ** 3


def population_for(plan: Plan) -> Population:
    assert plan.evolve
    if plan.evolve.parents == "archive":
        return ArchivePopulation(plan.metrics, plan.evolve.features, plan.evolve.cells)
    return ParetoPopulation(plan.metrics) if plan.evolve.parents == "pareto" else Population(plan.metrics)
