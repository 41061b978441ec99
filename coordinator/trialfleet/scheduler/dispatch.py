"""Opening and closing attempts: what is sent next, what it may cost, and what follows when one ends."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

from trialfleet.ledger.records import Attempt, AttemptState, LedgerWrite, RunRow
from trialfleet.scheduler.backlog import Backlog
from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet.scheduler.killed import KilledTasks
from trialfleet.scheduler.reservations import Reservations
from trialfleet.scheduler.retries import Retries
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_broker.interface import Claim, Member, slots_serving
from trialfleet_broker.queues import queue_name
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.messages import Report, TaskError, TaskMessage
from trialfleet_core.protocol.plan import RunConfig
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.actions import TaskCall
from trialfleet_workers.runtime.blobs import RunBlobs

_WORKER_DIED = "its worker died, or lost its connection to the broker"
_PROCESS_DIED = "the trialfleet process died while it was running this task"


@dataclass(frozen=True)
class OutgoingAttempt:
    attempt: Attempt
    tasks: Sequence[Task]
    messages: list[TaskMessage]


class Dispatch:
    def __init__(
        self,
        row: RunRow,
        recorded: Sequence[Attempt],
        retries: Retries,
        in_flight: InFlightAttempts,
        uploader: BlobUploader,
    ) -> None:
        self.config = RunConfig.model_validate(row.config)
        self.retries, self.in_flight, self._uploader = retries, in_flight, uploader
        self._tasks: dict[str, Task] = {}
        """Every task that is due and has no result, by key."""
        self.backlog = Backlog(self._tasks.__contains__, retries.has_failed)
        self.killed = KilledTasks(retries)
        self._reservations = Reservations(retries)
        self.members: list[Member] = []
        self.last_number = recorded[-1].number if recorded else row.retries_reset_after
        self.committed = sum((attempt.cost for attempt in recorded), Usage())
        """What counts against the budget: the spending that was reported, and all other reservations."""
        self.over_budget: str | None = None
        """The key of the budget that kept a task from being sent."""
        self.blocking_error: str | None = None
        """Why a task will not be tried again until the run is resumed."""
        self.last_error = ""
        self.most_evaluations: int | None = None
        """A limit on the attempts at evaluations that are open at once, beside `config.concurrency`."""
        self._steering: tuple[str, ...] = ()
        self._steered_after = 0
        """The last attempt that was opened before the newest steering message was known."""
        self.epoch = row.epoch
        self._earlier_attempt_of: dict[str, int] = {}
        """For each task that an earlier owner sent, the number of the open attempt that has it."""
        self._unreported = {attempt.number: attempt for attempt in recorded if attempt.spent is None}
        for attempt in recorded:
            for task_error in attempt.task_errors:
                retries.record(attempt, task_error, counts=attempt.number > row.retries_reset_after)
            if attempt.state is AttemptState.OPEN:
                in_flight.add(attempt, from_earlier_owner=True)
                self._earlier_attempt_of |= dict.fromkeys(attempt.tasks, attempt.number)

    def queue_of(self, task: Task) -> str:
        return queue_name(task.job.pool or "", self.config.queue)

    def in_wrong_queue(self, attempt: Attempt) -> bool:
        """Whether it was sent to a queue of evaluations that the run no longer names."""
        return attempt.queue != queue_name(attempt.queue.partition(".")[0], self.config.queue)

    def steer(self, text: str) -> None:
        self._steering, self._steered_after = (*self._steering, text), self.last_number

    def lacks_steering(self, attempt: Attempt) -> bool:
        """Whether it is a proposal that was sent without the newest steering message."""
        return attempt.phase == "propose" and attempt.number <= self._steered_after

    def _message_for(self, task: Task) -> TaskMessage:
        message = self.retries.message_for(task)
        return message._replace(steering=self._steering) if task.job.action == "propose" else message

    @property
    def has_unreported_attempts(self) -> bool:
        """Whether any attempt may still be running, including those that were recorded as lost."""
        return bool(self._unreported)

    @property
    def has_tasks_to_send(self) -> bool:
        return not self.backlog.empty or bool(self.killed.alone)

    @property
    def unserved_queues(self) -> list[str]:
        """The queues that hold attempts of this run, and have no live worker."""
        used = (queue for queue, attempts in self.in_flight.per_queue.items() if attempts)
        return sorted(queue for queue in used if not slots_serving(queue, self.members))

    @property
    def waits_only_for_workers(self) -> bool:
        """Whether all its attempts lie unclaimed in queues that no worker serves, and no retry is coming."""
        unserved = sum(self.in_flight.per_queue[queue] for queue in self.unserved_queues)
        return (
            0 < unserved == len(self.in_flight) and self.in_flight.all_unclaimed and not self.backlog.retrying
        )

    def slots_wanted(self, evaluations: int | None) -> Counter[str]:
        """How many slots of each queue the run could keep busy, including those that it has.

        `evaluations` is given by a search that picks on demand, whose tasks do not exist until it has slots.
        """
        if self.over_budget or self.killed.alone:
            return +self.in_flight.per_queue
        wanted = self.in_flight.per_queue + self.backlog.slots_wanted()
        queue = queue_name("evaluate", self.config.queue)
        most = [wanted[queue] if evaluations is None else evaluations]
        most += filter(None, (self.config.concurrency, self.config.parallel))
        if (budget := self.config.budget.evaluations) is not None:
            most.append(self.in_flight.per_queue[queue] + max(budget - self.committed.evaluations, 0))
        wanted[queue] = min(most)
        return +wanted

    def add(self, task: Task) -> None:
        """Accept a task that is due. One that an earlier owner sent is left to the attempt that has it."""
        self._tasks[task.key] = task
        if (number := self._earlier_attempt_of.get(task.key)) is None:
            self._enqueue([task])
        else:
            self.killed.take(task)  # if it has to run alone, nothing may start beside it
            self._uploader.require(number, [task], [self.retries.message_for(task)])

    def _enqueue(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.key in self._tasks and not self.killed.take(task):
                self.backlog.add(self.queue_of(task), task)

    def done(self, key: str) -> None:
        self._tasks.pop(key, None)
        self.killed.discard(key)

    def drop_tasks(self) -> None:
        """Send nothing more of what is due, and retry nothing. Attempts that are running may still report."""
        self._tasks.clear()
        self.backlog.drain()
        self.killed.clear()
        self.blocking_error = None

    def reconfigure(self, config: RunConfig) -> None:
        self.config = config
        self._enqueue(self.backlog.drain())

    def reset_retries(self) -> None:
        out = {key for attempt in self.in_flight for key in attempt.tasks}
        set_aside = [
            task for key, task in (self.killed.alone | self.killed.used_up).items() if key not in out
        ]
        self.blocking_error = None
        self.retries.reset()
        self.killed.clear()
        self._enqueue(set_aside)

    def start(
        self, now: float, sent_at: float, after_seq: int, changes: LedgerWrite
    ) -> list[OutgoingAttempt]:
        """Open as many attempts as the limits on concurrency and the budget allow."""
        self.over_budget = None
        outgoing = []
        for queue, tasks, reserved in self._batches(now):
            self.last_number += 1
            arm = tasks[0].arm if all(task.arm == tasks[0].arm for task in tasks) else None
            keys = [task.key for task in tasks]
            place = (tasks[0].phase, arm, queue, keys, self.epoch, after_seq, sent_at)
            changes.opened.append(attempt := Attempt(self.last_number, *place, reserved))
            messages = [self._reservations.with_allowance(self._message_for(task)) for task in tasks]
            self.in_flight.add(attempt)
            self.committed += reserved
            self._unreported[attempt.number] = attempt
            self._uploader.require(attempt.number, tasks, messages)
            outgoing.append(OutgoingAttempt(attempt, tasks, messages))
        return outgoing

    def _batches(self, now: float) -> Iterator[tuple[str, list[Task], Usage]]:
        """Each next attempt's queue, tasks and reservation. The caller opens one before asking for more."""
        if self.killed.alone:
            if not self.in_flight:
                tasks, reserved = self._affordable([next(iter(self.killed.alone.values()))])
                if tasks:
                    yield self.queue_of(tasks[0]), tasks, reserved
            return
        for queue in self.backlog.queues(now):
            slots = max(slots_serving(queue, self.members), 1)
            while self._has_room(queue, slots) and (tasks := self.backlog.peek(queue, slots, now)):
                tasks, reserved = self._affordable(tasks)
                if not tasks:
                    break
                self.backlog.pop(queue, len(tasks))
                yield queue, tasks, reserved

    def _has_room(self, queue: str, slots: int) -> bool:
        """About one message waits for each slot. Fewer would leave it idle, and more delay other runs."""
        evaluating = sum(n for name, n in self.in_flight.per_queue.items() if name.startswith("evaluate"))
        limits = filter(None, (self.config.concurrency, self.most_evaluations))
        if queue.startswith("evaluate") and any(evaluating >= limit for limit in limits):
            return False
        return self.in_flight.per_queue[queue] < 2 * slots + 2

    def _affordable(self, tasks: list[Task]) -> tuple[list[Task], Usage]:
        """As many tasks of a batch as the budget covers, and the most that they can cost."""
        each = Usage(evaluations=int(tasks[0].job.action == "evaluate"))
        if tasks[0].job.plugin.traits.metered:
            try:
                worst = self._worst_case(tasks[0])
            except Fault as fault:
                self.blocking_error = str(fault)
                return [], each
            room = (self.config.budget, self.committed, self.in_flight)
            tasks, each = tasks[:1], each + self._reservations.amount(tasks[0], worst, *room)
        if (limit := (self.committed + each).exceeds(self.config.budget)) is not None:
            self.over_budget = limit
            return [], each
        if each.evaluations and (most := self.config.budget.evaluations) is not None:
            tasks = tasks[: most - self.committed.evaluations]
        return tasks, each * len(tasks)

    def _worst_case(self, task: Task) -> Usage:
        if task.job.action == "prepare":
            return Usage()
        blobs = RunBlobs(
            self._uploader.cache, lambda name: task.derived.get(name) or self._uploader.read(name)
        )
        return TaskCall(task.job, self._message_for(task), blobs, Slot(Path(gettempdir()))).worst_case()

    def unreported(self, number: int) -> Attempt | None:
        """The attempt, if it may still be running."""
        return self._unreported.get(number)

    def phase_of(self, report: Report) -> str | None:
        attempt = self._unreported.get(report.attempt)
        return attempt.phase if attempt else None

    def close_with_report(self, report: Report, now: float, changes: LedgerWrite) -> None:
        """Close an attempt, even one that was recorded as lost. A repeated report does nothing."""
        if (attempt := self._unreported.pop(report.attempt, None)) is None:
            return
        self.committed += report.spent - attempt.reserved
        self._reservations.learn(attempt, report)
        attempt.spent, attempt.models = report.spent, report.models
        attempt.host, attempt.started_at, attempt.ended_at = report.host, report.started, report.ended
        if any(task_error.kind is FaultKind.MISSING_BLOB for task_error in report.task_errors):
            self._uploader.start_again()
        self._close(attempt, AttemptState.REPORTED, report.task_errors, now, changes)

    def give_up(self, attempt: Attempt, claim: Claim, now: float, changes: LedgerWrite) -> None:
        """Close an attempt that has no report. It keeps its reservation, unless no worker can have run it."""
        if claim is Claim.OFFERED or attempt.number in self.in_flight.unsent:
            self.committed -= self._unreported.pop(attempt.number).reserved
            attempt.spent = Usage()
            return self._close(attempt, AttemptState.WITHDRAWN, [], now, changes)
        if attempt.spent_so_far is not None:
            self.committed += attempt.spent_so_far - attempt.reserved
            attempt.reserved = attempt.spent_so_far
        killed = attempt.tasks if claim is Claim.LAPSED else []
        message = _PROCESS_DIED if self.retries.embedded else _WORKER_DIED
        task_errors = [TaskError(key, FaultKind.TRANSIENT, message) for key in killed]
        return self._close(attempt, AttemptState.LOST, task_errors, now, changes)

    def _close(
        self,
        attempt: Attempt,
        state: AttemptState,
        task_errors: list[TaskError],
        now: float,
        changes: LedgerWrite,
    ) -> None:
        attempt.state, attempt.task_errors = state, task_errors
        changes.closed.append(attempt)
        if not self.in_flight.remove(attempt):
            return  # it was recorded as lost, and its tasks were retried then
        self._uploader.release(attempt.number)
        by_key = {task_error.key: task_error for task_error in task_errors}
        for key in reversed(attempt.tasks):
            self._earlier_attempt_of.pop(key, None)
            if (task := self._tasks.get(key)) is not None:
                wait = self._count_error(attempt, task, by_key[key], now) if key in by_key else 0
                if not self.killed.take(task):
                    self.backlog.retry(self.queue_of(task), task, now + wait if wait else None)
                elif key in self.killed.used_up:
                    self._enqueue(self.backlog.drain())  # other tasks that were killed now run alone

    def _count_error(self, attempt: Attempt, task: Task, error: TaskError, now: float) -> float:
        """Return how long the task must wait before its next attempt."""
        kind = self.retries.record(attempt, error)
        self.last_error = error.message
        if kind is not FaultKind.KILLED and self.retries.used_up(task.key, kind) and not self.blocking_error:
            attempts = self.retries.count(task.key, kind)
            prefix = f"one {task.phase} task gave no result in {attempts} attempts: "
            self.blocking_error = error.message if kind is FaultKind.FATAL else prefix + error.message
        # Finding that an attempt is lost has already taken longer than any back-off.
        wait = 0 if attempt.state is AttemptState.LOST else self.retries.wait_seconds(error, kind)
        if kind is FaultKind.THROTTLED:
            self.backlog.throttle(task.job.digest, now + wait)
        return wait
