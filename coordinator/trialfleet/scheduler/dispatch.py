"""Attempts from beginning to end: what is sent next, what it may cost, and what follows when one ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

from trialfleet.ledger.records import Attempt, AttemptState, LedgerWrite, RunRow
from trialfleet.scheduler.backlog import TRIES, Backlog
from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_broker.interface import Claim, Member
from trialfleet_broker.queues import queue_name
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.messages import AttemptMessage, Report, TaskError, TaskMessage
from trialfleet_core.protocol.plan import RunConfig
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.actions import TaskCall
from trialfleet_workers.runtime.blobs import RunBlobs

_WHY_LOST = "its worker died, or lost touch with the broker"


@dataclass(frozen=True)
class OutgoingAttempt:
    attempt: Attempt
    job: str
    items: list[TaskMessage]
    tasks: Sequence[Task] = ()

    def message(
        self, ledger: str, run: str, lease_seconds: float, parents: Sequence[str] = ()
    ) -> AttemptMessage:
        number, phase, arm = self.attempt.number, self.attempt.phase, self.attempt.arm
        return AttemptMessage(
            ledger, run, number, self.job, phase, arm, lease_seconds, self.items, list(parents)
        )


class Dispatch:
    def __init__(
        self,
        row: RunRow,
        recorded: Sequence[Attempt],
        backlog: Backlog,
        in_flight: InFlightAttempts,
        uploader: BlobUploader,
    ) -> None:
        self.config = RunConfig.model_validate(row.config)
        self.backlog, self.in_flight, self._uploader = backlog, in_flight, uploader
        self.members: list[Member] = []
        self.last_number = recorded[-1].number if recorded else 0
        self.committed = sum((attempt.cost for attempt in recorded), Usage())
        self.over_budget: str | None = None
        """The limit that kept a task from being sent."""
        self.trouble: str | None = None
        """Why a task has had too many setbacks."""
        self.last_error = ""
        self._epoch = row.epoch
        self._tasks: dict[str, Task] = {}
        self._carrier: dict[str, int] = {}
        self._unsettled = {attempt.number: attempt for attempt in recorded if attempt.spent is None}
        for attempt in recorded:
            for task_error in attempt.task_errors:
                backlog.note(task_error, counts=attempt.number > row.retries_reset_after)
            if attempt.state is AttemptState.OPEN:
                in_flight.add(attempt, inherited=True)
                self._carrier |= dict.fromkeys(attempt.tasks, attempt.number)

    def queue_of(self, task: Task) -> str:
        return queue_name(task.job.pool or "", self.config.queue)

    def misplaced(self, attempt: Attempt) -> bool:
        """Whether it was sent to a queue of evaluations that the run no longer names."""
        return attempt.queue != queue_name(attempt.queue.partition(".")[0], self.config.queue)

    @property
    def unaccounted(self) -> bool:
        """Whether any attempt may still be running, though perhaps given up for lost."""
        return bool(self._unsettled)

    def slots(self, queue: str) -> int:
        return sum(member.slots for member in self.members if queue in member.queues or "*" in member.queues)

    def add(self, task: Task) -> None:
        """Take on a task that is due. One that an earlier owner sent is left to the attempt that has it."""
        self._tasks[task.key] = task
        if (number := self._carrier.get(task.key)) is None:
            self.backlog.add(self.queue_of(task), task)
        else:
            self._uploader.hold(number, task.job, [self.backlog.item(task)])

    def done(self, key: str) -> None:
        self._tasks.pop(key, None)

    def steer(self, config: RunConfig) -> None:
        self.config = config
        for task in self.backlog.drain():
            self.backlog.add(self.queue_of(task), task)

    def start(
        self, now: float, sent_at: float, after_seq: int, changes: LedgerWrite
    ) -> list[OutgoingAttempt]:
        """Open as many attempts as the caps and the budget allow."""
        self.over_budget = None
        outgoing = []
        for queue in self.backlog.queues(now):
            slots = max(self.slots(queue), 1)
            while self._has_room(queue, slots) and (tasks := self.backlog.peek(queue, slots, now)):
                tasks, reserved = self._affordable(tasks)
                if not tasks:
                    break
                self.backlog.pop(queue, len(tasks))
                self.last_number += 1
                arm = tasks[0].arm if all(task.arm == tasks[0].arm for task in tasks) else None
                keys = [task.key for task in tasks]
                place = (tasks[0].phase, arm, queue, keys, self._epoch, after_seq, sent_at)
                changes.opened.append(attempt := Attempt(self.last_number, *place, reserved))
                self._open(attempt, tasks, items := [self.backlog.item(task) for task in tasks])
                outgoing.append(OutgoingAttempt(attempt, tasks[0].job.digest, items, tasks))
        return outgoing

    def _has_room(self, queue: str, slots: int) -> bool:
        """A message waits behind each slot and no more, so no slot idles and no other run starves."""
        evaluating = sum(n for name, n in self.in_flight.in_queue.items() if name.startswith("evaluate"))
        if queue.startswith("evaluate") and evaluating >= (self.config.concurrency or evaluating + 1):
            return False
        return self.in_flight.in_queue[queue] < 2 * slots + 2

    def _affordable(self, tasks: list[Task]) -> tuple[list[Task], Usage]:
        """As many of a batch as the budget covers, and their worst case."""
        each = Usage(evaluations=int(tasks[0].job.action == "evaluate"))
        if tasks[0].job.plugin.traits.metered:
            try:
                tasks, each = tasks[:1], each + self._worst_case(tasks[0])
            except Fault as fault:
                self.trouble = str(fault)
                return [], each
        if (limit := (self.committed + each).exceeds(self.config.budget)) is not None:
            self.over_budget = limit
            return [], each
        if each.evaluations and (most := self.config.budget.evaluations) is not None:
            tasks = tasks[: most - self.committed.evaluations]
        return tasks, each * len(tasks)

    def _worst_case(self, task: Task) -> Usage:
        if task.job.action == "prepare":
            return Usage()
        blobs = RunBlobs(self._uploader.cache, self._uploader.read)
        return TaskCall(task.job, self.backlog.item(task), blobs, Slot(Path(gettempdir()))).worst_case()

    def _open(self, attempt: Attempt, tasks: list[Task], items: list[TaskMessage]) -> None:
        self.in_flight.add(attempt)
        self.committed += attempt.reserved
        self._unsettled[attempt.number] = attempt
        self._uploader.hold(attempt.number, tasks[0].job, items)

    def settle(self, report: Report, now: float, changes: LedgerWrite) -> None:
        """Close an attempt with its report, even one given up for lost. A repeated report does nothing."""
        if (attempt := self._unsettled.pop(report.attempt, None)) is None:
            return
        self.committed += report.spent - attempt.reserved
        attempt.spent, attempt.models = report.spent, report.models
        attempt.host, attempt.started_at, attempt.ended_at = report.host, report.started, report.ended
        if any(task_error.kind is FaultKind.MISSING_BLOB for task_error in report.task_errors):
            self._uploader.emptied()
        self._close(attempt, AttemptState.REPORTED, report.task_errors, now, changes)

    def give_up(self, attempt: Attempt, claim: Claim, now: float, changes: LedgerWrite) -> None:
        """Only an attempt that was withdrawn unclaimed is known to have cost nothing."""
        if claim is Claim.OFFERED:
            self.committed -= self._unsettled.pop(attempt.number).reserved
            attempt.spent = Usage()
            return self._close(attempt, AttemptState.WITHDRAWN, [], now, changes)
        blamed = attempt.tasks if claim is Claim.LAPSED else []
        task_errors = [TaskError(key, FaultKind.TRANSIENT, _WHY_LOST) for key in blamed]
        return self._close(attempt, AttemptState.LOST, task_errors, now, changes, promptly=True)

    def _close(
        self,
        attempt: Attempt,
        state: AttemptState,
        task_errors: list[TaskError],
        now: float,
        changes: LedgerWrite,
        promptly: bool = False,
    ) -> None:
        attempt.state, attempt.task_errors = state, task_errors
        changes.closed.append(attempt)
        if not self.in_flight.remove(attempt):
            return  # it was given up, and its tasks have been sent again
        self._uploader.release(attempt.number)
        by_key = {task_error.key: task_error for task_error in task_errors}
        for key in reversed(attempt.tasks):
            self._carrier.pop(key, None)
            if (task := self._tasks.get(key)) is not None:
                if task_error := by_key.get(key):
                    self._count(task, task_error)
                self.backlog.retry(self.queue_of(task), task, None if promptly else task_error, now)

    def _count(self, task: Task, task_error: TaskError) -> None:
        tries = self.backlog.note(task_error)
        self.last_error = task_error.message
        if tries >= TRIES[task_error.kind] and not self.trouble:
            self.trouble = task_error.message
            if task_error.kind is not FaultKind.FATAL:
                self.trouble = (
                    f"one {task.phase} task gave no result in {tries} attempts: {task_error.message}"
                )
