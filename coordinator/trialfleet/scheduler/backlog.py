"""Tasks that are due and not yet sent: their order, their batches, and how often each is tried again."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import count

from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.messages import TaskError, TaskMessage
from trialfleet_core.protocol.tasks import Task

MAX_BATCH = 500
MAX_WAIT_SECONDS = 3600
TRIES: dict[FaultKind, float] = {
    FaultKind.TRANSIENT: 5,
    FaultKind.INVALID: 5,
    FaultKind.KILLED: 5,
    FaultKind.THROTTLED: 20,
    FaultKind.MISSING_BLOB: 20,
    FaultKind.FATAL: 1,
    FaultKind.STOPPED: math.inf,
}
"""After so many setbacks of a kind to one task, the run pauses."""


class Backlog:
    def __init__(self, wanted: Callable[[str], bool], backoff_seconds: float) -> None:
        self._wanted = wanted
        self._backoff_seconds = backoff_seconds
        self._ready: dict[str, deque[Task]] = defaultdict(deque)
        self._later: list[tuple[float, int, str, Task]] = []
        self._throttled: dict[str, float] = {}
        self._order = count()
        self._task_errors: dict[str, Counter[FaultKind]] = {}
        self._invalid: Counter[str] = Counter()
        self._calls: dict[str, str] = {}

    @property
    def empty(self) -> bool:
        return not (self._later or any(self._ready.values()))

    @property
    def retrying(self) -> bool:
        return bool(self._later)

    def add(self, queue: str, task: Task) -> None:
        self._ready[queue].append(task)

    def drain(self) -> Iterator[Task]:
        """Take out every task, so that it can be added again under other controls."""
        ready, self._ready = self._ready, defaultdict(deque)
        later, self._later = self._later, []
        return iter([*(task for tasks in ready.values() for task in tasks), *(entry[-1] for entry in later)])

    def note(self, task_error: TaskError, counts: bool = True) -> int:
        """Count a setback, and return how many of its kind the task has had."""
        if task_error.kind in (FaultKind.INVALID, FaultKind.KILLED):
            self._invalid[task_error.key] += 1
        if "calls" in task_error.blobs:
            self._calls[task_error.key] = task_error.blobs["calls"]
        kinds = self._task_errors.setdefault(task_error.key, Counter())
        kinds[task_error.kind] += counts
        return kinds[task_error.kind]

    def item(self, task: Task) -> TaskMessage:
        """A task as it travels. A retry carries the model calls already paid for, so none is repeated."""
        earlier = self._calls.get(task.key)
        needs = (*task.needs, earlier) if earlier else task.needs
        return TaskMessage(task.key, task.args, needs, self._invalid.get(task.key, 0), earlier)

    def reset_retries(self) -> None:
        self._task_errors.clear()

    def retry(self, queue: str, task: Task, task_error: TaskError | None, now: float) -> None:
        """Send it again, ahead of the rest: at once, or after a wait that doubles with each setback."""
        if task_error is None or task_error.kind is FaultKind.STOPPED:
            self._ready[queue].appendleft(task)
            return
        doublings = (
            0 if task_error.kind is FaultKind.INVALID else self._task_errors[task.key][task_error.kind] - 1
        )
        wait = min(
            max(self._backoff_seconds * 2 ** min(doublings, 6), task_error.retry_seconds), MAX_WAIT_SECONDS
        )
        if task_error.kind is FaultKind.THROTTLED:  # the server means all of the job's calls, not this one
            self._throttled[task.job.digest] = max(now + wait, self._throttled.get(task.job.digest, 0))
        heapq.heappush(self._later, (now + wait, next(self._order), queue, task))

    def queues(self, now: float) -> list[str]:
        """The queues that have a task to send."""
        while self._later and self._later[0][0] <= now:
            _, _, queue, task = heapq.heappop(self._later)
            self._ready[queue].appendleft(task)
        return [queue for queue, tasks in self._ready.items() if tasks]

    def peek(self, queue: str, slots: int, now: float) -> list[Task]:
        """The next message's tasks: cheap ones in a batch that leaves work for every slot, others alone."""
        ready = self._ready[queue]
        while ready:
            until = self._throttled.get(ready[0].job.digest, 0)
            if self._wanted(ready[0].key) and until <= now:
                break
            if self._wanted((task := ready.popleft()).key):
                heapq.heappush(self._later, (until, next(self._order), queue, task))
        batch: list[Task] = []
        for task in ready:
            if batch and not (self._travels_with(batch[0], task) and len(batch) * slots < len(ready)):
                break
            batch.append(task)
            if len(batch) == MAX_BATCH:
                break
        return batch

    def pop(self, queue: str, tasks: int) -> None:
        for _ in range(tasks):
            self._ready[queue].popleft()

    def _travels_with(self, first: Task, task: Task) -> bool:
        """A retry travels alone, so a task that kills its worker takes no other with it twice."""
        return (
            first.job is task.job
            and task.job.plugin.traits.cheap
            and first.key not in self._task_errors
            and task.key not in self._task_errors
            and self._wanted(task.key)
        )
