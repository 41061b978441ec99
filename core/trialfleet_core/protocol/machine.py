"""The state machine that drives a run's lanes."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.lane import Commit, Fork, Steps, Work
from trialfleet_core.protocol.receipts import Entry, Receipt
from trialfleet_core.protocol.tasks import Result, Task


@dataclass(eq=False)
class _Thread:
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
    """Feed it results with `record`, collect what is due with `take`, and call `committed` once the entries
    taken are durable. A lane stands still between a finished phase and that call: this is the firewall.
    """

    def __init__(self, steps: Steps[None], results: Iterable[Result], receipts: Iterable[Receipt]) -> None:
        self.evaluations = 0
        """How many picks have an outcome, to show progress."""
        self._picks: Counter[str] = Counter()
        self._results = {result.key: result for result in results}
        self._recorded: dict[int | None, deque[Receipt]] = defaultdict(deque)
        for receipt in receipts:
            self._recorded[receipt.replicate].append(receipt)
        self._waiting: dict[str, list[_Thread]] = {}
        self._due = Due()
        self._finishing: list[_Thread] = []
        self._committing: list[_Thread] = []
        self._root = _Thread(steps, None)
        self._returned: dict[int, Any] = {}
        self._advance(self._root, None)

    @property
    def idle(self) -> bool:
        """Whether nothing can happen until a result comes."""
        return not (self._due.tasks or self._due.entries or self._committing)

    def wants(self, key: str) -> bool:
        return key in self._waiting

    def record(self, result: Result) -> bool:
        """Take a result, unless its task is not due. So the first result for a key wins."""
        threads = self._waiting.pop(result.key, None)
        if threads is None:
            return False
        self._results[result.key] = result
        self.evaluations += self._picks.pop(result.key, 0)
        for thread in threads:
            thread.missing -= 1
            if not thread.missing:
                self._advance(thread, [self._results[task.key] for task in thread.tasks])
        return True

    def take(self) -> Due:
        due, self._due = self._due, Due()
        self._committing += self._finishing
        self._finishing = []
        return due

    def committed(self) -> None:
        threads, self._committing = self._committing, []
        for thread in threads:
            self._advance(thread, None)

    def _advance(self, thread: _Thread, answer: Any) -> None:
        """Run a lane until it has to wait."""
        while True:
            try:
                step = thread.steps.send(answer)
            except StopIteration as end:
                return self._ended(thread, end.value)
            if isinstance(step, Fork):
                return self._fork(step)
            if isinstance(step, Work):
                if self._wait_for(thread, step):
                    return None
                answer = [self._results[task.key] for task in step.tasks]
            elif self._commit(thread, step):
                return None
            else:
                answer = None

    def _wait_for(self, thread: _Thread, work: Work) -> bool:
        missing = {task.key: task for task in work.tasks if task.key not in self._results}
        if missing and (recorded := self._recorded[thread.replicate]):
            raise Corrupt(f"{recorded[0].place} is committed, but the ledger lacks a result that it needs")
        for key, task in missing.items():
            if key not in self._waiting:
                self._due.tasks.append(task)
            self._waiting.setdefault(key, []).append(thread)
        if missing:
            self._due.payloads |= work.payloads
        self._picks.update(unmeasured := [key for key in work.picks if key in missing])
        self.evaluations += len(work.picks) - len(unmeasured)
        thread.tasks, thread.missing = work.tasks, len(missing)
        return bool(missing)

    def _commit(self, thread: _Thread, commit: Commit) -> bool:
        if recorded := self._recorded[thread.replicate]:
            if (receipt := recorded.popleft()).entry != commit.entry:
                raise Corrupt(f"{receipt.place} is not what the run's study and results give")
            return False
        self._due.entries.append(commit.entry)
        self._due.payloads |= commit.payloads
        self._finishing.append(thread)
        return True

    def _fork(self, fork: Fork) -> None:
        self._root.missing = len(fork.replicates)
        for replicate, steps in enumerate(fork.replicates):
            self._advance(_Thread(steps, replicate), None)

    def _ended(self, thread: _Thread, value: Any) -> None:
        if thread.replicate is None:
            return
        self._returned[thread.replicate] = value
        if len(self._returned) == self._root.missing:
            self._advance(self._root, [self._returned[index] for index in sorted(self._returned)])
