"""The broker as coordinators and workers see it. Nothing in it is the truth: all of it may vanish."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from trialfleet_core.protocol.messages import AttemptMessage, Report


class Claim(StrEnum):
    """Where an attempt stands in the broker."""

    OFFERED = "offered"
    HELD = "held"
    LAPSED = "lapsed"  # a worker claimed it and stopped renewing
    DONE = "done"  # its report was published
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Generation:
    """One life of the broker's contents. A broker that has been emptied begins another."""

    id: str
    age_seconds: float


@dataclass(frozen=True)
class Member:
    """A live process of the fleet. A coordinator has no queues."""

    name: str
    queues: Sequence[str] = ()
    slots: int = 0


class Lease(Protocol):
    """The lock that says who should own a run. The ledger's epoch is what enforces it."""

    def hold(self) -> str | None:
        """Take or renew it, and return its domain, or `None` if another process has it.

        A lease that is free proves that its last holder in the same domain is gone.
        """

    def release(self) -> None: ...


class Broker(ABC):
    """Any method may raise `Unreachable`. A `scope` names one run of one ledger."""

    @abstractmethod
    def generation(self) -> Generation: ...

    @abstractmethod
    def members(self) -> list[Member]: ...

    @abstractmethod
    def announce(self, member: Member, seconds: float) -> None:
        """List `member` for so many seconds more. Zero takes it off the list."""

    # For coordinators

    @abstractmethod
    def lease(self, scope: str, owner: str, seconds: float) -> Lease: ...

    @abstractmethod
    def put(self, scope: str, blobs: Mapping[str, bytes]) -> None: ...

    @abstractmethod
    def send(self, messages: Sequence[tuple[str, AttemptMessage]]) -> None:
        """Offer each order for one claim, and put it on the queue named beside it."""

    @abstractmethod
    def queued(self, queue: str) -> Collection[str]:
        """The ids of orders that were on the queue a moment ago."""

    @abstractmethod
    def claims(self, scope: str, attempts: Sequence[int]) -> list[Claim]: ...

    @abstractmethod
    def withdraw(self, scope: str, attempt: int) -> bool:
        """Take back an offer. If this returns true, no worker has run the attempt and none will."""

    @abstractmethod
    def stop(self, scope: str, last: int) -> None:
        """Tell workers to end every attempt up to this number, even one that was given up for lost."""

    @abstractmethod
    def receive(self, scope: str, wait_seconds: float) -> dict[str, Report]:
        """The oldest reports, by entry id. They come again until they are forgotten."""

    @abstractmethod
    def forget(
        self, scope: str, entries: Collection[str], attempts: Collection[int], blobs: Collection[str]
    ) -> None:
        """Drop reports that are now in the ledger, the claims of closed attempts, and spent blobs."""

    @abstractmethod
    def clear(self, scope: str) -> None:
        """Drop all that a halted run has in the broker, apart from unread reports."""

    # For workers

    @abstractmethod
    def claim(self, message: AttemptMessage, token: str) -> bool:
        """True for one token only, so an order that is delivered again does nothing."""

    @abstractmethod
    def renew(self, message: AttemptMessage, token: str) -> bool:
        """Extend a claim, or restore one that the broker lost. False if the attempt is to stop."""

    @abstractmethod
    def fetch(self, scope: str, digest: str) -> bytes | None: ...

    @abstractmethod
    def publish(self, message: AttemptMessage, report: Report) -> None: ...
