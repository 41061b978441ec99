"""Enforces one task's caps on model usage, also when its calls run in parallel."""

import threading
from typing import Self

from trialfleet_core.digests import Json
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Budget


class CapTracker:
    """The amount spent, plus the reservations of all calls in progress, never exceeds a cap."""

    @classmethod
    def within(cls, allowance: Usage) -> Self:
        caps: Json = {key: getattr(allowance, key) for key in ("usd", "tokens", "model_calls")}
        return cls(Budget.model_construct(**caps))  # a study's budget cannot be zero, but an allowance can

    def __init__(self, caps: Budget) -> None:
        self.spent = Usage()
        self._caps = caps
        self._reserved = Usage()
        self._changed = threading.Condition()

    def reserve(self, amount: Usage) -> str | None:
        """Reserve `amount`, or return the name of the cap that it would exceed.

        If the amount would fit but for other calls' reservations, this waits for those calls to end.
        A program is therefore never refused merely because it makes its calls in parallel.
        """
        with self._changed:
            while not (cap := (self.spent + amount).exceeds(self._caps)):
                if not (self.spent + self._reserved + amount).exceeds(self._caps):
                    self._reserved += amount
                    return None
                self._changed.wait()
            return cap

    def settle(self, reserved: Usage, used: Usage) -> None:
        """Replace a call's reservation by what the call used."""
        with self._changed:
            self._reserved -= reserved
            self.spent += used
            self._changed.notify_all()
