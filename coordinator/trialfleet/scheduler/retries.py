"""Counting each task's errors, to decide when it is tried again and when its run pauses."""

import math
import re
from collections import Counter, defaultdict

from trialfleet.ledger.records import Attempt, AttemptState
from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.messages import TaskError, TaskMessage
from trialfleet_core.protocol.tasks import Task

MAX_WAIT_SECONDS = 3600
MAX_ATTEMPTS: dict[FaultKind, float] = {
    FaultKind.TRANSIENT: 5,
    FaultKind.INVALID: 5,
    FaultKind.KILLED: 5,
    FaultKind.THROTTLED: 20,
    FaultKind.MISSING_BLOB: 20,
    FaultKind.FATAL: 1,
    FaultKind.STOPPED: math.inf,
    FaultKind.BUDGET: math.inf,
    FaultKind.UNHEALTHY: math.inf,
}
"""The run pauses once one task has had this many errors of one kind."""

# Workers report these kills as transient errors, and so only the message tells them from other such errors.
_ENDED_FROM_OUTSIDE = re.compile(r"the (program|program's supervisor|\w+ sandbox) was ended from outside")


def was_killed(attempt: Attempt, error: TaskError) -> bool:
    """Whether the task's program, or the worker that ran it, died of something other than a limit of ours."""
    return (
        attempt.state is AttemptState.LOST
        or error.kind is FaultKind.KILLED
        or (error.kind is FaultKind.TRANSIENT and _ENDED_FROM_OUTSIDE.match(error.message) is not None)
    )


class Retries:
    def __init__(self, backoff_seconds: float, embedded: bool) -> None:
        self.embedded = embedded
        self.last_kill: dict[str, str] = {}
        """For each task that was killed, the message of the last time."""
        self._backoff_seconds = backoff_seconds
        self._counts: dict[str, Counter[FaultKind]] = defaultdict(Counter)
        self._invalid: Counter[str] = Counter()
        self._recorded_calls: dict[str, str] = {}

    def record(self, attempt: Attempt, error: TaskError, counts: bool = True) -> FaultKind:
        """Return the kind that it counts as. An error from before the last resume does not count."""
        if error.kind in (FaultKind.INVALID, FaultKind.KILLED):
            self._invalid[error.key] += 1
        if "calls" in error.blobs:
            self._recorded_calls[error.key] = error.blobs["calls"]
        kind = error.kind
        if was_killed(attempt, error):
            kind, self.last_kill[error.key] = FaultKind.KILLED, error.message
        elif kind is FaultKind.UNHEALTHY and self.embedded:  # there is no other worker to wait for
            kind = FaultKind.TRANSIENT
        self._counts[error.key][kind] += counts
        return kind

    def reset(self) -> None:
        self._counts.clear()

    def has_failed(self, key: str) -> bool:
        return key in self._counts

    def count(self, key: str, kind: FaultKind) -> int:
        return self._counts[key][kind] if key in self._counts else 0

    def used_up(self, key: str, kind: FaultKind) -> bool:
        return self.count(key, kind) >= MAX_ATTEMPTS[kind]

    def wait_seconds(self, error: TaskError, kind: FaultKind) -> float:
        """How long to wait before the next attempt. It doubles with each error that time might cure."""
        if kind in (FaultKind.STOPPED, FaultKind.BUDGET):
            return 0
        doublings = 0 if kind in (FaultKind.INVALID, FaultKind.UNHEALTHY) else self.count(error.key, kind) - 1
        return min(
            max(self._backoff_seconds * 2.0 ** min(doublings, 6), error.retry_seconds), MAX_WAIT_SECONDS
        )

    def message_for(self, task: Task) -> TaskMessage:
        """A retry carries the model calls that earlier attempts paid for, so that none is made again."""
        earlier = self._recorded_calls.get(task.key)
        needs = (*task.needs, earlier) if earlier else task.needs
        return TaskMessage(task.key, task.args, needs, self._invalid.get(task.key, 0), earlier)
