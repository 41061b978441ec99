"""Open attempts, and deciding when one is lost. Waiting in a queue is not failing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from trialfleet.ledger.records import Attempt
from trialfleet_broker.interface import Broker, Claim
from trialfleet_core.protocol.messages import message_id, scope_of

# For how much of a lease a claim must look so. Each allows for something that may be on its way.
_PATIENCE = {
    Claim.LAPSED: 0.25,  # a renewal, if it was the broker that stood still
    Claim.OFFERED: 0.5,  # the claim of a worker that has just taken the message
    Claim.DONE: 0.5,  # the report
    Claim.UNKNOWN: 1,  # a claim that its worker restores
}


@dataclass
class _Flight:
    attempt: Attempt
    inherited: bool
    doubt: Claim | None = None
    doubted_at: float = 0


class InFlightAttempts:
    def __init__(self, broker: Broker, ledger: str, run: str, lease_seconds: float) -> None:
        self._broker = broker
        self._ledger, self._run, self._scope = ledger, run, scope_of(ledger, run)
        self._lease_seconds = lease_seconds
        self._open: dict[int, _Flight] = {}
        self._calm_at = 0.0
        self.in_queue: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Attempt]:
        return iter([flight.attempt for flight in self._open.values()])

    def add(self, attempt: Attempt, inherited: bool = False) -> None:
        self._open[attempt.number] = _Flight(attempt, inherited)
        self.in_queue[attempt.queue] += 1

    def remove(self, attempt: Attempt) -> bool:
        """False if it was not open."""
        if was_open := self._open.pop(attempt.number, None) is not None:
            self.in_queue[attempt.queue] -= 1
        return was_open

    def disturb(self, now: float) -> None:
        """The broker was away or emptied. Workers get a claim's lifetime to restore their claims."""
        self._calm_at = now + self._lease_seconds

    def lost(self, now: float, broker_age_seconds: float) -> list[tuple[Attempt, Claim]]:
        """Attempts that will not report, each with its last claim. Those still offered are withdrawn."""
        if not self._open:
            return []
        in_flight = list(self._open.values())
        claims = self._broker.claims(self._scope, list(self._open))
        settled = broker_age_seconds > self._lease_seconds
        return [
            (flight.attempt, claim)
            for flight, claim in zip(in_flight, claims, strict=True)
            if self._is_lost(flight, claim, now, settled) and now >= self._calm_at
            if claim is not Claim.OFFERED or self._broker.withdraw(self._scope, flight.attempt.number)
        ]

    def _is_lost(self, flight: _Flight, claim: Claim, now: float, settled: bool) -> bool:
        # An inherited attempt that a long-lived broker does not know was recorded and never sent.
        if claim is Claim.UNKNOWN and flight.inherited and settled:
            return True
        attempt = flight.attempt
        if claim is Claim.HELD or (
            claim is Claim.OFFERED
            and message_id(self._ledger, self._run, attempt.number) in self._broker.queued(attempt.queue)
        ):
            flight.doubt, flight.inherited = None, False
            return False
        if flight.doubt is not claim:
            flight.doubt, flight.doubted_at = claim, now
        return now - flight.doubted_at >= _PATIENCE[claim] * self._lease_seconds
