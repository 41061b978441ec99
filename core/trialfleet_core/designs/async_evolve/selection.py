"""Measuring an async search's candidates, and deciding on them. It starts no proposal and commits nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from trialfleet_core.designs.async_evolve.candidates import AsyncCandidate
from trialfleet_core.designs.async_evolve.family import Family
from trialfleet_core.designs.async_evolve.population import Tree
from trialfleet_core.designs.async_evolve.retests import Challenge
from trialfleet_core.designs.evolve import decisions
from trialfleet_core.designs.evolve.candidates import Retest
from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.designs.evolve.feedback import first_stage, with_first_stage
from trialfleet_core.designs.evolve.lineage import incumbent_of
from trialfleet_core.designs.evolve.proposals import Proposal
from trialfleet_core.digests import Json, derive_seed
from trialfleet_core.protocol.evaluations import Evaluation, average
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.tasks import Position, Task

DRIFT_EVERY = 10
"""Machines drift, so the incumbent is measured again after so many candidates that were no gains."""

OnOutcome: TypeAlias = Callable[[Outcome], None]


class Selection:
    def __init__(self, plan: Plan, jobs: Jobs, start: Evaluation, confined: bool) -> None:
        assert start.outcome
        self._plan, self._jobs, self._confined = plan, jobs, confined
        self.family = Family(plan, start.outcome)
        self.measurements = [start.outcome]
        """The incumbent's, without its first, which was selected for being good."""
        self.history: list[Proposal] = []
        """The candidates that are decided, in that order."""
        self.since_best = 0
        self.open: dict[str, tuple[Task, OnOutcome]] = {}
        """The measurements that have no result yet, by key."""
        self.due: list[Task] = []
        """Those that no receipt has allowed yet."""
        self._changed: dict[str, AsyncCandidate] = {}
        self._proposals: dict[str, Proposal] = {}
        self._first_of_tree = {start.option.id: start}
        self._waiting: list[Tree] = []
        self._challenge: Challenge | None = None
        self._bests = self._since_measured = 0

    def inherit(self, earlier: Sequence[tuple[AsyncCandidate, Proposal]]) -> None:
        """Go on from an earlier run's candidates, which may be undecided or even unmeasured."""
        candidates, trees = [candidate for candidate, _ in earlier], list[Tree]()
        for candidate, proposal in earlier:
            self._proposals[candidate.name] = proposal
            self.family.proposed(candidate)
            if parent := self.family.named.get(candidate.parent):
                proposal.parent_outcome = parent.outcome
            if candidate.outcome and not candidate.outside:
                self._first_of_tree.setdefault(candidate.option.id, candidate)
                if candidate.outcome.status == "ok" and candidate.decision != Decision.CRASH:
                    trees.append(tree := self.family.add(candidate, candidate.outcome))
                    if candidate.retest and not candidate.best_number:
                        self.family.disprove(tree, crashed=False)
        settled = sorted((one for one in candidates if one.settled), key=lambda one: one.place)
        self.history = [self._proposals[one.name] for one in settled]
        self.since_best, self._bests = len(settled), max((one.best_number or 0 for one in settled), default=0)
        if best := incumbent_of(candidates):
            tree = self.family.incumbent = self.family.named[best.name]
            self.measurements = [
                replace(tree.outcome, metrics={**tree.outcome.metrics, **best.retested.metrics})
            ]
            self.since_best -= int(best.place)
        self._waiting = [tree for tree in trees if tree.candidate and not tree.candidate.decision]
        for candidate in (one for one in candidates if not (one.decision or one.outcome)):
            self._measure(candidate, {})
        self._next_challenge()

    @property
    def best(self) -> Outcome:
        recent = [outcome for outcome in self.measurements if outcome.status == "ok"][-decisions.RECENT :]
        return average(recent, self._plan.metrics)

    def outcomes_of(self, tree: Tree) -> list[Outcome]:
        return self.measurements if tree is self.family.incumbent else [tree.outcome]

    @property
    def retesting(self) -> bool:
        return self._challenge is not None

    def note(self, candidate: AsyncCandidate) -> None:
        """Have the next receipt record a candidate as it then is."""
        self._changed[candidate.name] = candidate

    def take_changes(self) -> tuple[Json, list[Task]]:
        """The output of the next receipt, and the measurements that it allows."""
        changed, due, self._changed, self.due = self._changed, self.due, {}, []
        retests = [task.key for task in due if task.phase == "retest"]
        return {"picks": [one.to_pick() for one in changed.values()], "retests": retests}, due

    def proposed(
        self, candidate: AsyncCandidate, proposal: Proposal, ruling: Ruling | None, focus: Sequence[str]
    ) -> None:
        """`ruling` says why it cannot be measured, if so. `focus` are the cases that it was to improve."""
        self._proposals[candidate.name], parent = proposal, self.family.named[candidate.parent]
        proposal.parent_outcome = parent.outcome
        if not ruling and (first := self._first_of_tree.get(candidate.option.id)):
            candidate.repeats, ruling = first, Ruling(Decision.REJECT, "this tree has been tried already")
        if ruling:
            self._settle(candidate, ruling)
        elif self.family.population.takes_worse_trees:
            self._measure(candidate, {})
        else:
            seed = derive_seed(self._plan.seed, "first stage", candidate.round)
            self._measure(candidate, first_stage(self._plan, self.outcomes_of(parent), seed, focus))

    def record(self, key: str, outcome: Outcome) -> None:
        self.open.pop(key)[1](outcome)
        self._next_challenge()

    def _ask(self, task: Task, on_outcome: OnOutcome) -> None:
        self.open[task.key] = task, on_outcome
        self.due.append(task)

    def _measure(self, candidate: AsyncCandidate, stage: Json) -> None:
        position = Position("evaluate", 0, candidate.round, candidate.arm)
        task = with_first_stage(self._jobs.evaluation(candidate.option, position, ["evaluate", 0]), stage)
        candidate.key, self._first_of_tree[candidate.option.id] = task.key, candidate
        self.note(candidate)
        self._ask(task, partial(self._screen, candidate))

    def _screen(self, candidate: AsyncCandidate, outcome: Outcome) -> None:
        candidate.outcome = outcome
        ruling = decisions.screen(outcome, self.measurements, self._plan.metrics)
        if ruling and outcome.status != "ok":
            return self._settle(candidate, ruling)
        tree = self.family.add(candidate, outcome)
        if ruling is None:
            return self._waiting.append(tree)
        self._settle(candidate, ruling)
        self._since_measured += 1
        if self._since_measured >= DRIFT_EVERY and self._plan.design.retests and not self.retesting:
            self._measure_incumbent(candidate)
        return None

    def _measure_incumbent(self, after: AsyncCandidate) -> None:
        position, self._since_measured = Position("retest", 0, after.round), 0
        task = self._jobs.evaluation(self.family.incumbent.option, position, position.label(after.name))
        self._ask(task, self.measurements.append)  # a new incumbent gets a new list

    def _next_challenge(self) -> None:
        """One gain is retested at a time, the best first, so the incumbent stays the same during a retest."""
        metrics = self._plan.metrics
        while self._waiting and not self._challenge:
            tree = max(self._waiting, key=lambda one: one.outcome.standing(metrics))
            self._waiting.remove(tree)
            assert tree.candidate
            if ruling := decisions.screen(tree.outcome, self.measurements, metrics):
                self._settle(tree.candidate, ruling)
            elif self._plan.design.retests:
                self._challenge = Challenge(tree, self.family.incumbent)
                self._measure_again(self._challenge)
            else:
                self._judge(tree, [tree.outcome], self.measurements[-1:])

    def _measure_again(self, challenge: Challenge) -> None:
        for task in challenge.next_tasks(self._plan, self._jobs):
            self._ask(task, partial(self._retested, challenge, task.key))

    def _retested(self, challenge: Challenge, key: str, outcome: Outcome) -> None:
        if not challenge.record(key, outcome):
            return
        ours, theirs = challenge.outcomes_of(challenge.tree), challenge.outcomes_of(challenge.incumbent)
        if self._judge(challenge.tree, ours, theirs):
            self._challenge, self._since_measured = None, 0
        else:
            self._measure_again(challenge)

    def _judge(self, tree: Tree, ours: list[Outcome], theirs: list[Outcome]) -> bool:
        """Return false if more measurements are needed."""
        metrics, bound, candidate = self._plan.metrics, self._plan.design.retests, tree.candidate
        if (ruling := decisions.retest(ours, theirs, metrics, bound, self._confined)) is None:
            return False
        assert candidate
        estimate, interval = decisions.gain(ours, theirs, metrics, bound)
        after, before = (dict(average(side, metrics).metrics) for side in (ours, theirs))
        candidate.retest = Retest(
            len(ours) if bound else 0, after, before, estimate, list(interval) if interval else None
        )
        if ruling.advances:
            self._bests += 1
            candidate.best_number, self._proposals[candidate.name].advances = self._bests, True
            self.family.incumbent, self.measurements = tree, ours
        else:
            self.measurements += theirs if bound else []
            self.family.disprove(tree, crashed=ruling.decision == Decision.CRASH)
        self._settle(candidate, ruling)
        return True

    def _settle(self, candidate: AsyncCandidate, ruling: Ruling) -> None:
        population, tree = self.family.population, self.family.named.get(candidate.name)
        if ruling.decision == Decision.REJECT and tree in population.members:
            ruling = Ruling(Decision.KEEP, f"{population.members[tree]}, so it may be a parent")
        elif ruling.decision == Decision.REJECT and tree and tree.outcome.feasible(self._plan.metrics):
            ruling = replace(ruling, why=ruling.why + population.refusal * (candidate.retest is None))
        candidate.decide(ruling)
        self.history.append(self._proposals[candidate.name])
        candidate.settled = len(self.history)
        self.since_best = 0 if ruling.advances else self.since_best + 1
        self.note(candidate)
