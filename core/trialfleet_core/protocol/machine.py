"""The state machine that drives a run's lanes."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.errors import TrialfleetError
from trialfleet_core.protocol.background import Background
from trialfleet_core.protocol.lane import (
    TELL,
    Arrival,
    Commit,
    Drain,
    Fork,
    NextEvent,
    NextSheet,
    Reached,
    Schedule,
    Sheet,
    Start,
    Steps,
    StopTask,
    Withdraw,
    Work,
    payloads_of,
)
from trialfleet_core.protocol.receipts import Entry, Receipt
from trialfleet_core.protocol.tasks import Result, Task


class Diverged(TrialfleetError):
    """Rebuilding a run gave another phase than the recorded one. The cause may be the record or the code."""

    def __init__(self, receipt: Receipt, derived: Commit | None = None) -> None:
        """`derived` is what stands in the receipt's place, or `None` if the protocol asks for other work."""
        super().__init__(
            f"the run cannot continue, because this release does not derive its {receipt.place} as it was "
            "recorded. If `trialfleet verify` accepts the run, the ledger is intact: continue it with the "
            "release that began it, and report this as a bug"
        )
        self.receipt, self.derived = receipt, derived


@dataclass(eq=False)
class _Driver:
    """A lane's generator, and the tasks that it waits for."""

    steps: Steps[Any]
    replicate: int | None
    tasks: Sequence[Task] = ()
    missing: int = 0


@dataclass
class Due:
    """What the protocol has asked for since it was last asked."""

    tasks: list[Task] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    payloads: dict[str, bytes] = field(default_factory=dict)


