"""The async design through the real protocol, in virtual time."""

import json
import random
from collections import Counter, defaultdict
from statistics import mean

import pytest

from support.playing import ok, planned
from support.virtual_time import VirtualSearch
from trialfleet.plugins import Forecaster, Traits
from trialfleet_core.designs.asynchronous.comparisons import Comparisons
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option
from trialfleet_core.stats.betting import EProcess
from trialfleet_workers.forecasters.random import flat_forecast
from trialfleet_workers.plugins.registry import registered

GRID = {"grid": {"x": list(range(20)), "y": list(range(20))}}
RANGES = {"grid": {"x": {"min": 0, "max": 19}, "y": {"min": 0, "max": 19, "integer": True}}}


def height(params):
    return -((params["x"] - 13) ** 2) - (params["y"] - 5) ** 2


def bowl(timing=0):
    durations = random.Random(timing)
    return lambda task, now: (ok(height(task.args["params"])), durations.lognormvariate(0.7, 0.8))


def search(evaluate=None, slots=1, task_seconds=0.0, options=GRID, forecaster="random", **design):
    study = planned(options=options, forecaster={"kind": forecaster}, design={"kind": "async", **design})
    return VirtualSearch(study, evaluate or bowl(), slots, task_seconds)


def most_at_once(evaluated):
    changes = sorted([(one.started, 1) for one in evaluated] + [(one.ended, -1) for one in evaluated])
    running = 0
    return max(running := running + change for _, change in changes)


class Spy(Forecaster):
    version = "1"

    def forecast(self, request, context):
        seen.append(request)
        return flat_forecast(request)


class Paid(Spy):
    def bind(self, pinning):
        return Traits(metered=True)


seen = []


@pytest.fixture
def spy():
    seen.clear()
    with registered("forecaster", "spy", Spy), registered("forecaster", "paid", Paid):
        yield seen


@pytest.mark.parametrize("options", [GRID, RANGES], ids=["listed", "ranges"])
@pytest.mark.parametrize("slots", [1, 8])
def test_a_restart_after_any_step_repeats_no_task_and_changes_nothing(options, slots):
    def run(after_step):
        keys = {"evaluations": 40, "controls": 12, "candidates": 80, "confirm": {"top": 2, "repeats": 2}}
        return search(slots=slots, task_seconds=0.1, options=options, **keys).run(after_step)

    writes = set()

    def restart_after_each_write(run):
        if (write := (len(run.receipts), len(run.played.results))) not in writes:
            writes.add(write)
            run.restart()

    restarted, undisturbed = run(restart_after_each_write), run(lambda _: None)
    assert set(Counter(task.key for task in restarted.played.tasks).values()) == {1}
    assert len({pick["option"] for pick in restarted.picks}) == len(restarted.picks) == 40
    assert slots > 1 or restarted.findings["result_digest"] == undisturbed.findings["result_digest"]


@pytest.mark.parametrize("forecaster", ["gp", "paid"])
@pytest.mark.parametrize("stop", [{}, {"stop_at": -5}, {"patience": 7}], ids=str)
def test_one_at_a_time_the_result_does_not_depend_on_timing(forecaster, stop, spy):
    digests = {
        search(
            bowl(timing),
            4,
            seconds,
            forecaster=forecaster,
            parallel=1,
            evaluations=30,
            sample=5,
            controls=12,
            **stop,
        )
        .run()
        .findings["result_digest"]
        for timing, seconds in enumerate([0, 1, 30])
    }
    assert len(digests) == 1


def test_one_search_gives_the_verdict_that_its_picks_and_outcomes_imply():
    run = search(slots=8, options=RANGES, forecaster="gp", evaluations=100, candidates=200).run()
    verdict, comparisons = run.findings["verdict"], defaultdict(list)
    for pick in run.picks:
        comparisons[pick.get("comparison")].append(pick)
    plain = comparisons.pop(None)
    assert verdict["result"] == "helps" and {pick["arm"] for pick in plain} == {None, "memory"}
    assert verdict["control_evaluations"] == sum(p["arm"] in ("placebo", "neutral") for p in run.picks) <= 30
    for row in verdict["comparisons"]:
        scores = []
        for _, members in sorted(comparisons.items()):
            memory = [height(pick["params"]) for pick in members if pick["arm"] == "memory"]
            assert len(memory) == 3
            for theirs in (height(p["params"]) for p in members if row["against"] in p.get("control_of", ())):
                scores.append(mean((ours > theirs) + (ours == theirs) / 2 for ours in memory))
        assert (row["n"], row["e_value"]) == (len(scores), pytest.approx(EProcess.of(scores).e_value))


def test_each_comparison_waits_for_the_sample_and_for_a_new_outcome():
    run = search(slots=64, evaluations=380, sample=10).run()
    sample = {pick["key"] for pick in run.picks if pick["arm"] is None}
    compared = {pick["round"] for pick in run.picks if "comparison" in pick}
    known, last = set(), 0
    for entry in run.played.entries[2:-1]:
        bound = run.played.load(entry.input)["tasks"]
        known |= {args["option"] for _, label, args in bound if label[0] == "evaluate"}
        if entry.phase == "decide" and entry.round in compared:
            assert {p["option"] for p in run.picks if p["key"] in sample} <= known and len(known) > last
            last = len(known)
    assert len(compared) > 5


