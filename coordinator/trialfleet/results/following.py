"""Following a run as it grows: its records are kept in memory, and only new ones are read from the ledger."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trialfleet.ledger.records import Attempt, AttemptState, RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import ArmForecast, History
from trialfleet_core.digests import Json
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.steps import STEP, AttemptSteps, Step
from trialfleet_core.protocol.tasks import Position, Result, Task

T = TypeVar("T")


@dataclass
class _Parsed:
    """What has been parsed from the first `receipts` receipts of a run."""

    receipts: int = 0
    items: list[Any] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Follower:
    """It may be used from several threads."""

    def __init__(self, ledger: Ledger, run: str) -> None:
        self._ledger, self._run = ledger, run
        self._lock = threading.Lock()
        self._receipts: list[Receipt] = []
        self._results: dict[str, Result] = {}
        self._last_arrival = 0
        self._attempts: dict[int, Attempt] = {}
        self._unreported: set[int] = set()
        """The attempts that can still change. One that was lost may report later."""
        self._parsed: dict[object, _Parsed] = defaultdict(_Parsed)
        self._outcomes: dict[str, Outcome | None] = {}
        self._steps: dict[str, AttemptSteps] = defaultdict(AttemptSteps)
        self._last_step = 0
        self._history: History | None = None
        self._condition: tuple[object, ...] = ()

    def history(self) -> History:
        """The run as it is now. As long as only its clock or its lease changes, it is the same object."""
        with self._lock:
            row = self._ledger.run(self._run)
            # If a read fails halfway, the next call makes a new snapshot whatever it finds.
            history, self._history = self._history, None
            if history is None or row.writes != history.row.writes:
                # In this order, each read finds every record that the one before it refers to.
                changes = [self._read_receipts(), self._read_results(), self._read_attempts()]
                history = None if any(changes) else history
            if history is None or self._condition != (row.state, row.reason, row.held_up):
                history = self._snapshot(row)
            history.row, self._history = row, history
            self._condition = row.state, row.reason, row.held_up
            return history

    def running_steps(self) -> dict[str, list[Step]]:
        """The steps so far of each task that had no result in the last `history`, by its key."""
        with self._lock:
            for row in self._ledger.live_records(self._run, after=self._last_step, name=STEP):
                self._steps[row.key].add(row.attempt, row.body)
                self._last_step = row.id
            for key in [key for key in self._steps if key in self._results]:
                del self._steps[key]
            return {key: steps.joined() for key, steps in self._steps.items()}

    def _read_receipts(self) -> bool:
        new = self._ledger.receipts_after(self._run, len(self._receipts) - 1)
        self._receipts += new
        return bool(new)

    def _read_results(self) -> bool:
        """A result that came after the last receipt read is left for next time, since its pick is unknown."""
        before, last = len(self._results), self._receipts[-1].seq
        found, arrival = self._ledger.results_after(self._run, self._last_arrival)
        new = [result for result, after in found if after <= last]
        self._results.update((result.key, result) for result in new)
        self._last_arrival = max(arrival - len(found) + len(new), 0)
        return len(self._results) > before

    def _read_attempts(self) -> bool:
        changed, last = False, next(reversed(self._attempts), 0)
        for attempt in self._ledger.attempts_after(self._run, last, sorted(self._unreported)):
            changed = changed or attempt != self._attempts.get(attempt.number)
            self._attempts[attempt.number] = attempt
            if attempt.state in (AttemptState.OPEN, AttemptState.LOST):
                self._unreported.add(attempt.number)
            else:
                self._unreported.discard(attempt.number)
        return changed

    def _snapshot(self, row: RunRow) -> History:
        history = _Snapshot(self._ledger, row, self._parsed, self._outcomes)
        history.receipts, history.results = list(self._receipts), dict(self._results)
        history.attempts = list(self._attempts.values())
        history.picks  # noqa: B018 (made now, before a later snapshot adds to what has been parsed)
        return history


class _Snapshot(History):
    """A history that parses only what the run's earlier snapshots have not."""

    def __init__(
        self, ledger: Ledger, row: RunRow, parsed: dict[object, _Parsed], outcomes: dict[str, Outcome | None]
    ) -> None:
        super().__init__(ledger, row)
        self._parsed, self._outcomes = parsed, outcomes

    def _accumulated(self, name: object, read: Callable[[History], Iterable[T]]) -> Iterator[T]:
        """What `read` gives for the whole run. It is shown only the receipts that it has not seen."""
        with (parsed := self._parsed[name]).lock:
            if parsed.receipts < len(self.receipts):
                part = History(self.source, self.row)
                part.plan, part.results = self.plan, self.results
                part.receipts = self.receipts[parsed.receipts :]
                parsed.items = [*parsed.items, *read(part)]
                parsed.receipts = len(self.receipts)
            return iter(parsed.items)

    def picking_outputs(self) -> Iterator[tuple[Receipt, Json]]:
        return self._accumulated("picks", History.picking_outputs)

    def tasks(self, *phases: str) -> Iterator[tuple[Receipt, Task]]:
        return self._accumulated(phases, lambda part: part.tasks(*phases))

    def forecasts(self) -> Iterator[ArmForecast]:
        return self._accumulated("forecasts", History.forecasts)

    def cards(self) -> Iterator[tuple[Position, list[Json]]]:
        return self._accumulated("cards", History.cards)

    def _outcome(self, key: str) -> Outcome | None:
        if (result := self.results.get(key)) is None:
            return None
        if (outcome := self._outcomes.get(result.digest)) is None:
            outcome = self._outcomes[result.digest] = super()._outcome(key)
        return outcome
