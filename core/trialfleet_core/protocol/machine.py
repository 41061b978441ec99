"""The state machine that drives a run's lanes."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialfleet_core.errors import TrialfleetError
from trialfleet_core.protocol.lane import Commit, Fork, Steps, Work
from trialfleet_core.protocol.receipts import Entry, Receipt
from trialfleet_core.protocol.tasks import Result, Task


class Diverged(TrialfleetError):
    """Rebuilding a run gave another phase than the recorded one. The cause may be the record or the code."""

    def __init__(self, receipt: Receipt) -> None:
        super().__init__(
            f"the run cannot continue, because this release does not derive its {receipt.place} as it was "
            "recorded. If `trialfleet verify` accepts the run, the ledger is intact: continue it with the "
            "release that began it, and report this as a bug"
        )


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

    def __init__(self, steps: Steps[None], results: Iterable[Result], receipts: Iterable[Receipt]) -> None:
        self.evaluations = 0
        """How many picks have an outcome, to show progress."""
        self._picks: Counter[str] = Counter()
        self._results = {result.key: result for result in results}
        self._recorded: dict[int | None, deque[Receipt]] = defaultdict(deque)
        for receipt in receipts:
            self._recorded[receipt.replicate].append(receipt)
        self._waiting: dict[str, list[_Driver]] = {}
        self._due = Due()
        self._finishing: list[_Driver] = []
        self._committing: list[_Driver] = []
        self._root = _Driver(steps, None)
        self._returned: dict[int, Any] = {}
        self._advance(self._root, None)

    @property
    def idle(self) -> bool:
        """Whether nothing can happen until a result comes."""
        return not (self._due.tasks or self._due.entries or self._committing)

    def wants(self, key: str) -> bool:
        return key in self._waiting

    def record(self, result: Result) -> bool:
        """Take a result if its task is due, and say whether it was. So only a key's first result counts."""
        drivers = self._waiting.pop(result.key, None)
        if drivers is None:
            return False
        self._results[result.key] = result
        self.evaluations += self._picks.pop(result.key, 0)
        for driver in drivers:
            driver.missing -= 1
            if not driver.missing:
                self._advance(driver, [self._results[task.key] for task in driver.tasks])
        return True

    def take(self) -> Due:
        due, self._due = self._due, Due()
        self._committing += self._finishing
        self._finishing = []
        return due

    def committed(self) -> None:
        drivers, self._committing = self._committing, []
        for driver in drivers:
            self._advance(driver, None)

    def _advance(self, driver: _Driver, answer: Any) -> None:
        """Run a lane until it has to wait."""
        while True:
            try:
                step = driver.steps.send(answer)
            except StopIteration as end:
                return self._ended(driver, end.value)
            if isinstance(step, Fork):
                return self._fork(step)
            if isinstance(step, Work):
                if self._wait_for(driver, step):
                    return None
                answer = [self._results[task.key] for task in step.tasks]
            elif self._commit(driver, step):
                return None
            else:
                answer = None

    def _wait_for(self, driver: _Driver, work: Work) -> bool:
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
        self.evaluations += len(work.picks) - len(unmeasured)
        driver.tasks, driver.missing = work.tasks, len(missing)
        return bool(missing)

    def _commit(self, driver: _Driver, commit: Commit) -> bool:
        if recorded := self._recorded[driver.replicate]:
            if (receipt := recorded.popleft()).entry != commit.entry:
                raise Diverged(receipt)
            return False
        self._due.entries.append(commit.entry)
        self._due.payloads |= commit.payloads
        self._finishing.append(driver)
        return True

    def _fork(self, fork: Fork) -> None:
        self._root.missing = len(fork.replicates)
        for replicate, steps in enumerate(fork.replicates):
            self._advance(_Driver(steps, replicate), None)

    def _ended(self, driver: _Driver, value: Any) -> None:
        if driver.replicate is None:
            return
        self._returned[driver.replicate] = value
        if len(self._returned) == self._root.missing:
            self._advance(self._root, [self._returned[index] for index in sorted(self._returned)])
