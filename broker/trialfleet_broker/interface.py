"""The broker as coordinators and workers see it. All that it holds may be lost at any time."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Protocol

from trialfleet_core.protocol.messages import Answer, AttemptMessage, Report, Update

PIECE_BYTES = 500_000
"""The most blob data in one command to the broker. A piece crosses even a slow link within the timeout."""
RECEIVED_AT_ONCE = 64
"""If `receive` returns this many entries, more may be waiting."""


class Claim(StrEnum):
    """The state of an attempt in the broker."""

    OFFERED = "offered"  # it was sent, and no worker has claimed it
    HELD = "held"  # a worker is running it
    LAPSED = "lapsed"  # a worker claimed it and stopped renewing the claim
    DONE = "done"  # its report was published
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Generation:
    """Identifies the broker's contents. A broker that has been emptied has a new id, and an age of zero."""

    id: str
    age_seconds: float


@dataclass(frozen=True)
class Member:
    """A live coordinator, or a worker that is able to take tasks. A coordinator has no queues."""

    name: str
    queues: Sequence[str] = ()
    slots: int = 0


@dataclass(frozen=True)
class WorkerProblem:
    """Why a worker takes no tasks or, if `run` is set, why it cannot go on with a task of that run."""

    worker: str
    queues: Sequence[str]
    problem: str
    run: str | None = None

    def __str__(self) -> str:
        effect = f"is held up in a task of {self.run}" if self.run else "takes no tasks"
        return f"the worker {self.worker} {effect}: {self.problem}"


@dataclass(frozen=True)
class Received:
    """The messages that a worker had received when it found that the broker had been emptied."""

    worker: str
    generation: str
    first_seen: dict[str, float]
    """The age of each recent generation when this process first saw it."""
    ids: frozenset[str]
    forgotten: dict[str, int]
    """For each run, the highest attempt that was received too long ago to be in `ids`."""


def slots_serving(queue: str, members: Iterable[Member]) -> int:
    return sum(member.slots for member in members if queue in member.queues or "*" in member.queues)


class Lease(Protocol):
    """The lock that decides which process should own a run. The ledger's epoch enforces the decision."""

    def hold(self) -> str | None:
        """Take or renew the lease, and return its domain. Return `None` if another process has it.

        The domain names the place where the lock is kept: one generation of one Redis, or one folder.
        A free lease proves that its last holder is gone only if that holder used the same domain.
        """

    def release(self) -> None: ...


class Broker(ABC):
    """Any method may raise `Unreachable`. A `scope` names one run of one ledger."""

    embedded: ClassVar[bool] = False
    """Whether its only workers are threads of the coordinator's process."""

    @abstractmethod
    def generation(self) -> Generation: ...

    @abstractmethod
    def members(self) -> list[Member]: ...

    @abstractmethod
    def announce(self, member: Member, seconds: float) -> None:
        """List `member` for this many seconds from now. Zero takes it off the list."""

    @abstractmethod
    def problems(self) -> list[WorkerProblem]: ...

    @abstractmethod
    def announce_problem(self, problem: WorkerProblem, seconds: float) -> None:
        """List `problem` for this many seconds from now. Zero takes it off the list."""

    # For coordinators

    @abstractmethod
    def lease(self, scope: str, owner: str, seconds: float) -> Lease: ...

    @abstractmethod
    def put(self, scope: str, blobs: Mapping[str, bytes]) -> None:
        """Store blobs of at most `PIECE_BYTES` each."""

    def put_piece(self, scope: str, digest: str, blob: bytes, offset: int) -> int:
        """Store the piece of a larger blob that starts at `offset`, and return the next piece's offset.

        The blob can be fetched once that offset is its length.
        """
        self.put(scope, {digest: blob})
        return len(blob)

    @abstractmethod
    def send(self, messages: Sequence[tuple[str, AttemptMessage]]) -> None:
        """Offer each attempt for one claim, and put its message on the queue named beside it.

        After `Refused`, no message was queued. After any other error, some may have been.
        """

    def admit(self, scope: str, epoch: int, workers: Collection[str] | None) -> None:  # noqa: B027
        """Let only these workers claim the run's attempts, unless an owner with a later epoch has said who.

        The owner then knows whom to ask if the broker is emptied. Until it has said, no worker may claim.
        With `None`, the owner of this epoch is leaving, and any worker may. A broker that cannot be
        emptied needs none of this.
        """

    def cap_epoch(self, scope: str, epoch: int) -> None:  # noqa: B027
        """Lower the epoch that `admit` remembers to the ledger's, which a restore may have set back."""

    def received(self) -> dict[str, Received]:
        """What each worker last gave to `publish_received`."""
        return {}

    @abstractmethod
    def queued(self, queue: str) -> Collection[str]:
        """The ids of the messages that were on the queue a moment ago."""

    @abstractmethod
    def claims(self, scope: str, attempts: Sequence[int]) -> list[Claim]: ...

    @abstractmethod
    def withdraw(self, scope: str, attempt: int) -> bool:
        """Take back an offer. If this returns true, no worker has run the attempt and none will."""

    @abstractmethod
    def stop(self, scope: str, last: int) -> None:
        """Tell workers to end every attempt up to this number, even one that was recorded as lost."""

    @abstractmethod
    def receive(self, scope: str, wait_seconds: float) -> dict[str, Report | Update]:
        """The oldest reports and updates, by entry id. They are returned again until they are forgotten."""

    @abstractmethod
    def answer(self, scope: str, answers: Mapping[int, Answer]) -> None:
        """Leave an answer for each of these attempts, in place of any earlier one."""

    @abstractmethod
    def forget(
        self, scope: str, entries: Collection[str], attempts: Collection[int], blobs: Collection[str]
    ) -> None:
        """Delete reports that are now in the ledger, what closed attempts left, and unneeded blobs."""

    @abstractmethod
    def clear(self, scope: str) -> None:
        """Delete all that a halted run has in the broker, apart from unread reports."""

    # For workers

    @abstractmethod
    def claim(self, message: AttemptMessage, token: str, worker: str | None = None) -> bool | None:
        """Only one token can claim an attempt, so a message that is delivered twice runs once.

        Return `None` if the attempt is on offer, but this `worker` has not been admitted yet.
        """

    def publish_received(self, received: Received) -> None:  # noqa: B027
        """Only a broker that can be emptied keeps it."""

    @abstractmethod
    def renew(self, message: AttemptMessage, token: str) -> bool:
        """Extend a claim, or restore one that the broker lost. Return false if the attempt must stop."""

    @abstractmethod
    def fetch(self, scope: str, digest: str) -> bytes | None: ...

    @abstractmethod
    def publish(self, message: AttemptMessage, report: Report) -> None: ...

    @abstractmethod
    def publish_update(self, message: AttemptMessage, update: Update) -> None: ...

    @abstractmethod
    def answer_to(self, message: AttemptMessage) -> Answer | None: ...
