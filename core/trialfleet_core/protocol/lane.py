"""Lanes, and the steps that their generators yield.

A lane is a sequence of phases that follow one another: a replicate's, or the run's own. Lanes advance
independently, and their receipts interleave in the run's one chain.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.receipts import Entry
from trialfleet_core.protocol.tasks import Result, Task

T = TypeVar("T")


@dataclass(frozen=True)
class Work:
    """Wait until each task has a result. `payloads` are blobs that the tasks need."""

    tasks: Sequence[Task]
    payloads: Mapping[str, bytes]
    picks: Sequence[str] = ()
    """The task key of each pick that this measures, for the progress count."""


@dataclass(frozen=True)
class Commit:
    """Wait until this entry is in the ledger."""

    entry: Entry
    payloads: Mapping[str, bytes]


@dataclass(frozen=True)
class Fork:
    """Run the replicates independently of each other, and wait until all have ended."""

    replicates: Sequence["Steps[Any]"]


Steps: TypeAlias = Generator[Work | Commit | Fork, Any, T]
Picks: TypeAlias = list[tuple[Evaluation, Task]]


@dataclass
class Lane:
    replicate: int | None
    after: list[str]
    """The outputs of the phases that the next one follows."""
    second_look: bool = False
    """Whether any outcome was reused from a run that gave a verdict."""
    _kept: dict[str, bytes] = field(default_factory=dict)

    def keep(self, payload: bytes) -> str:
        """Record a payload with the phase that is under way, and return its digest."""
        self._kept[name := digest(payload)] = payload
        return name

    def work(self, tasks: Sequence[Task], picks: Sequence[str] = ()) -> Steps[list[Result]]:
        self._kept |= {task.job.digest: task.job.payload for task in tasks}
        results: list[Result] = yield Work(tasks, self._kept, picks)
        return results

    def commit(
        self,
        phase: str,
        round: int | None,
        output: Json,
        tasks: Sequence[Task] = (),
        results: Sequence[Result] = (),
    ) -> Steps[None]:
        """End a phase with a receipt that binds its tasks, their results and what it concluded."""
        kept, self._kept = self._kept, {}
        listed = [[task.job.digest, task.label, task.args] for task in tasks]
        given = encode({"after": self.after, "tasks": listed, "payloads": sorted(kept)})
        made = encode({**output, "results": [result.bound for result in results]})
        entry = Entry(phase, self.replicate, round, digest(given), digest(made))
        self.after = [entry.output]
        yield Commit(entry, {**kept, entry.input: given, entry.output: made})

    def phase(self, phase: str, round: int | None, tasks: Sequence[Task]) -> Steps[list[Json]]:
        """Do the tasks, commit their results, and return their values."""
        results = yield from self.work(tasks)
        yield from self.commit(phase, round, {}, tasks, results)
        return [result.value for result in results]

    def measure(
        self, phase: str, round: int | None, picks: Picks, order: Callable[[list[Task]], list[Task]] = list
    ) -> Steps[list[Evaluation]]:
        """Measure picks that an earlier receipt holds, sending their tasks in `order`."""
        tasks = order(list({task.key: task for _, task in picks}.values()))
        results = yield from self.work(tasks, [one.key for one, _ in picks if one.is_pick])
        yield from self.commit(phase, round, {}, tasks, results)
        self.second_look |= any(result.second_look for result in results)
        outcomes = {result.key: Outcome.from_json(result.value) for result in results}
        for evaluation, _ in picks:
            evaluation.outcome = outcomes[evaluation.key]
        return [evaluation for evaluation, _ in picks]


def picks_output(picks: Picks, phase: str) -> Json:
    """The output of a phase that allows `picks` to be measured in `phase`."""
    return {"for": phase, "picks": [evaluation.to_pick() for evaluation, _ in picks]}
