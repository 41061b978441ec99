"""What a plug-in may use, and report, while it does one task."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.steps import STEP, StepLog
from trialfleet_core.protocol.trees import Changes
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.prune import Prune
from trialfleet_workers.artifacts.storage import Storage
from trialfleet_workers.plugins.caps import CapTracker
from trialfleet_workers.plugins.live import LiveChannel

T = TypeVar("T")


class Blobs(Protocol):
    """Blobs by digest. The bytes have been checked against the digest."""

    def read(self, digest: str) -> bytes: ...

    def parsed(self, digest: str, parse: Callable[[bytes], T]) -> T: ...


@dataclass(frozen=True)
class Slot:
    """One unit of a worker's concurrency, which runs one task at a time."""

    scratch: Path
    """A folder for temporary files, removed when the worker ends, or by the next one if it is killed."""
    allow: Collection[str] | None = None
    """The isolation kinds that this worker accepts; `None` for all."""
    gpu: str | None = None
    """The value of `CUDA_VISIBLE_DEVICES` that belongs to this slot alone."""


@dataclass
class Context:
    blobs: Blobs
    needs: Collection[str]
    slot: Slot
    data: Json = field(default_factory=dict)
    """What `bind` put in its traits."""
    prepared: Json = field(default_factory=dict)
    """What `prepare` returned at the start of the run."""
    sealed: Manifest = field(default_factory=dict)
    """The sealed files, in the final measurements alone."""
    attempt: int = 0
    """How many earlier attempts at this task gave an invalid reply, or were killed."""
    earlier: str | None = None
    """The digest of the calls that the last failed attempt at this task recorded."""
    secrets: Mapping[str, bool] = field(default_factory=dict)
    """Variables whose values must not be recorded, and whether programs are also denied them."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Set when the task is no longer wanted: end any program, and raise a `Fault` of kind `STOPPED`."""
    storage: Storage | None = None
    """Keeps artifacts and checkpoints, if the traits say `stores_files` and the task is not sealed."""
    written_order: Sequence[str] = ()
    """See `Plan.written_order`."""
    steering: Sequence[str] = ()
    """For a proposal, the user's steering messages. An agent replaces them by all that it was given."""
    traceparent: str | None = None
    """The attempt's span, in the W3C's format, if the run is traced."""
    check: Callable[[Changes, Mapping[str, bytes], int], Outcome] | None = None
    """If the traits allow `checks`: scores a tree, given its changes, its new blobs and a seed."""
    allowance: CapTracker | None = None
    """What the budget lets this attempt spend on models, if that is less than its worst case."""
    on_spend: Callable[[Usage], None] = lambda amount: None
    """Told of each change to `spent`, and of a call before it is made. It may block, or set `stop`."""

    # The rest is recorded with the result, or with the attempt if the task ends in a fault.
    observed: Json = field(default_factory=dict)
    """A few small facts that the worker observed itself, and did not take from a program's output."""
    attachments: dict[str, bytes] = field(default_factory=dict)
    """Larger records by name: "stdout", "stderr", "calls"."""
    spent: Usage = field(default_factory=Usage)
    """What models cost. Add a call's worst case before making it, and correct that when usage is known."""
    limits_reached: set[str] = field(default_factory=set)
    """The keys of the limits and caps that cut the task short."""

    # These serve what a task reports while it runs.
    prune: Prune | None = None
    """The study's `[prune]` table."""
    reduce: Mapping[str, str] = field(default_factory=dict)
    """For the metrics that have the key `reduce`: "last", "min" or "max"."""
    step_log: StepLog = field(default_factory=StepLog)
    step_lock: threading.Lock = field(default_factory=threading.Lock)
    channel: LiveChannel = field(default_factory=LiveChannel)

    @property
    def pruned(self) -> threading.Event:
        """Set when the coordinator has pruned this evaluation: end it, and return `Outcome("pruned")`."""
        return self.channel.pruned

    def report_step(self, step: float, values: Mapping[str, object]) -> None:
        """Record the numbers among `values` for a step. Any thread may call it, and it never blocks."""
        with self.step_lock:
            rungs = self.step_log.rungs_reached
            if not self.sealed and (kept := self.step_log.add(step, values)):
                self.channel.add(STEP, dict(kept), self.step_log.rungs_reached > rungs)

    def should_prune(self) -> bool:
        """Whether the evaluation is pruned. After a step at which it is judged, wait for the decision."""
        self.channel.wait_for_answer()
        return self.pruned.is_set()

    def report(self, name: str, body: Json) -> bool:
        """Send a record to the ledger now, without blocking. Return false if it is too large to send."""
        return self.channel.add(name, body)

    def as_written(self, names: Sequence[str]) -> list[str]:
        """Metrics' names in the order in which values without names are read."""
        return sorted(names, key=self.written_order.index) if self.written_order else list(names)

    def blob(self, digest: str) -> bytes:
        return self.blobs.read(self._allowed(digest))

    def parsed(self, digest: str, parse: Callable[[bytes], T]) -> T:
        """`parse(self.blob(digest))`, kept for later tasks. The value is shared: do not change it."""
        return self.blobs.parsed(self._allowed(digest), parse)

    def _allowed(self, digest: str) -> str:
        if digest not in self.needs:
            raise Fault(
                f"a task asked for the blob {digest[:12]}, which was not pinned for it", FaultKind.FATAL
            )
        return digest