class Protocol:
    """Give it results with `record`, collect what is due with `take`, and call `committed` once the entries
    taken are durable. A lane does not go past a finished phase until that call, so nothing is measured
    before the receipt for its pick is committed.
    """

    def __init__(
        self,
        steps: Steps[None],
        results: Iterable[Result],
        receipts: Iterable[Receipt],
        read: Callable[[Sequence[str]], Iterable[bytes]] = lambda _: (),
        on_task: Callable[[Task], None] = lambda _: None,
    ) -> None:
        """Rebuild the run up to its last receipt. `read` gives payloads by digest, in order.

        `on_task` is shown every task that the protocol asks for, even one that has its result already.
        """
        self._counted = 0
        self._picks: Counter[str] = Counter()
        self._results = {result.key: result for result in results}
        self._recorded: dict[int | None, deque[Receipt]] = defaultdict(deque)
        for receipt in receipts:
            self._recorded[receipt.replicate].append(receipt)
        self._read, self._on_task = read, on_task
        self._waiting: dict[str, list[_Driver]] = {}
        self._due = Due()
        self._finishing: list[_Driver] = []
        self._committing: list[_Driver] = []
        self._root = _Driver(steps, None)
        self._returned: dict[int, Any] = {}
        # At most one lane of a run starts tasks in the background.
        self._background = Background()
        self._listener: _Driver | None = None
        """That lane, while it waits for an event."""
        self._last_wait: NextEvent | NextSheet | None = None
        self._awaited: set[str] | None = None
        """While the run's own lane waits for a sheet, the keys of the tasks that it asks for."""
        self._outputs: Iterator[Json] | None = None
        self._advance(self._root, None)

    @property
    def idle(self) -> bool:
        """Whether nothing can happen until a result or another schedule comes."""
        in_background = self._listener is not None and self._background.has_work
        return not (self._due.tasks or self._due.entries or self._committing or in_background)

    @property
    def progress(self) -> Json:
        """How far the run has come. It has at least "evaluations", the number of picks with an outcome."""
        own = self._last_wait.progress() if self._last_wait else {}
        return {**own, "evaluations": own.get("evaluations", 0) + self._counted}

    @property
    def has_begun(self) -> bool:
        """Whether a search that picks on demand has begun, so that `progress` counts what it inherited."""
        return self._last_wait is not None

    @property
    def picking(self) -> bool:
        """Whether a search that picks on demand has begun and has not been closed."""
        return self.has_begun and not (self.draining or self._returned)

    @property
    def draining(self) -> bool:
        """Whether the search has been closed, and waits only for the tasks that are running."""
        return self._background.draining

    @property
    def unexplained(self) -> list[Receipt]:
        """Recorded receipts that the protocol has not derived."""
        return [receipt for lane in self._recorded.values() for receipt in lane]

    def wants(self, key: str) -> bool:
        return key in self._waiting or self._background.wants(key) or key in (self._awaited or ())

    def tell(self, sheet: Sheet) -> bool:
        """Take a sheet, whose receipt is then due, or return false if no lane can take it just now."""
        if self._awaited is not None:
            driver, self._awaited = self._root, None
        elif self._listener and isinstance(self._last_wait, NextEvent) and self._last_wait.takes_sheets:
            driver, self._listener = self._listener, None
        else:
            return False
        self._advance(driver, sheet)
        return True

    @property
    def pruned(self) -> Mapping[str, StopTask]:
        """The pruned tasks that have no result yet. Stop one only when every entry so far is committed."""
        return self._background.pruned

    def reached(self, event: Reached) -> None:
        """Have a running evaluation judged. The lane does so at the next `schedule`, if it prunes at all."""
        self._background.reached(event)

    def judging(self, key: str) -> bool:
        """Whether the task has reached a rung at which it has not been judged yet."""
        return self._background.judging(key)

    def record(self, result: Result) -> bool:
        """Take a result if its task is due, and say whether it was. So only a key's first result counts."""
        if self._background.wants(result.key):
            self._background.record(result)
            return True
        drivers = self._waiting.pop(result.key, None)
        if drivers is None:
            return False
        self._results[result.key] = result
        self._counted += self._picks.pop(result.key, 0)
        for driver in drivers:
            driver.missing -= 1
            if not driver.missing:
                self._advance(driver, [self._results[task.key] for task in driver.tasks])
        return True

    def schedule(self, schedule: Schedule) -> None:
        """Let a lane that starts its own tasks act on the results recorded so far, and then on `schedule`."""
        background = self._background
        background.has_news |= schedule != background.schedule
        background.schedule = schedule
        self._notify()

    def take(self) -> Due:
        self._due.tasks += self._background.take_due(waiting=self._listener is not None)
        due, self._due = self._due, Due()
        self._committing += self._finishing
        self._finishing = []
        return due

    def committed(self) -> None:
        drivers, self._committing = self._committing, []
        for driver in drivers:
            self._advance(driver, None)

    def _notify(self) -> None:
        if self._listener and (event := self._background.next_event()):
            driver, self._listener = self._listener, None
            self._advance(driver, event)

    def _advance(self, driver: _Driver, answer: Any) -> None:
        """Run a lane until it has to wait."""
        while True:
            try:
                step = driver.steps.send(answer)
            except StopIteration as end:
                return self._ended(driver, end.value)
            answer = None
            if isinstance(step, Fork):
                return self._fork(step)
            if isinstance(step, Work):
                if self._wait_for(driver, step):
                    return None
                answer = [self._results[task.key] for task in step.tasks]
            elif isinstance(step, Start):
                self._start(step)
            elif isinstance(step, StopTask):
                self._background.stop(step)
            elif isinstance(step, Withdraw):
                self._background.withdraw(step.keys)
            elif isinstance(step, NextSheet):
                if (answer := self._next_sheet(step)) is None:
                    return None
            elif isinstance(step, Drain):
                self._background.drain()
            elif isinstance(step, NextEvent):
                if (answer := self._next_event(driver, step)) is None:
                    return None
            elif self._commit(driver, step):
                return None

    def _start(self, start: Start) -> None:
        missing = [task for task in start.tasks if task.key not in self._results]
        self._due.payloads |= payloads_of(missing)
        for task in start.tasks:
            self._on_task(task)
            self._background.start(task, self._results.get(task.key), start.queued)

    def _next_event(self, driver: _Driver, wait: NextEvent) -> Arrival | Reached | Schedule | Sheet | None:
        background, recorded = self._background, self._recorded[driver.replicate]
        self._last_wait = wait
        if not recorded:
            self._listener = None if (event := background.next_event()) else driver
            return event
        if self._outputs is None:
            self._outputs = map(json.loads, self._read([receipt.output for receipt in recorded]))
        replayed = background.next_recorded(self._outputs)
        if replayed is None or (isinstance(replayed, Sheet) and not wait.takes_sheets):
            raise Diverged(recorded[0])
        return replayed

    def _next_sheet(self, wait: NextSheet) -> Sheet | None:
        self._last_wait = wait
        if not (recorded := self._recorded[None]):
            self._awaited = {task.key for task in wait.tasks}
            self._due.tasks += wait.tasks
            return None
        if recorded[0].phase != TELL:
            raise Diverged(recorded[0])
        [output] = self._read([recorded[0].output])
        return Sheet(json.loads(output)["rows"])

    def _wait_for(self, driver: _Driver, work: Work) -> bool:
        for task in work.tasks:
            self._on_task(task)
        missing = {task.key: task for task in work.tasks if task.key not in self._results}
        if missing and (recorded := self._recorded[driver.replicate]):
            raise Diverged(recorded[0])
        for key, task in missing.items():
            if key not in self._waiting:
                self._due.tasks.append(task)
            self._waiting.setdefault(key, []).append(driver)
        if missing:
            self._due.payloads |= work.payloads
        self._picks.update(unmeasured := [key for key in work.picks if key in missing])
        self._counted += len(work.picks) - len(unmeasured)
        driver.tasks, driver.missing = work.tasks, len(missing)
        return bool(missing)

    def _commit(self, driver: _Driver, commit: Commit) -> bool:
        self._background.committed()
        if recorded := self._recorded[driver.replicate]:
            if (receipt := recorded.popleft()).entry != commit.entry:
                raise Diverged(receipt, commit)
            return False
        self._due.entries.append(commit.entry)
        self._due.payloads |= commit.payloads
        self._finishing.append(driver)
        return True

    def _fork(self, fork: Fork) -> None:
        self._root.missing, self._returned = len(fork.replicates), {}
        for replicate, steps in enumerate(fork.replicates):
            self._advance(_Driver(steps, replicate), None)

    def _ended(self, driver: _Driver, value: Any) -> None:
        if driver.replicate is None:
            return
        self._returned[driver.replicate] = value
        self._background = Background()  # a task that the lane left without a result is no longer wanted
        if len(self._returned) == self._root.missing:
            self._advance(self._root, [self._returned[index] for index in sorted(self._returned)])
