"""The slots that a ledger's runs want on each queue, for whatever starts and stops workers."""

import time
from collections import Counter
from collections.abc import Sequence

from trialfleet.ledger.records import ACTIVE, RunRow, State
from trialfleet_broker.queues import queue_name
from trialfleet_core.protocol.tasks import POOLS

_UNATTENDED_SECONDS = 60
"""A run counts for this long after its coordinator's lease has ended. That covers a takeover, and after it
workers would get no tasks."""


def slots_wanted(rows: Sequence[RunRow]) -> Counter[str]:
    """Busy slots are included. Each pool and each queue of an unfinished run has an entry, even if 0."""
    named = {queue_name("evaluate", row.config.get("queue")) for row in rows if row.state != State.FINISHED}
    wanted = Counter(dict.fromkeys((*POOLS, *sorted(named)), 0))
    for row in rows:
        if row.state in ACTIVE and row.held_until + _UNATTENDED_SECONDS > time.time():
            wanted.update((row.progress or {}).get("slots_wanted", {}))
    return wanted
