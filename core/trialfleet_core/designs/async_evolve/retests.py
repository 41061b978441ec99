"""The retest of one apparent gain, whose measurements arrive in any order."""

from dataclasses import dataclass, field

from trialfleet_core.designs.async_evolve.population import Tree
from trialfleet_core.designs.evolve import decisions
from trialfleet_core.digests import derive_seed, shuffled
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.tasks import Position, Task


@dataclass
class Challenge:
    tree: Tree
    incumbent: Tree
    _tasks: list[Task] = field(default_factory=list)
    _outcomes: dict[str, Outcome] = field(default_factory=dict)

    def next_tasks(self, plan: Plan, jobs: Jobs) -> list[Task]:
        """The measurements up to the next interim test: in pairs, each pair in a seeded order."""
        candidate = self.tree.candidate
        assert candidate
        done, position, tasks = len(self._tasks) // 2, Position("retest", 0, candidate.round), []
        for repeat in range(done, next(n for n in decisions.looks(plan.design.retests) if n > done)):
            seed = derive_seed(plan.seed, "interleave", candidate.name, repeat)
            pair = shuffled([self.tree.option, self.incumbent.option], seed)
            tasks += [jobs.evaluation(one, position, position.label(candidate.name, repeat)) for one in pair]
        self._tasks += tasks
        return tasks

    def record(self, key: str, outcome: Outcome) -> bool:
        """Return whether every measurement so far is in."""
        self._outcomes[key] = outcome
        return len(self._outcomes) == len(self._tasks)

    def outcomes_of(self, tree: Tree) -> list[Outcome]:
        return [self._outcomes[task.key] for task in self._tasks if task.args["option"] == tree.option.id]
