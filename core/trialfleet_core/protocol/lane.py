"""Lanes, and the steps that their generators yield.

A lane is a sequence of phases that follow one another: a replicate's, or the run's own. Lanes advance
independently, and their receipts interleave in the run's one chain.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.receipts import Entry
from trialfleet_core.protocol.tasks import Result, Task

T = TypeVar("T")

TELL = "tell"
"""The phase of a receipt that records a `Sheet`."""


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


@dataclass(frozen=True)
class Start:
    """Start tasks without waiting for them. `NextEvent` gives their results."""

    tasks: Sequence[Task]
    queued: bool = False
    """Whether they are picks that wait their turn, so that at most `Schedule.window` are sent at once."""


@dataclass(frozen=True)
class Schedule:
    """What the coordinator wants of a lane that starts its own tasks, which knows nothing else of time.

    A lane that acts on one must record it in its next receipt, under "schedule", so that it can be rebuilt.
    """

    open_picks: int = 1
    """Make a decision whenever fewer picks than this are without an outcome."""
    batch: int = 1
    """The fewest picks that are worth a decision."""
    window: int | None = 1
    """The most evaluations that are sent at once. With 1, the run's result must not depend on timing."""
    lockstep: bool = False
    """Evaluations take much less time than a decision, so wait for all of them before the next one."""
    stop: str | None = None
    """Why no more picks are to be made, if the cause is the clock or a user."""
    running: bool = False
    """Whether any task is running. It is only set after a `Drain`."""

    def to_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if value != getattr(Schedule, name)}


@dataclass(frozen=True)
class NextEvent:
    """Wait for the result of any started task or, once all results have been taken, for a `Schedule`.

    The lane's next receipt must list the results that it took, under "arrived", in order, each by its number
    among the started tasks. When the run is rebuilt, the events are read from there.
    """

    progress: Callable[[], Json]
    """Gives how far the lane has come, for display. It has at least the count of "evaluations"."""
    takes_sheets: bool = False
    """Whether the event may also be a `Sheet`."""


@dataclass(frozen=True)
class Sheet:
    """What a person has told. The lane's next step must be a `tell` receipt with these under "rows"."""

    rows: Sequence[Json]


@dataclass(frozen=True)
class NextSheet:
    """In the run's own lane, wait for a `Sheet`. `tasks` are the measurements that it is hoped to answer."""

    tasks: Sequence[Task]
    progress: Callable[[], Json]


@dataclass(frozen=True)
class Withdraw:
    """These started tasks will have no result, because a sheet has answered them."""

    keys: Sequence[str]


@dataclass(frozen=True)
class Drain:
    """From now on the lane wants only the results of tasks that are running, so no other is to be sent."""


class Reached(NamedTuple):
    """The event that a started task, which has no result yet, has reached a rung.

    A lane that acts on one must list it in its next receipt, under "arrived", as an array.
    """

    key: str
    rung: int
    step: float
    value: float | None


@dataclass(frozen=True)
class StopTask:
    """Prune a started task. The lane must commit next, and the task is stopped only after that."""

    key: str
    step: float
    reason: str


@dataclass(frozen=True)
class Arrival:
    number: int
    task: Task
    result: Result


Steps: TypeAlias = Generator[
    Work | Commit | Fork | Start | NextEvent | NextSheet | StopTask | Withdraw | Drain, Any, T
]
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
        self._kept |= payloads_of(tasks)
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
        # This is `encode` of an object with these three keys, without encoding each task a second time.
        parts = encode(self.after), encode(sorted(kept)), b",".join([task.listing for task in tasks])
        given = b'{"after":%b,"payloads":%b,"tasks":[%b]}' % parts
        made = encode({**output, "results": [result.bound for result in results]})
        entry = Entry(phase, self.replicate, round, digest(given), digest(made))
        self.after = [entry.output]
        yield Commit(entry, {**kept, entry.input: given, entry.output: made})

    def commit_events(
        self, phase: str, round: int, output: Json, events: Sequence[Arrival | Reached]
    ) -> Steps[None]:
        """End a phase with a receipt that lists the events since the last one, and binds their results."""
        output = {**output, "arrived": [one.number if isinstance(one, Arrival) else one for one in events]}
        arrived = [one for one in events if isinstance(one, Arrival)]
        return self.commit(
            phase, round, output, [one.task for one in arrived], [one.result for one in arrived]
        )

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


def payloads_of(tasks: Sequence[Task]) -> dict[str, bytes]:
    """What the ledger must hold before these tasks are sent."""
    jobs = {task.job.digest: task.job for task in tasks}.values()
    payloads = {job.digest: job.payload for one in jobs for job in (one, one.without_limits)}
    for task in tasks:
        payloads |= task.payloads
    return payloads


def picks_output(picks: Sequence[tuple[Evaluation, Task]], phase: str) -> Json:
    """The output of a phase that allows `picks` to be measured in `phase`."""
    return {"for": phase, "picks": [evaluation.to_pick() for evaluation, _ in picks]}
