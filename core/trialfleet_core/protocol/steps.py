"""The steps that an evaluation reports, and which of them are recorded."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from trialfleet_core.study.prune import MAX_STEP, Prune
from trialfleet_core.study.spec import Metric

Step: TypeAlias = Mapping[str, Any]
"""The number "step", and a number for each other name. A number that was not finite is `None`."""

STEP = "step"
MAX_STEP_VALUES = 64
ALL_KEPT = 2000
"""So many steps of an attempt are all recorded. After them the gaps grow, so a million become about 3,250."""
_GAP_SHARE = 0.005
_MAX_NAME = 100


class StepLog:
    """The steps of one attempt. Which are kept depends only on what was reported, never on timing.

    A step below the last one is ignored. A repeated step can add names, but changes no value.
    """

    def __init__(self, metrics: Sequence[str] = (), prune: Prune | None = None) -> None:
        self._metrics, self._prune = metrics, prune
        self._kept: list[Step] = []
        self._last: Step | None = None
        self._last_is_kept = False
        self._count = self._next_kept = 0
        self._next_rung = prune.grace if prune and metrics else math.inf
        self.rungs_reached = 0

    @property
    def steps(self) -> list[Step]:
        """Those that were kept, which include the first at each rung, and the last."""
        return [*self._kept, *([self._last] if self._last and not self._last_is_kept else [])]

    def add(self, step: object, values: Mapping[str, object]) -> Step | None:
        """Return the step with all its values so far, if it is kept and says anything new."""
        number, last = _number(step), self._last
        if not isinstance(number, int | float) or abs(number) > MAX_STEP or (last and number < last[STEP]):
            return None
        repeated = last is not None and number == last[STEP]
        known = last if last and repeated else {STEP: int(number) if number == int(number) else number}
        if not (new := self._new_values(values, known)):
            return None
        self._last = merged = {**known, **new}
        if repeated and self._last_is_kept:
            self._kept.pop()
        else:
            self._count += not repeated
            self._last_is_kept = self._count >= self._next_kept
        if self._prune and number >= self._next_rung and self._metrics[0] in merged:
            self._next_rung, self._last_is_kept = self._prune.rung_after(number), True
            self.rungs_reached += 1
        if not self._last_is_kept:
            return None
        self._kept.append(merged)
        self._next_kept = self._count + (int(self._count * _GAP_SHARE) if self._count >= ALL_KEPT else 1)
        return merged

    def _new_values(self, values: Mapping[str, object], known: Step) -> dict[str, float | None]:
        """The study's metrics always have room, however many other values come with them."""
        new: dict[str, Any] = {
            name: number
            for name, value in values.items()
            if isinstance(name, str) and name not in known and (number := _number(value)) is not _NO_NUMBER
        }
        if len(known) + len(new) <= MAX_STEP_VALUES and max(map(len, new), default=0) <= _MAX_NAME:
            return new
        others = (name for name in new if name not in self._metrics and len(name) <= _MAX_NAME)
        kept = {*self._metrics, *islice(others, max(MAX_STEP_VALUES + 1 - len(known), 0))}
        return {name: number for name, number in new.items() if name in kept}


_NO_NUMBER = object()


def _number(value: object) -> object:
    """A finite `int` or `float`, `None` for any other number, and `_NO_NUMBER` for anything else."""
    if type(value) is float:  # the checks below are slow, and a program may print a million steps
        return value if math.isfinite(value) else None
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        return _NO_NUMBER
    if isinstance(value, int) and abs(value) <= MAX_STEP:
        return int(value)
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


class AttemptSteps:
    """The steps of each attempt at one evaluation. From its first step on, a later attempt's are used.

    So an attempt that resumes from a checkpoint continues the curve, and one that starts over replaces it.
    """

    def __init__(self) -> None:
        self._by_attempt: dict[int, list[Step]] = {}

    @property
    def last_attempt(self) -> int | None:
        return max(self._by_attempt, default=None)

    def add(self, attempt: int, step: Step) -> None:
        """Take a step that `StepLog.add` returned."""
        steps = self._by_attempt.setdefault(attempt, [])
        if steps and steps[-1][STEP] == step[STEP]:
            steps.pop()
        steps.append(step)

    def replace(self, attempt: int, steps: Sequence[Step]) -> None:
        if steps:
            self._by_attempt[attempt] = list(steps)

    def has_before(self, attempt: int) -> bool:
        return any(number < attempt for number in self._by_attempt)

    def joined(self, last_attempt: float = math.inf, last_step: float = math.inf) -> list[Step]:
        """Attempts after the one that reached `last_step` are left out, like the steps after it."""
        joined: list[Step] = []
        for attempt, steps in sorted(self._by_attempt.items()):
            if attempt <= last_attempt and not (joined and joined[-1][STEP] >= last_step):
                joined = [*(one for one in joined if one[STEP] < steps[0][STEP]), *steps]
        return [one for one in joined if one[STEP] <= last_step]


def curve(steps: Iterable[Step], metric: Metric) -> Iterator[tuple[float, float | None]]:
    """Each step that has the metric, with its value. `None` is a value that was not finite.

    If the metric is reduced to its lowest or highest value, each step has the one so far.
    """
    choose, value = {"min": min, "max": max}.get(metric.reduce or ""), None
    for one in steps:
        if metric.name in one:
            both = [known for known in (value, one[metric.name]) if known is not None]
            value = choose(both) if choose and both else one[metric.name]
            yield one[STEP], value


def score(value: float | None, metric: Metric) -> float:
    """More is better, and a value that was not finite is worst."""
    return -math.inf if value is None else metric.score(value)


class AtRung(NamedTuple):
    rung: int
    step: float
    """The first step, at or after the rung, that had the metric."""
    value: float | None


def at_rungs(steps: Iterable[Step], metric: Metric, prune: Prune) -> list[AtRung]:
    """Where an evaluation is judged. A step that passes several rungs at once counts for the highest."""
    found, next_rung = [], prune.grace
    for step, value in curve(steps, metric):
        if step >= next_rung:
            found.append(AtRung(prune.rung_of(step) or next_rung, step, value))
            next_rung = prune.rung_after(step)
    return found
