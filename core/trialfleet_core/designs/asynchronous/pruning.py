"""Asynchronous successive halving: at each rung, an evaluation goes on only if few others were better."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Sequence

from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.steps import STEP, AtRung, at_rungs, curve, score
from trialfleet_core.study.prune import Prune
from trialfleet_core.study.spec import Metric


class Pruner:
    """It is never told an evaluation's arm, so pruning favours no member of a comparison."""

    def __init__(self, prune: Prune, metrics: Sequence[Metric]) -> None:
        self._prune, self._metrics = prune, metrics
        self.running: dict[str, list[AtRung]] = {}
        """By task key, the rungs that each evaluation without an outcome has reached."""
        self._pruned: set[str] = set()
        self._scores: dict[int, list[float]] = defaultdict(list)
        """For each rung, ascending."""
        self._longest: float | None = None
        """The highest last step of a successful evaluation."""

    def is_new(self, key: str, rung: int) -> bool:
        """An evaluation is judged once at each rung, however often it is tried."""
        reached = self.running.get(key)
        return key not in self._pruned and not (reached and rung <= reached[-1].rung)

    def judge(self, key: str, at: AtRung) -> str | None:
        """Return why the evaluation is pruned, or `None` if it goes on."""
        metric, scores = self._metrics[0], self._scores[at.rung]
        self.running.setdefault(key, []).append(at)
        insort(scores, own := score(at.value, metric))
        better = len(scores) - bisect_right(scores, own)
        # If no training has gone further, this is probably the last step, and stopping would save nothing.
        at_its_end = self._longest is not None and at.step >= self._longest
        if at_its_end or better < (1 if at.value is None else len(scores) / self._prune.factor):
            return None
        self._pruned.add(key)
        value = "not a finite number" if at.value is None else f"{at.value:.6g}"
        place = f"behind {better:,} of {len(scores) - 1:,} that got there"
        return f"at step {at.step:.12g}, {metric.name} was {value}, {place}"

    def ended(self, key: str, outcome: Outcome) -> None:
        """Replace what the evaluation reported while it ran by the steps of its outcome.

        One that failed or broke a limit is forgotten. Others would be pruned for being behind it, although
        it cannot be the best.
        """
        metric = self._metrics[0]
        self._pruned.discard(key)
        for at in self.running.pop(key, ()):
            scores = self._scores[at.rung]
            del scores[bisect_left(scores, score(at.value, metric))]
        if outcome.status == "pruned" or outcome.feasible(self._metrics):
            for at in at_rungs(outcome.steps, metric, self._prune):
                insort(self._scores[at.rung], score(at.value, metric))
        if outcome.status == "ok" and outcome.steps:
            self._longest = max(
                outcome.steps[-1][STEP], -math.inf if self._longest is None else self._longest
            )


def at_last_common_step(ours: Outcome, theirs: Outcome, metric: Metric) -> tuple[float, float] | None:
    """Both scores at the last step at which both reported the metric, if there is one."""
    left, right = dict(curve(ours.steps, metric)), dict(curve(theirs.steps, metric))
    if (step := max(left.keys() & right.keys(), default=None)) is None:
        return None
    return score(left[step], metric), score(right[step], metric)
