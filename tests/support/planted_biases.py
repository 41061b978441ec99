"""Biases to plant in the async design, to show that counting false findings would reveal them."""

from collections import deque
from dataclasses import replace
from unittest import mock

from support.false_findings import SCENARIOS
from trialfleet_core.designs.asynchronous import decision
from trialfleet_core.designs.asynchronous.comparisons import Comparisons
from trialfleet_core.designs.asynchronous.search import Search


def _compare_many_times_from_one_history():
    wanted, begin = Search._wanted, Search._begin_decision

    def one_at_a_time_after_the_sample(search, schedule):
        return 0 if search._sampling else min(wanted(search, schedule), 1)

    def forgetting_the_last_comparison(search, schedule, picks):
        search._compared_at = 0
        return begin(search, schedule, picks)

    return mock.patch.multiple(
        Search, _wanted=one_at_a_time_after_the_sample, _begin_decision=forgetting_the_last_comparison
    )


def _pass_over_open_comparisons():
    real = Comparisons.test

    def test(comparisons, arm, final=False):
        waiting = sorted(comparisons._open[arm], key=lambda c: not all(one.outcome for one in (*c[0], c[1])))
        comparisons._open[arm] = deque(waiting)
        return real(comparisons, arm, final)

    return mock.patch.object(Comparisons, "test", test)


def _value(pick):
    return pick.outcome.metrics["score"]


def _drop_comparisons_with_a_poor_pick():
    real = Comparisons._score

    def score(comparisons, memory, control):
        """A score of a half leaves the wealth as it was."""
        return real(comparisons, memory, control) if min(map(_value, memory)) > -0.5 else 0.5

    return mock.patch.object(Comparisons, "_score", score)


def _count_ties_as_wins():
    def score(comparisons, memory, control):
        return sum(_value(one) >= _value(control) for one in memory) / len(memory)

    return mock.patch.object(Comparisons, "_score", score)


def _measure_the_controls_last_choice():
    real = decision._comparison

    def comparison(batches, controls, secret):
        return real(batches | {arm: batches[arm][-1:] for arm in controls}, controls, secret)

    return mock.patch.object(decision, "_comparison", comparison)


def _start_controls_first():
    real = decision._comparison
    return mock.patch.object(
        decision, "_comparison", lambda *given: sorted(real(*given), key=lambda one: one.arm == "memory")
    )


_ONE_HISTORY = replace(SCENARIOS["clusters by the evidence"], sample=10, task_seconds=0)
_CLUSTERS = SCENARIOS["duration follows the outcome"]
PLANTED = {
    "many comparisons from one history": (_compare_many_times_from_one_history, _ONE_HISTORY, 64),
    "open comparisons passed over": (_pass_over_open_comparisons, _CLUSTERS, 64),
    "comparisons with a poor memory pick dropped": (_drop_comparisons_with_a_poor_pick, _CLUSTERS, 8),
    "ties counted as wins": (_count_ties_as_wins, SCENARIOS["heavy ties"], 8),
    "a control's last choice measured": (_measure_the_controls_last_choice, SCENARIOS["good prior"], 8),
    "control picks started first": (_start_controls_first, SCENARIOS["drift in time"], 1),
}
"""Each has a function that gives its patch, and a scenario and a number of slots with which it does harm."""
