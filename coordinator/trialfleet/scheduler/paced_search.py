"""A run loop's side of a search that picks on demand: its schedule, failures in a row, and progress."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trialfleet.ledger.records import Attempt, RunRow
from trialfleet.scheduler.dispatch import Dispatch
from trialfleet.scheduler.failure_streak import FailureStreak
from trialfleet.scheduler.pacing import Pacing
from trialfleet_broker.interface import slots_serving
from trialfleet_broker.queues import queue_name
from trialfleet_core.digests import Json
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.tasks import Result

_CAN_FAIL = ("evaluate", "propose")


class PacedSearch:
    def __init__(
        self,
        plan: Plan,
        row: RunRow,
        protocol: Protocol,
        dispatch: Dispatch,
        attempts: Sequence[Attempt],
        results: Mapping[str, Result],
    ) -> None:
        self._plan, self._row, self._protocol, self._dispatch = plan, row, protocol, dispatch
        self.pacing = Pacing(plan)
        recent = [one for one in attempts if one.phase in _CAN_FAIL and one.number > row.retries_reset_after]
        recent.sort(key=lambda one: one.ended_at or 0, reverse=True)
        self.streak = FailureStreak(
            results[key]
            for one in recent
            for key in reversed(one.tasks)
            if key in results and results[key].attempt == one.number
        )

    @property
    def _queue(self) -> str:
        return queue_name("evaluate", self._dispatch.config.queue)

    @property
    def _slot_queues(self) -> list[str]:
        """The queues whose tasks count as using one of the run's slots. Proposals go to the forecast pool."""
        pools = ("evaluate", "forecast") if self.pacing.picks_take_slots else ("evaluate",)
        return [queue_name(pool, self._dispatch.config.queue) for pool in pools]

    @property
    def _slots(self) -> int:
        return max(slots_serving(queue, self._dispatch.members) for queue in self._slot_queues)

    @property
    def one_at_a_time(self) -> bool:
        config = self._dispatch.config
        return 1 in (config.parallel, config.concurrency, self._slots)

    def reported(self, phase: str | None, results: Sequence[Result], seconds: float, now: float) -> None:
        """Take the results of one attempt, which took `seconds`."""
        for result in results if phase in _CAN_FAIL else ():
            self.streak.add(result)
            if phase == "evaluate":
                self.pacing.evaluated(seconds / len(results), now)

    def schedule(self, seconds: float) -> None:
        """Tell the protocol what is wanted now that the run has been active for `seconds`."""
        protocol, dispatch = self._protocol, self._dispatch
        schedule = self.pacing.schedule(dispatch.config, self._slots, dispatch.retries.embedded, seconds)
        dispatch.most_evaluations = schedule.window or dispatch.config.parallel
        protocol.schedule(replace(schedule, running=protocol.draining and bool(dispatch.in_flight)))
        if protocol.draining:
            dispatch.drop_tasks()

    @property
    def pause_reason(self) -> str | None:
        return (
            self.streak.pause_reason(self._row.id, self._dispatch.config.failures)
            if self._protocol.picking
            else None
        )

    def seconds_left(self, seconds: float) -> float:
        minutes = self._plan.design.minutes
        return math.inf if minutes is None or not self._protocol.picking else 60 * minutes - seconds

    def evaluations_wanted(self) -> int | None:
        """How many evaluations the search would run at once, or `None` if only those that it has picked.

        It must not depend on the slots that serve the run. Otherwise each new worker would raise the demand.
        """
        traits, dispatch = self._plan.evaluator.traits, self._dispatch
        if traits.manual or traits.cheap or not self._protocol.picking:
            return None
        most = dispatch.config.parallel or dispatch.config.concurrency or max(self._plan.design.sample, 1)
        if set(dispatch.unserved_queues) - {self._queue}:  # no further pick can be made
            return min(most, dispatch.in_flight.per_queue[self._queue])
        left = self._row.planned - self._protocol.progress["evaluations"] if self._row.planned else most
        return min(most, max(left, 1))

    def progress(self, seconds: float) -> Json:
        progress = self._protocol.progress
        if not self._plan.evaluator.traits.manual and (slots := self._slots):
            parallel = self.pacing.parallel(self._dispatch.config, slots)
            busy = sum(self._dispatch.in_flight.per_queue[queue] for queue in self._slot_queues)
            progress |= {"slots": parallel, "busy": min(busy, parallel)}
        done = progress.pop("evaluations")
        return progress | self.pacing.progress(done, self._row.planned, seconds)
