"""Pacing a search that picks on demand: how many picks to keep open, so that no slot waits for one."""

import math
from collections import deque
from statistics import fmean, median

from trialfleet_core.designs.asynchronous.search import PAID_BATCH
from trialfleet_core.designs.registry import design_class
from trialfleet_core.digests import Json
from trialfleet_core.protocol.lane import Schedule
from trialfleet_core.protocol.plan import Plan, RunConfig

GUIDANCE_SLOTS = 3
"""Embedded workers get so many threads beyond their slots, so that each arm's forecast can be made ahead."""
_NEGLIGIBLE_WAIT = 0.01
"""A slot may wait for a decision that takes less than this share of an evaluation."""
_MOST_AHEAD = 4
"""At most so many picks for each slot are made ahead. They are made from fewer outcomes, and so are worse."""
_INSTANT_SECONDS = 0.02
_SLOW_SECONDS = 1.0


class Pacing:
    """It learns from the caller how long evaluations and decisions take."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.picks_take_slots = plan, design_class(plan).picks_take_slots
        self._evaluation_seconds: deque[float] = deque(maxlen=100)
        self._decision_seconds: deque[float] = deque(maxlen=7)
        self._decision_began: float | None = None
        self._ended_at: deque[float] = deque(maxlen=100)
        self._ended = 0
        traits = plan.arms[0].forecaster.traits
        runs_program = "files" in traits.data
        self._first_guess = 2 * _SLOW_SECONDS if traits.metered or runs_program else _SLOW_SECONDS / 4
        """How long a decision is taken to last until one has been timed."""

    def evaluated(self, seconds: float, now: float) -> None:
        self._evaluation_seconds.append(seconds)
        self._ended_at.append(now)
        self._ended += 1

    def committed(self, phase: str, now: float) -> None:
        if phase == "allocate" and self._decision_began is not None:
            self._decision_seconds.append(now - self._decision_began)
        self._decision_began = now if phase == "decide" else None

    def parallel(self, config: RunConfig, slots: int) -> int:
        """How many evaluations run at once, given the `slots` that serve the run."""
        if self._plan.evaluator.traits.manual:
            return config.parallel or 1
        return min(filter(None, (config.parallel, config.concurrency, max(slots, 1))))

    def schedule(self, config: RunConfig, slots: int, embedded: bool, seconds: float) -> Schedule:
        """`seconds` is how long the run has been active."""
        plan, parallel = self._plan, self.parallel(config, slots)
        out_of_time = plan.design.minutes is not None and seconds >= 60 * plan.design.minutes
        stop = "finish" if config.finish else "minutes" if out_of_time else None
        paid = plan.arms[0].forecaster.traits.metered
        if plan.evaluator.traits.manual:  # a person's time is worth waiting for a decision
            return Schedule(parallel, window=None, stop=stop)
        if self.picks_take_slots:
            return Schedule(parallel, window=parallel, stop=stop)
        if parallel == 1:  # nothing that was measured may enter, or the result would depend on timing
            return Schedule(1 + paid, PAID_BATCH if paid else 1, window=1, stop=stop)
        # A fleet's slots are a limit in themselves, so further evaluations can wait in the queue.
        window = parallel if embedded or config.parallel or config.concurrency else 2 * parallel
        if plan.same_in_batch:  # picks that filled single slots would have no others to share a value with
            return Schedule(parallel, window=window, lockstep=True, stop=stop)
        evaluation = fmean(self._evaluation_seconds) if self._evaluation_seconds else math.inf
        decision = median(self._decision_seconds) if self._decision_seconds else self._first_guess
        batch = PAID_BATCH if paid or decision >= _SLOW_SECONDS else 1
        if plan.evaluator.traits.cheap or evaluation <= min(_INSTANT_SECONDS, decision):
            return Schedule(
                parallel,
                batch,
                window=None if plan.evaluator.traits.cheap else window,
                lockstep=True,
                stop=stop,
            )
        if 0 < self._ended < parallel:
            # The first to end are the shortest, so allow for those that are still running.
            evaluation *= math.sqrt(parallel / self._ended)
        return Schedule(parallel + _ahead(parallel, decision / evaluation), batch, window, stop=stop)

    def progress(self, done: int, planned: int, seconds: float) -> Json:
        """An estimate of the time that is left, from the recent rate of evaluations."""
        ends, minutes = self._ended_at, self._plan.design.minutes
        left = [] if minutes is None else [60 * minutes - seconds]
        if planned and len(ends) >= 3 and ends[-1] > ends[0]:
            left.append((planned - done) * (ends[-1] - ends[0]) / (len(ends) - 1))
        return {"seconds_left": max(round(min(left)), 0) if left else None}


def _ahead(parallel: int, share: float) -> int:
    """How many picks to keep waiting, if a decision takes `share` of an evaluation's time.

    A slot that comes free just after a decision began is served by the decision after that. So the waiting
    picks must cover the evaluations that end during two decisions, plus one standard deviation.
    """
    if share < _NEGLIGIBLE_WAIT:
        return 0
    ending = 2 * parallel * share
    return min(math.ceil(ending + math.sqrt(ending)), _MOST_AHEAD * parallel)
