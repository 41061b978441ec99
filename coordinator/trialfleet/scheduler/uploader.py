"""Keeping in the broker the blobs that a run's attempts need. Any of them can be uploaded again."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trialfleet.ledger.store import Ledger
from trialfleet_broker.interface import PIECE_BYTES, Broker
from trialfleet_core.errors import Refused, Unreachable
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.tasks import Task
from trialfleet_workers.runtime.blobs import BlobCache


@dataclass
class LargeUpload:
    digest: str
    size: int
    offset: int = 0
    body: bytes | None = None
    """It is dropped after an error, so that a run that is waiting for the broker does not hold it in RAM."""


class BlobUploader:
    """A job's blobs stay in the broker for the whole run, and a task's until no open attempt needs them."""

    def __init__(self, ledger: Ledger, broker: Broker, scope: str, cache: BlobCache) -> None:
        self._ledger, self._broker, self._scope, self.cache = ledger, broker, scope, cache
        self.large: LargeUpload | None = None
        """The blob that is being uploaded piece by piece."""
        self._uncommitted: dict[str, bytes] = {}
        self._derived: dict[str, bytes] = {}
        """Blobs that the ledger does not have, for as long as the broker must."""
        self._most_needs = 0
        """The most derived blobs that one task has needed."""
        self._jobs: set[str] = set()
        self._job_blobs: set[str] = set()
        self._attempt_blobs: dict[int, list[str]] = {}
        self._references: Counter[str] = Counter()
        self._uploaded: set[str] = set()
        self._missing: set[str] = set()
        self._begun: set[str] = set()
        """Blobs that were uploaded, in whole or in part, since nothing was last missing."""
        self._released: dict[str, None] = {}
        """Blobs that no open attempt needs, in the order in which they were last needed."""

    @property
    def complete(self) -> bool:
        return not self._missing

    def unrecorded(self, payloads: Mapping[str, bytes]) -> dict[str, bytes]:
        """Cache new payloads, most of which are uploaded soon, and return them for the caller to record."""
        new = {digest: body for digest, body in payloads.items() if self.cache.get(digest) is None}
        for digest, body in new.items():
            self.cache.put(digest, body, len(body))
        self._uncommitted |= new
        return new

    def committed(self) -> None:
        self._uncommitted = {}

    def read(self, digest: str) -> bytes | None:
        body: bytes | None = (
            self._uncommitted.get(digest) or self._derived.get(digest) or self.cache.get(digest)
        )
        return self._ledger.payloads([digest]).get(digest) if body is None else body

    def require(self, attempt: int, tasks: Sequence[Task], messages: Iterable[TaskMessage]) -> None:
        job = tasks[0].job
        for task in tasks:
            self._derived |= task.derived
            self._most_needs = max(self._most_needs, len(task.derived))
        if job.digest not in self._jobs:
            self._jobs.add(job.digest)
            self._job_blobs |= {job.digest, *job.needs}
            self._missing |= self._job_blobs - self._uploaded
        needs = [digest for message in messages for digest in message.needs]
        self._attempt_blobs.setdefault(attempt, []).extend(needs)
        self._references.update(needs)
        for digest in needs:
            self._released.pop(digest, None)
        self._missing.update(digest for digest in needs if digest not in self._uploaded)

    def release(self, attempt: int) -> None:
        for digest in self._attempt_blobs.pop(attempt, ()):
            self._references[digest] -= 1
            if self._references[digest] <= 0:
                del self._references[digest]
                self._released[digest] = None

    def take_unneeded(self) -> set[str]:
        """Blobs that the caller should delete from the broker."""
        # The next decision needs most of the last one's blocks of evidence again, so the latest are kept.
        kept = [digest for digest in self._released if digest in self._derived and digest in self._uploaded]
        kept = kept[-3 * self._most_needs :]  # enough for three arms
        unneeded = self._released.keys() - kept - self._job_blobs
        self._released = dict.fromkeys(kept)
        for digest in unneeded:
            self._derived.pop(digest, None)
        for blobs in (self._uploaded, self._missing, self._begun):
            blobs -= unneeded
        if self.large and self.large.digest in unneeded:
            self.large = None
        return unneeded

    def start_again(self) -> None:
        """The broker has lost blobs, so assume that it has none."""
        self.large, self._uploaded, self._begun = None, set(), set()
        self._missing = self._job_blobs | set(self._references)

    def upload_some(self) -> None:
        """Upload about one piece's worth of what is missing. At most one large blob is in RAM at a time."""
        try:
            if self.large is None:
                self._upload_small_blobs()
            if self.large is not None:
                self._upload_piece(self.large)
        except Refused:
            self._undo()
            raise
        except Unreachable:
            if self.large:
                self.large.body = None
            raise
        if self.complete:
            self._begun.clear()

    def _upload_small_blobs(self) -> None:
        """Stop at a piece's worth, or at the first large blob, which becomes `large`."""
        blobs, handled, size = {}, set(), 0
        for digest in sorted(self._missing):
            if (body := self.read(digest)) is not None:  # if the ledger lacks it, its task reports that
                if len(body) > PIECE_BYTES:
                    self.large = LargeUpload(digest, len(body), body=body)
                    break
                blobs[digest], size = body, size + len(body)
            handled.add(digest)
            if size >= PIECE_BYTES:
                break
        self._begun |= handled
        if blobs:
            self._broker.put(self._scope, blobs)
        self._uploaded |= handled
        self._missing -= handled

    def _upload_piece(self, large: LargeUpload) -> None:
        self._begun.add(large.digest)
        large.body = large.body or self.read(large.digest) or b""
        large.offset = self._broker.put_piece(self._scope, large.digest, large.body, large.offset)
        if large.offset >= len(large.body):
            self._uploaded.add(large.digest)
            self._missing.discard(large.digest)
            self.large = None

    def _undo(self) -> None:
        """Delete an upload that did not fit. It would keep the broker full, and so stop every other run."""
        begun, self._begun, self.large = self._begun, set(), None
        self._uploaded -= begun
        self._missing |= begun
        with suppress(Unreachable):
            self._broker.forget(self._scope, (), (), begun)
