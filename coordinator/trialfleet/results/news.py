"""What happens in a run, as it happens: for a reader that follows it until it halts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from trialfleet.ledger.records import ACTIVE, Attempt, LiveRow
from trialfleet.ledger.store import Ledger
from trialfleet.results.following import Follower
from trialfleet.results.history import History
from trialfleet_core.protocol.conversations import AGENT, STEER
from trialfleet_core.protocol.evaluations import Evaluation

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class News:
    """What has been recorded since the last one. The first has all that came before."""

    history: History
    live: list[tuple[Evaluation, LiveRow]]
    """Steps and output of evaluations that were running."""
    ended: list[Evaluation]
    failed_attempts: list[Attempt]
    conversations: list[LiveRow]
    """Agents' events, and the user's steering messages."""


def watch(ledger: Ledger, run: str) -> Iterator[News]:
    """The last is that in which the run is no longer active."""
    follower, cursor = Follower(ledger, run), 0
    ended, failed, last = set[str](), set[tuple[int, str]](), None
    while True:
        began, rows = time.thread_time(), ledger.live_records(run, after=cursor)
        history = follower.history()  # read second, so that it has the pick of every row
        if rows or history is not last:
            cursor, last = rows[-1].id if rows else cursor, history
            picks = {one.key: one for one in (*history.repeats, *history.picks) if one.key not in ended}
            new = [one for one in picks.values() if one.outcome]
            errors = [
                one for one in history.attempts if one.task_errors and (one.number, one.state) not in failed
            ]
            live = [(picks[row.key], row) for row in rows if row.key in picks]
            yield News(history, live, new, errors, [row for row in rows if row.name in (AGENT, STEER)])
            ended.update(one.key for one in new)
            failed.update((one.number, one.state) for one in errors)
        if history.row.state not in ACTIVE:
            return
        time.sleep(max(_POLL_SECONDS, 4 * (time.thread_time() - began)))
