"""Tasks that are due and not yet sent: their order, their batches, and those that wait to be retried."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from itertools import count

from trialfleet_core.protocol.tasks import Task

MAX_BATCH = 500


class Backlog:
    def __init__(self, wanted: Callable[[str], bool], has_failed: Callable[[str], bool]) -> None:
        """Both functions take a task's key. A task is no longer wanted once it has a result."""
        self._wanted, self._has_failed = wanted, has_failed
        self._ready: dict[str, deque[Task]] = defaultdict(deque)
        self._delayed: list[tuple[float, int, str, Task]] = []
        self._throttled_until: dict[str, float] = {}
        self._tie_breaker = count()

    @property
    def empty(self) -> bool:
        return not (self._delayed or any(self._ready.values()))

    @property
    def retrying(self) -> bool:
        return bool(self._delayed)

    def slots_wanted(self) -> Counter[str]:
        """A slot for each task, or for each full batch of cheap ones.

        A queue's first task stands for all, because this is asked at every tick and a queue can be long.
        """
        wanted = Counter(queue for _, _, queue, _ in self._delayed)
        for queue, tasks in self._ready.items():
            if tasks:
                wanted[queue] += -(-len(tasks) // (MAX_BATCH if tasks[0].job.plugin.traits.cheap else 1))
        return wanted

    def add(self, queue: str, task: Task) -> None:
        self._ready[queue].append(task)

    def drain(self) -> list[Task]:
        """Remove and return every task."""
        ready, self._ready = self._ready, defaultdict(deque)
        delayed, self._delayed = self._delayed, []
        return [*(task for tasks in ready.values() for task in tasks), *(entry[-1] for entry in delayed)]

    def retry(self, queue: str, task: Task, at: float | None) -> None:
        """Put a task ahead of the others, at the given time or else at once."""
        if at is None:
            self._ready[queue].appendleft(task)
        else:
            heapq.heappush(self._delayed, (at, next(self._tie_breaker), queue, task))

    def throttle(self, job: str, until: float) -> None:
        """Delay all tasks of a job, because a server's rate limit applies to all of their calls."""
        self._throttled_until[job] = max(until, self._throttled_until.get(job, 0))

    def queues(self, now: float) -> list[str]:
        """The queues that have a task to send."""
        while self._delayed and self._delayed[0][0] <= now:
            _, _, queue, task = heapq.heappop(self._delayed)
            self._ready[queue].appendleft(task)
        return [queue for queue, tasks in self._ready.items() if tasks]

    def peek(self, queue: str, slots: int, now: float) -> list[Task]:
        """The next message's tasks: one task, or a batch of cheap ones that leaves work for every slot."""
        ready = self._ready[queue]
        while ready:
            until = self._throttled_until.get(ready[0].job.digest, 0)
            if self._wanted(ready[0].key) and until <= now:
                break
            if self._wanted((task := ready.popleft()).key):
                self.retry(queue, task, until)
        batch: list[Task] = []
        for task in ready:
            if batch and not (self._can_batch(batch[0], task) and len(batch) * slots < len(ready)):
                break
            batch.append(task)
            if len(batch) == MAX_BATCH:
                break
        return batch

    def pop(self, queue: str, tasks: int) -> None:
        for _ in range(tasks):
            self._ready[queue].popleft()

    def _can_batch(self, first: Task, task: Task) -> bool:
        """A retry is never batched, so a task that kills its worker loses the rest of a batch only once."""
        return (
            first.job is task.job
            and task.job.plugin.traits.cheap
            and not self._has_failed(first.key)
            and not self._has_failed(task.key)
            and self._wanted(task.key)
        )
