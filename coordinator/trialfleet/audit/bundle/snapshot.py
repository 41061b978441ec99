"""Verifying a run while noting what that reads, which is all that a copy of the run needs."""

from collections.abc import Collection

from trialfleet.audit import verification
from trialfleet.ledger.records import Attempt
from trialfleet.results.history import History
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Result


class Snapshot:
    """A verified and consistent view of a run that may still be running. It has no sealed files."""

    def __init__(self, history: History, head: str | None = None) -> None:
        """`head` is a hash that must be in its chain."""
        self._history = history
        self._receipts = history.receipts  # read first, so every result that they refer to is read below
        self._results = history.source.results(history.row.id)
        self._read: set[str] = set()
        self.head = verification.verify(History(self, history.row), head, sealed=False).head
        self.digests = sorted(self._read)
        """Those of the run's payloads."""

    def receipts(self, run: str, last: bool = False) -> list[Receipt]:
        return self._receipts[-1:] if last else self._receipts

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]:
        self._read.update(digests)
        return self._history.source.payloads(digests)

    def results(self, run: str) -> list[tuple[Result, int]]:
        return self._results

    def attempts(self, run: str) -> list[Attempt]:
        return self._history.attempts
