"""What an attempt reports while it runs, and what the coordinator answers."""

import threading
from bisect import bisect_right
from collections.abc import Callable

from trialfleet_broker.interface import PIECE_BYTES
from trialfleet_core.digests import Json, encode
from trialfleet_core.protocol.messages import LiveRecord

MAX_RECORD_BYTES = 64 * 1024
MAX_ATTEMPT_BYTES = 32 * 2**20
ANSWER_SECONDS = 10
"""How long an evaluation waits at a rung for a coordinator that does not answer, before it goes on."""


class LiveChannel:
    """One attempt's live records. Its tasks add them, and the worker sends them from another thread."""

    def __init__(self, on_record: Callable[[], None] | None = None) -> None:
        """Without `on_record`, nobody sends the records, and so nothing waits for an answer."""
        self.records: list[LiveRecord] = []
        self.task = 0
        """The position, in the attempt, of the task that is running."""
        self.pruned = threading.Event()
        self.messages: tuple[Json, ...] = ()
        """See `Answer.messages`."""
        self.save_work: Callable[[], None] = lambda: None
        """What the running task wants done before it is handed back to the coordinator."""
        self._on_record = on_record
        self._changed = threading.Condition()
        self._bytes = [0]
        """The size of the first n records, for each n."""
        self._awaited = self._answered = self._recorded = 0

    @property
    def was_judged(self) -> bool:
        """Whether any record has needed an answer."""
        return self._awaited > 0

    @property
    def awaits_answer(self) -> bool:
        return self._answered < self._awaited and not self.pruned.is_set()

    def add(self, name: str, body: Json, needs_answer: bool = False) -> bool:
        """Return false if the record is too large to send. One that needs an answer always has room."""
        size = len(encode(body))
        with self._changed:
            if not needs_answer and (size > MAX_RECORD_BYTES or self._bytes[-1] + size > MAX_ATTEMPT_BYTES):
                return False
            self._bytes.append(self._bytes[-1] + size)
            self.records.append(LiveRecord(self.task, name, body))
            if needs_answer and self._on_record:
                self._awaited = len(self.records)
        if self._on_record:
            self._on_record()
        return True

    def batch(self, first: int) -> list[LiveRecord]:
        """As many records from this position on as fit in one update."""
        with self._changed:
            end = bisect_right(self._bytes, self._bytes[first] + PIECE_BYTES // 2) - 1
            return self.records[first : max(end, first + 1)]

    def answer(self, records: int, pruned: bool, messages: tuple[Json, ...] = ()) -> None:
        """The coordinator has acted on so many records."""
        with self._changed:
            if pruned:
                self.pruned.set()
            self.messages = messages or self.messages
            self._answered, self._recorded = max(self._answered, records), max(self._recorded, records)
            self._changed.notify_all()

    def stop_waiting(self) -> None:
        with self._changed:
            self._answered = len(self.records)
            self._changed.notify_all()

    def wait_until_recorded(self, stop: threading.Event) -> bool:
        """Wait, however long, until the ledger has every record. Return false if the task is unwanted."""
        with self._changed:
            records = len(self.records) if self._on_record else 0
            while self._recorded < records and not (stop.is_set() or self.pruned.is_set()):
                self._changed.wait(1)
        return not (stop.is_set() or self.pruned.is_set())

    def wait_for_answer(self) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self.awaits_answer, ANSWER_SECONDS):
                self.stop_waiting()
