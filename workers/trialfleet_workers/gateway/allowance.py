"""One evaluation's caps on models, held under parallel calls."""

import threading

from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Budget


class Allowance:
    """What is spent, plus the worst case of every call in flight, never passes a cap."""

    def __init__(self, caps: Budget) -> None:
        self.spent = Usage()
        self._caps = caps
        self._held = Usage()
        self._changed = threading.Condition()

    def hold(self, most: Usage) -> str | None:
        """Reserve `most`, or name the cap that it would pass.

        A call that only others' reservations keep out waits for them to settle, so that a program
        is not refused for making its calls in parallel.
        """
        with self._changed:
            while not (cap := (self.spent + most).exceeds(self._caps)):
                if not (self.spent + self._held + most).exceeds(self._caps):
                    self._held += most
                    return None
                self._changed.wait()
            return cap

    def settle(self, most: Usage, used: Usage) -> None:
        with self._changed:
            self._held -= most
            self.spent += used
            self._changed.notify_all()
