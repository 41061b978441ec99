"""Running an async search through the real protocol, pacing and plug-ins, on a clock that costs nothing."""

import heapq
import json
from collections import deque
from dataclasses import dataclass, replace
from itertools import count

from support.playing import Played, run_task
from trialfleet.scheduler.pacing import Pacing
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import encode
from trialfleet_core.protocol.lane import Reached
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.steps import at_rungs
from trialfleet_core.protocol.tasks import Result
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.runner import Runner


@dataclass
class Timed:
    task: object
    value: dict
    started: float
    ended: float
    reached: Reached | None = None
    """If set, this is the moment at which the task reaches a rung, and not its end."""


class VirtualSearch:
    """`evaluate(task, now)` gives an evaluation's value and its seconds. Other tasks take `task_seconds`.

    The value's steps are spread over those seconds by their numbers, and a pruned evaluation ends at once.
    The test can change `config` between steps, as a user would, and `restart()` as a crash would.
    """

    def __init__(self, planned, evaluate, slots=1, task_seconds=0.0):
        self.plan, self.config, self.slots = planned.plan, planned.config, slots
        self.played, self.receipts, self.evaluated, self.now = Played(dict(planned.blobs)), [], [], 0.0
        self._evaluate, self._task_seconds = evaluate, task_seconds
        self._runner, self._pacing = Runner("virtual", BlobCache(None)), Pacing(self.plan)
        self._running, self._order, self._busy = [], count(), 0
        self.restart()

    def restart(self):
        """Rebuild the protocol from what is recorded. Running tasks go on."""
        blobs = self.played.blobs
        steps = design_of(self.plan).steps(blobs.__getitem__)
        self.protocol = Protocol(
            steps, self.played.results.values(), self.receipts, lambda names: map(blobs.get, names)
        )
        self._queue = deque()

    @property
    def finished(self):
        return bool(self.receipts) and self.receipts[-1].phase == "verdict"

    def run(self, after_step=lambda search: None):
        try:
            while not self.finished:
                self.step()
                after_step(self)
        finally:
            self._runner.close()
        return self

    def step(self):
        protocol, played = self.protocol, self.played
        if protocol.idle and not (self._queue and self._busy < self.slots and not protocol.draining):
            self._end_next_tasks()
        schedule = self._pacing.schedule(self.config, self.slots, True, self.now)
        protocol.schedule(replace(schedule, running=protocol.draining and bool(self._running)))
        due = protocol.take()
        played.blobs |= due.payloads
        played.entries += due.entries
        for entry in due.entries:
            self._pacing.committed(entry.phase, self.now)
            self.receipts.append(Receipt(len(self.receipts), None, **vars(entry), epoch=1, at="", hash=""))
        for key in protocol.pruned:
            self._stop(protocol.pruned[key])
        running = {timed.task.key for _, _, timed in self._running}
        for task in (task for task in due.tasks if task.key not in running):
            (self._queue.append if task.job.action == "evaluate" else self._start)(task)
        while self._queue and self._busy < self.slots and not protocol.draining:
            if protocol.wants((task := self._queue.popleft()).key):
                self._start(task)
        protocol.committed()

    def guide(self, task):
        """The value of any task but an evaluation."""
        return json.loads(run_task(self._runner, task, self.played.blobs))

    def _start(self, task):
        self.played.tasks.append(task)
        if task.job.action == "evaluate":
            value, seconds = self._evaluate(task, self.now)
            self._busy += 1
        else:
            value, seconds = self.guide(task), self._task_seconds
        timed = Timed(task, value, self.now, self.now + seconds)
        heapq.heappush(self._running, (timed.ended, next(self._order), timed))
        if self.plan.prune and (steps := value.get("steps")):
            for at in at_rungs(steps, self.plan.metrics[0], self.plan.prune):
                moment = self.now + seconds * at.step / steps[-1]["step"]
                rung = Timed(task, value, self.now, moment, Reached(task.key, *at))
                heapq.heappush(self._running, (moment, next(self._order), rung))

    def _stop(self, stop):
        [timed] = [one for _, _, one in self._running if one.task.key == stop.key and not one.reached]
        steps = [one for one in timed.value["steps"] if one["step"] <= stop.step]
        timed.value, timed.ended = {"status": "pruned", "metrics": {}, "steps": steps}, self.now
        self._running = [entry for entry in self._running if entry[-1].task.key != stop.key]
        self._running.append((self.now, next(self._order), timed))
        heapq.heapify(self._running)

    def _end_next_tasks(self):
        assert self._running, "the search waits, and nothing is running"
        self.now = self._running[0][0]
        while self._running and self._running[0][0] == self.now:
            timed = heapq.heappop(self._running)[-1]
            if timed.reached:
                self.protocol.reached(timed.reached)
                continue
            if timed.task.job.action == "evaluate":
                self._busy -= 1
                self.evaluated.append(timed)
                self._pacing.evaluated(timed.ended - timed.started, self.now)
            if self.protocol.record(result := Result.of(timed.task.key, encode(timed.value))):
                self.played.results[result.key] = result

    @property
    def findings(self):
        return self.played.findings

    @property
    def picks(self):
        """Every committed pick of the search, with the round that made it."""
        return [
            pick | pick.get("extra", {}) | {"round": entry.round}
            for entry in self.played.entries
            if entry.phase in ("sample", "allocate")
            for pick in self.played.load(entry.output)["picks"]
        ]
