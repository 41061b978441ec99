"""The verdict from one search: scoring comparisons, and betting on their scores."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from trialfleet_core.designs.asynchronous.picks import InheritedPick, Pick
from trialfleet_core.designs.asynchronous.pruning import at_last_common_step
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Inheritance, Plan
from trialfleet_core.stats.betting import EProcess
from trialfleet_core.study.spec import Metric

CONTROL_ARMS = ("placebo", "neutral")
COMPARED_PICKS = 3
"""How many options each arm allocates in a comparison."""
_ROOM_TO_WAIT = 25
"""With fewer evaluations left than this, a comparison that is put off might never be made."""


class Comparisons:
    """All comparisons of a search and of the runs whose verdict it continues.

    Each is scored only when all that were committed before it have been. Otherwise the order would depend
    on how long evaluations take, which can depend on their outcomes.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        before = plan.inheritance or Inheritance(after="")
        self.count, self.control_evaluations = before.comparisons, before.control_evaluations
        self.exploratory = before.exploratory
        self._tests = {arm: EProcess.of(before.scores.get(arm, ())) for arm in CONTROL_ARMS}
        self._open: dict[str, deque[tuple[list[Pick], Pick]]] = {arm: deque() for arm in CONTROL_ARMS}

    @classmethod
    def among(cls, plan: Plan, evaluations: Iterable[Evaluation]) -> "Comparisons":
        comparisons, members = cls(plan), dict[int, list[Pick]]()
        for one in evaluations:
            if isinstance(one, Pick) and one.comparison and not isinstance(one, InheritedPick):
                members.setdefault(one.comparison, []).append(one)
            comparisons.exploratory |= is_corrected_member(one)
        for number in sorted(members):
            comparisons.add(members[number])
        return comparisons

    def add(self, members: Sequence[Pick]) -> None:
        """Add a comparison that has been committed. Its picks get their outcomes later."""
        memory = [one for one in members if one.arm == "memory"]
        self.count += 1
        self.control_evaluations += len(members) - len(memory)
        for one in members:
            for arm in one.control_of:
                self._open[arm].append((memory, one))

    def test(self, arm: str, final: bool = False) -> EProcess:
        """The evidence against one control. If `final`, a pick without an outcome will never have one."""
        waiting = self._open[arm]
        while waiting and (final or _is_complete(*waiting[0])):
            self._tests[arm] = self._tests[arm].after(self._score(*waiting.popleft()))
        return self._tests[arm]

    def _score(self, memory: Sequence[Pick], control: Pick) -> float:
        """The share of memory's picks that beat the control's. A tie, or a pair not measured, counts half.

        A correction changes no score, since whoever makes it has seen what the score would be.
        """
        halves, metrics = 0, self._plan.metrics
        for one in memory:
            if one.first_outcome and control.first_outcome:
                halves += _halves_won(one.first_outcome, control.first_outcome, metrics)
            else:
                halves += 1
        return halves / (2 * len(memory))

    def next_controls(self, room: int) -> list[str]:
        """The arms of the next comparison, or none if it does not fit in `controls` or in `room` picks.

        A control pick that memory made too costs no evaluation, so the number of comparisons is limited as
        well. A forecaster that ignores its evidence would otherwise be compared for ever.
        """
        budget = self._plan.design.control_budget
        if self.count >= budget:
            return []
        arms = [arm for arm in CONTROL_ARMS if not self.test(arm).decided]
        if room > _ROOM_TO_WAIT:
            arms = [arm for arm in arms if not self._about_to_be_decided(arm)]
        fits = self.control_evaluations + len(arms) <= budget and COMPARED_PICKS + len(arms) <= room
        return arms if fits else []

    def _about_to_be_decided(self, arm: str) -> bool:
        """Whether the comparisons that are committed already will decide it, if the open ones go as usual.

        Another comparison would then probably be wasted. This only affects when one is made, never a score.
        """
        test, waiting = self.test(arm), self._open[arm]
        scores = [self._score(*one) if _is_complete(*one) else None for one in waiting]
        if not (known := [*test.values, *(score for score in scores if score is not None)]):
            return False
        usual = math.fsum(known) / len(known)
        return EProcess.of([*test.values, *(usual if score is None else score for score in scores)]).decided

    def e_values(self) -> dict[str, float]:
        return {arm: self.test(arm).e_value for arm in CONTROL_ARMS if self._plan.design.control_budget}

    def verdict(self, final: bool) -> Json:
        plan = self._plan
        tests = {arm: self.test(arm, final) for arm in CONTROL_ARMS if plan.design.control_budget}
        return {
            "result": _result(list(tests.values())),
            "exploratory": self.exploratory,
            "comparisons": [_row(arm, test) for arm, test in tests.items()],
            "control_evaluations": self.control_evaluations,
            "notes": plan.design.notes,
            "recorded_values": plan.evaluator.traits.recorded,
        }


def is_corrected_member(one: Evaluation) -> bool:
    return bool(one.earlier_outcomes and isinstance(one, Pick) and one.comparison)


def _halves_won(ours: Outcome, theirs: Outcome, metrics: Sequence[Metric]) -> int:
    """2 if ours is better, 0 if it is worse, and 1 for a tie or if they cannot be compared."""
    if not (ours.is_complete(metrics[:1]) and theirs.is_complete(metrics[:1])):
        return 1
    if "pruned" not in (ours.status, theirs.status):
        left, right = ours.standing(metrics), theirs.standing(metrics)
        return (left > right) + (left >= right)
    scores = at_last_common_step(ours, theirs, metrics[0])
    return (scores[0] > scores[1]) + (scores[0] >= scores[1]) if scores else 1


def _is_complete(memory: Sequence[Pick], control: Pick) -> bool:
    return all(one.closed for one in (*memory, control))


def _result(tests: Sequence[EProcess]) -> str:
    if not any(test.n for test in tests):
        return "untested"
    if all(test.greater for test in tests):
        return "helps"
    return "harms" if all(test.less for test in tests) else "inconclusive"


def _row(against: str, test: EProcess) -> Json:
    return {
        "arm": "memory",
        "against": against,
        "n": test.n,
        "e_value": test.e_value,
        "p": test.p,
        "effect": test.effect,
        "interval": list(test.interval),
        "harm_e_value": test.mirror_e_value,
        "decided": "helps" if test.greater else "harms" if test.less else None,
    }
