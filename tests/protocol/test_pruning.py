"""Steps, the rule that prunes, and what comparisons and forecasters make of pruned evaluations."""

import json
import math
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.playing import ok, planned
from support.virtual_time import VirtualSearch
from trialfleet.plugins import ForecastRequest, Metric, Observation, Option, Outcome
from trialfleet_core.designs.asynchronous.comparisons import Comparisons
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.designs.asynchronous.pruning import Pruner
from trialfleet_core.digests import encode
from trialfleet_core.protocol.steps import AtRung, AttemptSteps, StepLog, at_rungs
from trialfleet_core.study.prune import Prune
from trialfleet_workers.forecasters.unfinished import with_stand_ins

SCORE, PRUNE = Metric(name="score", goal="max"), Prune(grace=2)
FINITE = st.floats(allow_nan=False, allow_infinity=False)


def curve(*values, first=1):
    return [{"step": step, "score": value} for step, value in enumerate(values, first)]


def finished(*values):
    return Outcome("ok", {"score": values[-1]}, steps=curve(*values))


def pruned(*values, first=1):
    return Outcome("pruned", steps=curve(*values, first=first))


def test_odd_steps_have_a_defined_result():
    log = StepLog(["score"], PRUNE)
    for step, values in [
        (1, {"score": 0.5, "text": "a", "flag": True}),
        (1.0, {"score": 0.9, "rate": 2}),
        (3, {"score": math.nan, "rate": -math.inf}),
        (2, {"score": 1}),
        *((step, {"score": 1}) for step in (math.nan, math.inf, "4", True, None, 10**400)),
    ]:
        log.add(step, values)
    assert log.steps == [{"step": 1, "score": 0.5, "rate": 2}, {"step": 3, "score": None, "rate": None}]
    assert at_rungs(log.steps, SCORE, PRUNE) == [AtRung(2, 3, None)]


def test_very_many_steps_are_thinned_but_keep_every_rung_and_the_last():
    log = StepLog(["score"], PRUNE)
    for step in range(1, 50_001):
        log.add(step, {"score": 0.5})
    kept = [one["step"] for one in log.steps]
    assert kept[:2000] == list(range(1, 2001)) and len(kept) < 2700
    assert {4374, 13122, 39366, 50_000} <= set(kept)


NUMBERS = st.floats() | st.integers(-2, 20)


@given(st.lists(st.tuples(NUMBERS, st.dictionaries(st.sampled_from(["score", "step", "b"]), NUMBERS))))
def test_the_coordinator_gets_the_same_steps_as_the_result(reports):
    log, live = StepLog(["score"], PRUNE), AttemptSteps()
    for step, values in reports:
        if sent := log.add(step, values):
            live.add(1, json.loads(encode(sent)))
    numbers = [one["step"] for one in log.steps]
    assert live.joined() == log.steps and numbers == sorted(set(numbers))
    assert log.rungs_reached == len(at_rungs(log.steps, SCORE, PRUNE))


def test_a_resumed_attempt_continues_the_curve_and_one_that_starts_over_replaces_it():
    steps = AttemptSteps()
    steps.replace(1, curve(1, 2, 3, 4))
    steps.replace(2, curve(30, 40, 50, first=3))
    assert steps.joined() == curve(1, 2, 30, 40, 50)
    steps.replace(3, curve(7))
    assert (steps.joined(), steps.joined(last_step=2)) == (curve(7), curve(1, 2))


def test_a_reduced_metric_is_judged_by_its_best_so_far():
    best = Metric(name="score", goal="max", reduce="max")
    assert at_rungs(curve(5, None, 1, 1, 1, 2), best, PRUNE) == [AtRung(2, 2, 5), AtRung(6, 6, 5)]


@pytest.mark.parametrize("factor", [2, 3, 5])
def test_about_one_in_factor_goes_on(factor):
    pruner, random = Pruner(Prune(grace=2, factor=factor), [SCORE]), Random(1)
    going = sum(pruner.judge(str(key), AtRung(2, 2, random.random())) is None for key in range(2000))
    assert going / 2000 == pytest.approx(1 / factor, abs=0.04)


def test_the_first_and_ties_go_on_and_nan_does_only_if_nothing_is_better():
    pruner = Pruner(PRUNE, [SCORE])
    reasons = [
        pruner.judge(str(key), AtRung(2, 2, value)) for key, value in enumerate([None, None, 1, 1, None])
    ]
    assert reasons == [None] * 4 + ["at step 2, score was not a finite number, behind 2 of 4 that got there"]
    assert not (pruner.is_new("2", 2) or pruner.is_new("4", 6)) and pruner.is_new("2", 6)


def test_nothing_is_pruned_at_the_last_step_or_for_being_behind_what_cannot_be_best():
    pruner = Pruner(PRUNE, [SCORE, Metric(name="size", at_most=1)])
    pruner.ended("large", Outcome("ok", {"score": 9, "size": 2}, steps=curve(*[9] * 6)))
    pruner.ended("broken", Outcome("failed", steps=curve(9, 9)))
    assert pruner.judge("a", AtRung(2, 2, 1)) is None
    pruner.ended("a", Outcome("ok", {"score": 5, "size": 0}, steps=curve(1, 1, 5, 5, 5, 5)))
    assert pruner.judge("b", AtRung(6, 6, 0)) is None and pruner.judge("c", AtRung(2, 2, 0))


