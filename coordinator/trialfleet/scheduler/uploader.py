"""Which blobs the broker holds for a run. The ledger has them all, so any can be put back."""

from collections import Counter
from collections.abc import Iterable, Mapping

from trialfleet.ledger.store import Ledger, chunks
from trialfleet_broker.interface import Broker
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.tasks import Job
from trialfleet_workers.runtime.blobs import BlobCache

_AT_ONCE = 32


class BlobUploader:
    """A job's blobs stay for the whole run, and a task's own until no open attempt needs them."""

    def __init__(self, ledger: Ledger, broker: Broker, scope: str) -> None:
        self._ledger, self._broker, self._scope = ledger, broker, scope
        self.cache = BlobCache(None)
        self._unwritten: dict[str, bytes] = {}
        self._shipped: set[str] = set()
        self._jobs: set[str] = set()
        self._lasting: set[str] = set()
        self._held: dict[int, list[str]] = {}
        self._users: Counter[str] = Counter()
        self._missing: set[str] = set()
        self._spent: set[str] = set()

    def unrecorded(self, payloads: Mapping[str, bytes]) -> dict[str, bytes]:
        """Those not seen lately, for the caller to record. They stay at hand: most are soon shipped."""
        new = {digest: body for digest, body in payloads.items() if self.cache.recall(digest) is None}
        for digest, body in new.items():
            self.cache.remember(digest, body, len(body))
        self._unwritten |= new
        return new

    def written(self) -> None:
        self._unwritten = {}

    def read(self, digest: str) -> bytes | None:
        body: bytes | None = self._unwritten.get(digest) or self.cache.recall(digest)
        return self._ledger.payloads([digest]).get(digest) if body is None else body

    def hold(self, attempt: int, job: Job, items: Iterable[TaskMessage]) -> None:
        if job.digest not in self._jobs:
            self._jobs.add(job.digest)
            self._lasting |= {job.digest, *job.needs}
            self._missing |= self._lasting - self._shipped
        needs = [digest for item in items for digest in item.needs]
        self._held.setdefault(attempt, []).extend(needs)
        self._users.update(needs)
        self._missing.update(digest for digest in needs if digest not in self._shipped)

    def release(self, attempt: int) -> None:
        for digest in self._held.pop(attempt, ()):
            self._users[digest] -= 1
            if self._users[digest] <= 0:
                del self._users[digest]
                self._spent.add(digest)

    def take_spent(self) -> set[str]:
        spent, self._spent = (
            {d for d in self._spent if d not in self._users and d not in self._lasting},
            set(),
        )
        self._shipped -= spent
        self._missing -= spent
        return spent

    def emptied(self) -> None:
        self._shipped.clear()
        self._missing = self._lasting | set(self._users)

    def ship(self) -> None:
        for some in chunks(sorted(self._missing), _AT_ONCE):
            blobs = {digest: body for digest in some if (body := self.cache.recall(digest)) is not None}
            if blobs := blobs | self._ledger.payloads([digest for digest in some if digest not in blobs]):
                self._broker.put(self._scope, blobs)
            self._shipped.update(some)
            self._missing.difference_update(some)
