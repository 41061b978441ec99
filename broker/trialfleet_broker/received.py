"""A worker's memory of the messages that it has received, which shows what it cannot have started."""

import threading
from collections import deque
from dataclasses import dataclass

from trialfleet_broker.interface import Generation, Received

_MOST_IDS = 2000
_MOST_GENERATIONS = 16


@dataclass(frozen=True)
class Look:
    """When a coordinator last knew that an attempt was unclaimed, and who could claim it after that."""

    generation: Generation
    workers: set[str]


class ReceivedLog:
    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._ids: deque[str] = deque()
        self._forgotten: dict[str, int] = {}
        self._generations: deque[tuple[str, float]] = deque(maxlen=_MOST_GENERATIONS)
        self._lock = threading.Lock()

    def add(self, message_id: str) -> None:
        """Call it before the message can be claimed."""
        with self._lock:
            self._ids.append(message_id)
            if len(self._ids) > _MOST_IDS:
                run, attempt = _split(self._ids.popleft())
                self._forgotten[run] = max(attempt, self._forgotten.get(run, 0))

    def update(self, generation: Generation) -> Received | None:
        """What to publish in this generation, unless it is the first that the worker sees."""
        if not self._generations or self._generations[-1][0] != generation.id:
            self._generations.append((generation.id, generation.age_seconds))
        if len(self._generations) == 1:
            return None
        with self._lock:
            ids, forgotten = frozenset(self._ids), dict(self._forgotten)
        return Received(self._worker, generation.id, dict(self._generations), ids, forgotten)


def never_received(message_id: str, look: Look, now: Generation, published: dict[str, Received]) -> bool:
    """Whether each worker that could have claimed it in an earlier generation shows that it did not."""
    run, attempt = _split(message_id)

    def shows_it(received: Received | None) -> bool:
        if received is None or received.generation != now.id:
            return False
        # A restarted container has the name of the worker before it, and knows nothing of its messages.
        was_running = received.first_seen.get(look.generation.id, float("inf")) <= look.generation.age_seconds
        return was_running and message_id not in received.ids and attempt > received.forgotten.get(run, 0)

    return look.generation.id != now.id and all(shows_it(published.get(name)) for name in look.workers)


def _split(message_id: str) -> tuple[str, int]:
    """The run, with its ledger, and the attempt's number. Any program may send Celery a message."""
    run, attempt, ledger = ["", "", *message_id.rsplit(".", 2)][-3:]
    return f"{run}.{ledger}", int(attempt) if attempt.isdecimal() else 0