@pytest.mark.parametrize(
    ("memory", "control", "x"),
    [
        (finished(1, 2, 9), pruned(1, 3), 0),
        (pruned(1, 3), finished(1, 2, 9), 1),
        (pruned(1, 2), pruned(5, 2, 0), 0.5),
        (pruned(1, None), finished(0, 0, 0), 0),
        (pruned(1, 2), pruned(0, first=3), 0.5),
        (pruned(1, 2), Outcome("failed"), 0.5),
        (pruned(1, 2), Outcome("failed", steps=curve(4)), 0),
    ],
)
def test_a_pair_with_a_pruned_member_is_compared_at_the_last_step_of_both(memory, control, x):
    comparisons, option = Comparisons(planned(design={"kind": "async"}).plan), Option.of({"x": 1})
    comparisons.add(
        [
            Pick("evaluate", 0, 1, "memory", option, "a", memory, comparison=1),
            Pick("evaluate", 0, 1, "placebo", option, "b", control, comparison=1, control_of=["placebo"]),
        ]
    )
    assert list(comparisons.test("placebo").values) == [x]


def stand_ins(unfinished, results, metric=SCORE):
    seen = [Observation(Option.of({"x": x}), one) for x, one in enumerate([*unfinished, *results])]
    count = len(unfinished)
    request = with_stand_ins(ForecastRequest(None, seen[count:], [metric], 1, unfinished=seen[:count]))
    ordered = sorted(request.evidence, key=lambda one: one.option.params["x"])
    return [one.outcome.metrics["score"] for one in ordered[:count]]


def ended_at(result, *values):
    return Outcome("ok", {"score": result}, steps=curve(*values))


@pytest.mark.parametrize(("result", "expected"), [(9, [-1, -1, 4, 10]), (3, [-3, -3, 0, 4])])
def test_a_later_gain_fades_towards_the_worst_stand_in_and_a_later_loss_does_not(result, expected):
    unfinished = [pruned(-1), pruned(None), pruned(2), Outcome("running", steps=curve(6))]
    assert stand_ins(unfinished, [ended_at(result, 5)]) == expected


def test_a_stand_in_keeps_its_rank_and_learns_from_those_that_stopped_later():
    assert stand_ins([pruned(1), pruned(2)], [ended_at(20, 1), ended_at(10, 2)]) == [10, 20]
    assert stand_ins([pruned(1), pruned(1, 7)], [ended_at(9, 2, 7)]) == [9, 9]
    assert stand_ins([pruned(1), pruned(1, 7)], []) == [7, 7]


def test_a_stand_in_follows_the_goal_and_does_not_pass_a_target():
    assert stand_ins([pruned(4)], [ended_at(2, 5)], Metric(name="score", goal="min")) == [1]
    near = Metric(name="score", target=10)
    assert stand_ins([pruned(5), pruned(15), pruned(11)], [ended_at(8, 5)], near) == [8, 12, 10]


@pytest.mark.filterwarnings("error")
@given(
    st.lists(st.lists(st.none() | FINITE, max_size=3), max_size=4),
    st.lists(st.lists(FINITE, min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from([SCORE, Metric(name="score", target=-1e308)]),
)
def test_stand_ins_are_finite_whatever_the_steps(stopped, ended, metric):
    found = stand_ins([pruned(*one) for one in stopped], [finished(*one) for one in ended], metric)
    assert len(found) == len(stopped) and all(map(math.isfinite, found))


def test_controls_see_the_same_unfinished_outcomes_shuffled_or_none_and_the_run_rebuilds():
    def evaluate(task, now):
        value = Random(task.args["seed"]).random()
        return ok(value) | {"steps": curve(*[value] * 8)}, 1 + 9 * value

    design = {"kind": "async", "evaluations": 40, "sample": 4, "controls": 8}
    search = VirtualSearch(planned(design=design, prune={"grace": 2}), evaluate, slots=4).run()
    shown = {}
    for task in search.played.of("forecast"):
        blocks = json.loads(task.derived[task.args["view"]])["evidence"]
        seen = [one for name in blocks for one in json.loads(task.derived[name])]
        outcomes = sorted(encode([one["status"], one["metrics"], one.get("steps")]) for one in seen)
        shown.setdefault(task.position.round, {})[task.arm] = outcomes
    compared = [arms for arms in shown.values() if len(arms) == 3]
    assert all(arms["memory"] == arms["placebo"] and not arms["neutral"] for arms in compared)
    assert {json.loads(one)[0] for arms in compared for one in arms["memory"]} == {"ok", "pruned", "running"}
    search.restart()
    assert not search.protocol.unexplained and search.findings["outcomes"]["pruned"] > 10
