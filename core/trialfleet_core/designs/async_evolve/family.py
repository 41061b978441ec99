"""The measured trees and their descent, and the choice of the parents of the next proposal."""

from bisect import bisect
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

from trialfleet_core.designs.async_evolve.candidates import AsyncCandidate
from trialfleet_core.designs.async_evolve.population import Tree, population_for
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.trees import START

MAX_DONORS = 50
"""Only so many of the latest gains are considered for a merge."""
STALLED_AFTER = 6
"""After so many children of the incumbent, half of the proposals start from other members."""
MOST_EXPLORING = 0.9
_SEEDS = 2**31


@dataclass(frozen=True)
class Merge:
    donor: Tree
    base: Tree
    """The latest ancestor that the donor shares with the tree that it is merged into."""


class Family:
    def __init__(self, plan: Plan, start: Outcome) -> None:
        self._metrics, self.population = plan.metrics, population_for(plan)
        self._trees = [Tree(None, START, start, number=0, ancestors=1)]
        self.named: dict[str | None, Tree] = {None: self._trees[0]}
        self.incumbent = self._trees[0]
        self._donors: list[Tree] = []
        self._merged: set[str] = set()
        """The names of the trees that have been the second parent of a proposal."""
        self._fruitless_merges = self._since_merge = 0
        if start.feasible(plan.metrics):
            self.population.offer(self.incumbent)

    def _value(self, tree: Tree) -> float:
        return tree.outcome.standing(self._metrics)[1]

    def proposed(self, candidate: AsyncCandidate) -> None:
        if parent := self.named.get(candidate.parent):
            parent.children += 1
        self._since_merge += 1
        if candidate.second_parent:
            self._merged.add(candidate.second_parent)
            self._since_merge, self._fruitless_merges = 0, self._fruitless_merges + 1

    def add(self, candidate: AsyncCandidate, outcome: Outcome) -> Tree:
        """Take a candidate that was measured successfully."""
        parents = [self.named[name] for name in candidate.parents if name in self.named] or self._trees[:1]
        tree = Tree(
            candidate, candidate.option, outcome, len(self._trees), 1 << len(self._trees) | 1, parents[0]
        )
        for parent in parents:
            tree.ancestors |= parent.ancestors
        self._trees.append(tree)
        self.named[candidate.name] = tree
        if outcome.feasible(self._metrics):
            self.population.offer(tree)
            gains = all(self._value(tree) > self._value(parent) for parent in parents)
            if gains or self.population.complements(tree, *parents):
                self._donors = [*self._donors[1 - MAX_DONORS :], tree]
            if gains and candidate.second_parent:
                self._fruitless_merges = 0
        return tree

    def disprove(self, tree: Tree, crashed: bool) -> None:
        """A retest has shown that a tree is unreliable, or no better than the incumbent."""
        if crashed:
            self.population.discard(tree)
        if crashed or tree.descends_from(self.incumbent):
            self._donors = [one for one in self._donors if one is not tree]

    def next_merge(self) -> Merge | None:
        """The largest gain that the incumbent lacks, if a merge is due.

        After each merge that gained nothing, one more ordinary proposal is made before the next merge.
        """
        if self._since_merge < self._fruitless_merges:
            return None
        best, merges = self.incumbent, []
        for donor in self._donors:
            related = best.descends_from(donor) or donor.descends_from(best)
            if related or donor.name in self._merged or not (donor.candidate and donor.candidate.decision):
                continue
            base = self._trees[(donor.ancestors & best.ancestors).bit_length() - 1]
            if self._value(donor) > self._value(base) or self.population.complements(donor, base, best):
                merges.append(Merge(donor, base))
        return max(merges, key=lambda one: self._value(one.donor) - self._value(one.base), default=None)

    def next_parent(self, in_use: Collection[Tree], seed: int) -> Tree:
        """The incumbent, or else a member that no running proposal starts from.

        The more of the incumbent's children have failed to replace it, the likelier is another member.
        """
        free = [one for one in self.population.members if one is not self.incumbent and one not in in_use]
        exploring = min(1 - 1 / (1 + (self.incumbent.children / STALLED_AFTER) ** 2), MOST_EXPLORING)
        if not free or seed >= exploring * _SEEDS:
            return self.incumbent
        share = seed / (exploring * _SEEDS)
        bounds = list(accumulate(map(self.population.weight, free)))
        return free[bisect(bounds, share * bounds[-1], hi=len(free) - 1)]
