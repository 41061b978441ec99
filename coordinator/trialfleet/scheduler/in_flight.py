"""Open attempts, and deciding when one is lost. An attempt that waits in its queue is never lost."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trialfleet.ledger.records import Attempt
from trialfleet_broker.interface import Broker, Claim, Generation, Received
from trialfleet_broker.received import Look, never_received
from trialfleet_core.protocol.messages import message_id, scope_of

# An attempt is lost once its claim has stayed in one of these states for this fraction of a lease.
# The delay leaves time for an update that may still be on its way.
_GRACE_IN_LEASES = {
    Claim.LAPSED: 0.25,  # The worker renews the claim at once if it was the broker that had stalled.
    Claim.OFFERED: 0.5,  # The message has left the queue, and its worker may be about to claim it.
    Claim.DONE: 0.5,  # The report may not have been read yet.
    Claim.UNKNOWN: 1,  # The broker may have been emptied, and then the worker restores its claim.
}


@dataclass
class _OpenAttempt:
    attempt: Attempt
    maybe_never_sent: bool
    """An earlier owner recorded it, and it has not been seen in the broker since."""
    unclaimed_at: Look | None = None
    """Set as long as this owner has seen no sign that a worker has claimed it."""
    claim: Claim | None = None
    suspect_since: float | None = None
    """Since when `claim` has suggested that the attempt is lost."""


class InFlightAttempts:
    def __init__(self, broker: Broker, ledger: str, run: str, lease_seconds: float) -> None:
        self._broker = broker
        self._ledger, self._run, self._scope = ledger, run, scope_of(ledger, run)
        self._lease_seconds = lease_seconds
        self._open: dict[int, _OpenAttempt] = {}
        self._no_losses_before = 0.0
        self._look: Look | None = None
        self.reports_unread = False
        """Whether the broker may hold reports that the coordinator has not come to yet."""
        self.per_queue: Counter[str] = Counter()
        self.unsent: set[int] = set()
        """The numbers of attempts that this owner has opened, and that no worker can have seen yet."""

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Attempt]:
        return iter([entry.attempt for entry in self._open.values()])

    @property
    def all_unclaimed(self) -> bool:
        """Whether every attempt was still on offer when its claim was last read."""
        return all(entry.claim is Claim.OFFERED for entry in self._open.values())

    def add(self, attempt: Attempt, from_earlier_owner: bool = False) -> None:
        self._open[attempt.number] = _OpenAttempt(attempt, from_earlier_owner)
        self.per_queue[attempt.queue] += 1
        if not from_earlier_owner:
            self._open[attempt.number].unclaimed_at = self._look
            self.unsent.add(attempt.number)

    def remove(self, attempt: Attempt) -> bool:
        """Return false if it was not open."""
        if was_open := self._open.pop(attempt.number, None) is not None:
            self.per_queue[attempt.queue] -= 1
            self.unsent.discard(attempt.number)
        return was_open

    def withdraw(self, attempt: Attempt) -> bool:
        """If this returns true, no worker has run the attempt and none will."""
        return attempt.number in self.unsent or self._broker.withdraw(self._scope, attempt.number)

    def allow_for_outage(self, now: float) -> None:
        """The broker was down or emptied, so give workers one lease to restore their claims."""
        self._no_losses_before = now + self._lease_seconds

    def admit(self, epoch: int, workers: Iterable[str], generation: Generation) -> None:
        """Let these workers claim attempts. Call it before each call of `lost`."""
        look = Look(generation, set(workers))
        for earlier in self._looks():  # they may claim even if the broker's answer is lost
            if earlier.generation.id == generation.id:
                earlier.workers.update(look.workers)
        self._broker.admit(self._scope, epoch, look.workers)
        self._look = look

    def _looks(self) -> Iterable[Look]:
        looks = (self._look, *(entry.unclaimed_at for entry in self._open.values()))
        return {id(look): look for look in looks if look}.values()

    def lost(self, now: float, generation: Generation) -> list[tuple[Attempt, Claim]]:
        """Attempts that will not report, each with its last claim.

        `OFFERED` means that it never started: it has been withdrawn, or was lost with an emptied broker.
        """
        for number in self.unsent:
            self._open[number].unclaimed_at = self._look
        sent = [entry for number, entry in self._open.items() if number not in self.unsent]
        if not sent:
            return []
        claims = self._broker.claims(self._scope, [entry.attempt.number for entry in sent])
        recently_emptied = generation.age_seconds <= self._lease_seconds
        lost = []
        for entry, claim in zip(sent, claims, strict=True):
            if claim is not Claim.UNKNOWN:
                entry.unclaimed_at = self._look if claim is Claim.OFFERED else None
            if self._is_lost(entry, claim, now, recently_emptied) and now >= self._no_losses_before:
                lost.append((entry, claim))
        received = self._broker.received() if any(claim is Claim.UNKNOWN for _, claim in lost) else {}
        return [
            (entry.attempt, Claim.OFFERED if self._never_started(entry, generation, received) else claim)
            for entry, claim in lost
            if claim is not Claim.OFFERED or self.withdraw(entry.attempt)
        ]

    def _never_started(self, entry: _OpenAttempt, now: Generation, received: dict[str, Received]) -> bool:
        message = message_id(self._ledger, self._run, entry.attempt.number)
        return entry.unclaimed_at is not None and never_received(message, entry.unclaimed_at, now, received)

    def _is_lost(self, entry: _OpenAttempt, claim: Claim, now: float, recently_emptied: bool) -> bool:
        before, entry.claim = entry.claim, claim
        if claim is Claim.UNKNOWN and entry.maybe_never_sent and not recently_emptied:
            return True  # the earlier owner died between recording it and sending it
        unread = claim is Claim.DONE and self.reports_unread
        if unread or claim is Claim.HELD or (claim is Claim.OFFERED and self._is_queued(entry.attempt)):
            entry.suspect_since, entry.maybe_never_sent = None, False
            return False
        if entry.suspect_since is None or claim is not before:
            entry.suspect_since = now
        return now - entry.suspect_since >= _GRACE_IN_LEASES[claim] * self._lease_seconds

    def _is_queued(self, attempt: Attempt) -> bool:
        return message_id(self._ledger, self._run, attempt.number) in self._broker.queued(attempt.queue)
