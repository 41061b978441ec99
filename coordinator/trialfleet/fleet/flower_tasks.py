"""What Flower knows of tasks: those with a failed evaluation, and those whose worker died, have failed.

A worker never raises in a Celery task, since only the coordinator may decide what an error leads to. So
Celery's events call every task that returns a success, and they are put right here, at no cost to workers.
"""

import time
from collections import defaultdict
from typing import Any

from flower.events import EventsState

from trialfleet_core.digests import Json
from trialfleet_core.protocol.messages import FAILED_PREFIX

SILENT_SECONDS = 8
"""A worker sends a heartbeat every 2 seconds. After this long without one it is taken to be dead."""
LOST = "lost: its worker stopped responding. The coordinator sends the work again if the run still needs it"


class TaskStates(EventsState):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._heard_at: dict[str, float] = {}
        self._unfinished: dict[str, set[str]] = defaultdict(set)
        """For each worker, the ids of the tasks that it has received and not ended."""

    def event(self, event: Json) -> None:
        kind, worker = event["type"], event["hostname"]
        self._heard_at[worker] = time.monotonic()
        if kind in ("task-received", "task-started"):
            self._unfinished[worker].add(event["uuid"])
        elif kind.startswith("task-"):
            self._unfinished[worker].discard(event["uuid"])
            event = self._ending(event)
        elif kind == "worker-online" and event.get("active") == 0:  # a restarted container keeps its name
            self._lose_tasks(worker)
        super().event(event)

    def _ending(self, event: Json) -> Json:
        if (task := self.tasks.get(event["uuid"])) and task.exception == LOST:  # it was only cut off
            self.counter[event["hostname"]]["task-failed"] -= 1
            task.exception = task.failed = None
        result = str(event.get("result"))[1:-1].replace("\\'", "'")  # Celery sends it in quotation marks
        if event["type"] == "task-succeeded" and result.startswith(FAILED_PREFIX):
            return event | {"type": "task-failed", "result": result, "exception": result}
        return event

    def drop_silent_workers(self) -> list[str]:
        """End the tasks of the workers that have just fallen silent, and return those workers' names."""
        silent = [name for name, at in self._heard_at.items() if time.monotonic() - at > SILENT_SECONDS]
        for name in silent:
            del self._heard_at[name]
            self._lose_tasks(name)
            if worker := self.workers.get(name):
                worker.active = 0
            self.metrics.observe_worker(name, {"type": "worker-heartbeat", "active": 0})
            self.metrics.observe_worker(name, {"type": "worker-offline"})
        return silent

    def _lose_tasks(self, worker: str) -> None:
        """Without `local_received`, an event does not count as a sign of life of its worker."""
        for task in filter(None, map(self.tasks.get, self._unfinished.pop(worker, ()))):
            if not task.ready:
                event = {"type": "task-failed", "uuid": task.uuid, "hostname": worker, "clock": task.clock}
                event |= {"timestamp": time.time(), "local_received": None}
                super().event(event | {"result": LOST, "exception": LOST})
