"""Tasks whose program or worker is killed again and again, and accepting such an evaluation as failed."""

from collections import Counter

from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler.retries import MAX_ATTEMPTS, Retries, was_killed
from trialfleet_core.digests import encode
from trialfleet_core.errors import BadInput, FaultKind
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.tasks import Result, Task

MAX_KILLS = MAX_ATTEMPTS[FaultKind.KILLED]
_ALONE_AFTER_KILLS = 3


class KilledTasks:
    """A task that kills its worker, or uses up the machine's RAM, also kills the tasks that run beside it.

    So a task that has been killed a few times makes its last attempts while no other task of its run is out.
    Only a task that is killed then too uses up its attempts.
    """

    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self.alone: dict[str, Task] = {}
        """Tasks that are to run alone, including the one that is doing so."""
        self.used_up: dict[str, Task] = {}
        """Tasks that were killed in all their attempts."""

    def take(self, task: Task) -> bool:
        """Keep a task that is due, unless it can be sent in the ordinary way."""
        kills = self._retries.count(task.key, FaultKind.KILLED)
        if kills >= MAX_KILLS:
            self.alone.pop(task.key, None)
            self.used_up[task.key] = task
        # Before the run pauses, each task that was ever killed is decided, so that one pause names them all.
        elif kills >= (1 if self.used_up else _ALONE_AFTER_KILLS):
            self.alone[task.key] = task
        return task.key in self.alone or task.key in self.used_up

    def discard(self, key: str) -> None:
        self.alone.pop(key, None)
        self.used_up.pop(key, None)

    def clear(self) -> None:
        self.alone.clear()
        self.used_up.clear()

    def accepted_as_failed(self) -> list[Result]:
        """A failed outcome for each evaluation that has used up its attempts. Its reason is the record."""
        results = []
        for key, task in self.used_up.items():
            if task.job.action == "evaluate":
                kills, last = self._retries.count(key, FaultKind.KILLED), self._retries.last_kill[key]
                reason = f"accepted as failed by the user, after it was killed in {kills} attempts: {last}"
                results.append(Result.of(key, encode(Outcome("failed", reason=reason).to_json())))
        return results


def count_acceptable(ledger: Ledger, row: RunRow) -> int:
    """How many evaluations `resume --accept-failed` would record as failed. Raise `BadInput` if none."""
    kills = Counter(
        error.key
        for attempt in ledger.attempts(row.id)
        if attempt.number > row.retries_reset_after
        and attempt.queue.startswith("evaluate")
        and attempt.phase != "prepare"
        for error in attempt.task_errors
        if was_killed(attempt, error)
    )
    keys = {key for key, number in kills.items() if number >= MAX_KILLS}
    keys -= {result.key for result in ledger.reusable([row], list(keys))}
    if row.state in ACTIVE or not keys:
        raise BadInput(
            f"{row.id} has nothing to accept as failed. That is only for a run that has paused because an "
            f"option was killed in {MAX_KILLS} attempts, and this run is {row.state}"
            + (f": {row.reason}" if row.reason else "")
        )
    return len(keys)
