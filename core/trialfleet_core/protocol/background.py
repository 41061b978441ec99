"""The tasks that a lane has started without waiting for them, and the events that it is given about them."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.protocol.lane import Arrival, Reached, Schedule, Sheet, StopTask
from trialfleet_core.protocol.tasks import Result, Task


class Background:
    def __init__(self) -> None:
        self.schedule: Schedule | None = None
        self.draining = False
        self.has_news = True
        """Whether anything has happened since the lane was last given the schedule."""
        self.pruned: dict[str, StopTask] = {}
        """By key, the decisions to prune whose tasks have no result yet."""
        self._reached: deque[Reached] = deque()
        self._count = 0
        self._open: dict[str, tuple[int, Task]] = {}
        """Started tasks that have no result, by key, each with its number."""
        self._arrived: OrderedDict[int, Arrival] = OrderedDict()
        self._unsent: list[Task] = []
        self._queue: deque[Task] = deque()
        self._sent_from_queue: set[str] = set()
        self._recorded: deque[int | list[Any] | Schedule | Sheet] | None = None

    def wants(self, key: str) -> bool:
        return key in self._open

    def start(self, task: Task, known: Result | None, queued: bool) -> None:
        number, self._count = self._count, self._count + 1
        if known:
            self._arrived[number] = Arrival(number, task, known)
        else:
            self._open[task.key] = number, task
            (self._queue if queued else self._unsent).append(task)

    def record(self, result: Result) -> None:
        number, task = self._open.pop(result.key)
        self._arrived[number] = Arrival(number, task, result)
        self._sent_from_queue.discard(result.key)
        self.pruned.pop(result.key, None)
        if self.judging(result.key):
            self._reached = deque(event for event in self._reached if event.key != result.key)

    def withdraw(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._open.pop(key, None)
            self._sent_from_queue.discard(key)

    def reached(self, event: Reached) -> None:
        if event.key in self._open:
            self._reached.append(event)

    def judging(self, key: str) -> bool:
        return any(event.key == key for event in self._reached)

    def stop(self, stop: StopTask) -> None:
        if stop.key in self._open:
            self.pruned[stop.key] = stop

    @property
    def has_work(self) -> bool:
        """Whether there is a task to send, or an event for the lane."""
        return bool(
            self._unsent
            or self._arrived
            or self._reached
            or self.has_news
            or (self._queue and self._has_room)
        )

    @property
    def _has_room(self) -> bool:
        schedule = self.schedule
        return schedule is not None and (
            schedule.window is None or len(self._sent_from_queue) < schedule.window
        )

    def take_due(self, waiting: bool) -> Iterator[Task]:
        """The tasks to send now. `waiting` says whether the lane has acted on every event so far.

        With a window of one, the next evaluation waits for that, as the last outcome may end the search.
        """
        unsent, self._unsent = self._unsent, []
        yield from unsent
        while (
            self._queue and self._has_room and (waiting or self.schedule is None or self.schedule.window != 1)
        ):
            if (task := self._queue.popleft()).key in self._open:
                self._sent_from_queue.add(task.key)
                yield task

    def drain(self) -> None:
        self.draining = True
        self.schedule = None  # the next one will say whether anything is running
        self._unsent.clear()
        self._queue.clear()

    def next_event(self) -> Arrival | Reached | Schedule | None:
        if self._arrived:
            self.has_news = True
            return self._arrived.popitem(last=False)[1]
        if self._reached:
            return self._reached.popleft()
        if self.has_news and self.schedule:
            self.has_news = False
            if self.draining and not self.schedule.running:
                self._open.clear()  # the lane's last receipt follows, so none could bind a later result
            return self.schedule
        return None

    def next_recorded(self, outputs: Iterator[Json]) -> Arrival | Reached | Schedule | Sheet | None:
        """The next event according to the next receipt, or `None` if that receipt has no such event."""
        if self._recorded is None:
            output = next(outputs)
            self._recorded = deque(output.get("arrived", ()))
            self._recorded += [Schedule(**output["schedule"])] if "schedule" in output else []
            self._recorded += [Sheet(output["rows"])] if "rows" in output else []
        event = self._recorded.popleft() if self._recorded else None
        if isinstance(event, list):
            return Reached(*event)
        return self._arrived.pop(event, None) if isinstance(event, int) else event

    def committed(self) -> None:
        self._recorded, self.has_news = None, True
