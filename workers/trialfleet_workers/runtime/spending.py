"""Recording what an attempt spends while it runs, for proposals that another attempt can take over."""

import threading

from trialfleet_core.protocol.messages import SPENT
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.plugins.live import LiveChannel


class LiveSpending:
    """A call is made only once the ledger has its worst case, so a lost attempt spent no more than that says.

    Otherwise it would keep its whole reservation, which for an agent can be all of the budget.
    """

    def __init__(self, channel: LiveChannel, stop: threading.Event) -> None:
        self._channel, self._stop = channel, stop
        self._total = Usage()
        self._lock = threading.Lock()

    def add(self, amount: Usage) -> None:
        """Before a new call or evaluation, wait until the amount is recorded, or else set `stop`."""
        is_new = amount.model_calls > 0 or amount.evaluations > 0
        with self._lock:
            self._total += amount
            self._channel.add(SPENT, self._total.to_json(), needs_answer=is_new)
        if is_new and not self._channel.wait_until_recorded(self._stop):
            self._stop.set()