def test_no_comparison_is_added_while_those_that_are_committed_are_likely_to_decide():
    comparisons = Comparisons(planned(design={"kind": "async"}).plan)

    def pick(arm, score):
        outcome = None if score is None else Outcome("ok", {"score": score})
        control_of = [] if arm == "memory" else [arm]
        return Pick("evaluate", 0, 1, arm, Option.of({}), "", outcome, control_of=control_of)

    for placebo in (None, 0, 0, 0, 0, 0):
        comparisons.add([pick("memory", 1), pick("placebo", placebo), pick("neutral", 1)])
    assert comparisons.test("placebo").n == 0
    assert (comparisons.next_controls(50), comparisons.next_controls(20)) == (
        ["neutral"],
        ["placebo", "neutral"],
    )


def test_an_open_comparison_holds_back_all_later_ones_and_one_never_started_counts_half():
    stuck = []

    def evaluate(task, now):
        stuck.append(task.arm in ("placebo", "neutral") and True not in stuck)
        return ok(height(task.args["params"])), 1e6 if stuck[-1] else 1

    def finish_late(run):
        # That control has no evidence until its first pick ends, however many later ones have.
        assert run.now > 1e6 or 1.0 in run.protocol.progress.get("e_values", {"": 1.0}).values()
        if len(run.picks) >= 40:
            run.config = run.config.model_copy(update={"finish": True})

    run = search(evaluate, slots=2, forecaster="gp", sample=4, evaluations=100).run(finish_late)
    committed = Counter(arm for pick in run.picks for arm in pick.get("control_of", ()))
    assert run.findings["stopped_by"] == "finish" and len(run.evaluated) < len(run.picks)
    assert {row["against"]: row["n"] for row in run.findings["verdict"]["comparisons"]} == committed


def test_forecasters_learn_of_picks_in_flight_and_all_arms_get_the_same_request_but_for_evidence(spy):
    run = search(slots=8, forecaster="spy", evaluations=60).run()
    by_seed = defaultdict(list)
    for request in spy:
        by_seed[request.seed].append(request)
        pending = {one.id for one in request.pending}
        assert pending.isdisjoint(one.id for one in request.options)
        assert pending.isdisjoint(one.option.id for one in request.evidence)
    triples = [requests for requests in by_seed.values() if len(requests) == 3]
    assert max(len(request.pending) for request in spy) >= 7 and len(triples) > 5 and run.finished
    for requests in triples:
        assert (
            len({(one.options.ids.tobytes(), json.dumps([p.id for p in one.pending])) for one in requests})
            == 1
        )
    assert len({[bool(one.evidence) for one in requests].index(False) for requests in triples}) > 1


@pytest.mark.parametrize(("slots", "task_seconds"), [(8, 0.1), (64, 0.2), (4, 2)])
def test_slots_do_not_wait_for_forecasts(slots, task_seconds):
    run = search(
        slots=slots, task_seconds=task_seconds, options=RANGES, candidates=300, evaluations=20 * slots + 100
    ).run()
    start, end = run.evaluated[len(run.evaluated) // 5].ended, max(one.started for one in run.evaluated)
    busy = sum(max(min(one.ended, end) - max(one.started, start), 0) for one in run.evaluated)
    assert busy / (end - start) / slots > 0.97 and most_at_once(run.evaluated) == slots


def test_a_paid_forecast_gives_several_picks_and_is_made_ahead(spy):
    run = search(lambda task, now: (ok(1), 5), task_seconds=1, forecaster="paid", evaluations=50).run()
    assert len(spy) == 10 and run.now == 50 * 5


def test_parallel_limits_the_evaluations_at_once_and_first_is_measured_first():
    first = [{"x": 3, "y": 4}, {"x": 0, "y": 1}]
    run = search(slots=8, parallel=3, evaluations=30, first=first, sample=0).run()
    assert most_at_once(run.evaluated) == 3
    assert [task.args["params"] for task in run.played.of("evaluate")[:2]] == first
    assert [pick["arm"] for pick in run.picks[:3]] == [None, None, "memory"]


def test_each_way_to_stop_lets_running_evaluations_end():
    reached = search(slots=4, stop_at=-20, evaluations=300, controls=0).run()
    hit = next(one.ended for one in reached.evaluated if one.value["metrics"]["score"] >= -20)
    assert reached.findings["stopped_by"] == "stop_at" and max(one.started for one in reached.evaluated) < hit
    assert reached.findings["evaluations"] == len(reached.played.of("evaluate"))

    patient = search(patience=12, controls=0).run()
    scores = [one.value["metrics"]["score"] for one in patient.evaluated]
    assert (patient.findings["stopped_by"], len(scores)) == ("patience", scores.index(max(scores)) + 13)

    timed = search(slots=2, minutes=1).run()
    assert timed.findings["stopped_by"] == "minutes"
    assert max(one.started for one in timed.evaluated) < 60 <= timed.now


@pytest.mark.parametrize("x", [[1, 2, 3], {"min": 1, "max": 3, "integer": True}], ids=["listed", "range"])
def test_a_search_ends_when_every_option_is_measured(x):
    options = {"grid": {"x": x, "y": list(range(6))}, "exclude": [{"x": 1, "y": 0}]}
    run = search(slots=4, options=options, sample=3).run()
    assert (run.findings["stopped_by"], run.findings["evaluations"]) == ("options", 17)


def test_a_forecaster_that_ignores_evidence_is_not_compared_for_ever():
    verdict = search(evaluations=150, controls=12).run().findings["verdict"]
    assert verdict["result"] == "inconclusive" and [row["n"] for row in verdict["comparisons"]] == [12, 12]


def test_what_is_stored_for_an_evaluation_does_not_grow_with_the_search():
    def stored(evaluations):
        run = search(options=RANGES, candidates=60, evaluations=evaluations, controls=0).run()
        return sum(map(len, run.played.blobs.values())) / evaluations

    assert stored(300) < 1.2 * stored(60)
