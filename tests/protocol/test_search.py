import random
from collections import Counter
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.playing import noise, ok, planned, play
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import derive_seed, encode, shuffled
from trialfleet_core.protocol.machine import Diverged, Protocol
from trialfleet_core.protocol.receipts import chain
from trialfleet_core.protocol.tasks import Result
from trialfleet_workers.runtime import actions

ARMS = ("memory", "placebo", "neutral")


def bowl(task):
    x, y = task.args["params"]["x"], task.args["params"]["y"]
    return {**ok(-((x - 3) ** 2) - (y - 2) ** 2 + noise(task) / 100), "notes": f"at {x}"}


def played(order=None, evaluate=bowl, **tables):
    study = planned(**tables)
    return play(study.plan, study.blobs, order, evaluate=evaluate)


def picks(run):
    return [pick for output in run.outputs("sample") + run.outputs("allocate") for pick in output["picks"]]


def evidence(run, arm, round):
    [task] = [task for task in run.of("forecast") if task.label[1:] == [0, round, arm]]
    blocks = run.load(task.args["view"])["evidence"]
    return sorted((one for block in blocks for one in run.load(block)), key=lambda one: one["option"])


def test_no_evaluation_is_due_until_its_picks_are_committed():
    study = planned()
    protocol = Protocol(design_of(study.plan).steps(study.blobs.__getitem__), [], [])
    for phase in ("study", "sample"):
        due = protocol.take()
        assert ([entry.phase for entry in due.entries], due.tasks) == ([phase], [])
        assert not protocol.take().tasks
        protocol.committed()
    assert {task.job.action for task in protocol.take().tasks} == {"evaluate"}


def test_a_result_that_is_not_due_is_not_taken():
    study = planned()
    early = played().of("evaluate")[0]
    assert not Protocol(design_of(study.plan).steps(study.blobs.__getitem__), [], []).record(
        Result.of(early.key, b"{}")
    )


def test_no_forecaster_or_allocator_can_read_a_metric_column_or_the_table(tmp_path):
    rows = (f"{x},{y},{x}{y}.0625,{x}{y}.03125" for x in range(1, 9) for y in range(6))
    (tmp_path / "t.csv").write_text("\n".join(["x,y,Score,other", *rows]))
    table = {
        "options": {"file": "t.csv", "ignore": ["other"]},
        "evaluator": {"kind": "table", "file": "t.csv"},
    }
    study = planned(tmp_path, **table, design={"rounds": 1, "arms": ["neutral"]})
    run = play(study.plan, study.blobs)
    assert b".0625" in b"".join(run.blobs[name] for name in run.of("evaluate")[0].job.needs)
    for task in run.of("forecast") + run.of("allocate"):
        readable = b"".join(
            [task.job.payload, encode(task.args), *(run.blobs[n] for n in {*task.needs, *task.job.needs})]
        )
        assert b'"x"' in readable and b".0625" not in readable and b".03125" not in readable


def test_no_plug_in_is_told_its_arm(monkeypatch):
    shown = []
    for name, action in list(actions.ACTIONS.items()):

        def spy(plugin, request, args, context, answer=action.answer):
            told = [getattr(context, field.name) for field in fields(context) if field.name != "blobs"]
            shown.append(repr((plugin, request, told, [context.blob(name) for name in context.needs])))
            return answer(plugin, request, args, context)

        monkeypatch.setitem(actions.ACTIONS, name, actions.Action(action.request, spy))
    run = played()
    shown += [repr((task.args, task.job)) for task in run.of("evaluate")]
    assert len(shown) == len(run.tasks)
    for word in (*ARMS, "shuffled"):
        assert not any(word in text for text in shown)


def test_arms_share_seeds_and_differ_in_evidence_alone():
    run = played(design={"sample": 12})
    first = [task.args for task in run.of("forecast") if task.label[2] == 1]
    views = [{**args, "view": run.load(args["view"]) | {"evidence": None}} for args in first]
    assert len({encode(view) for view in views}) == 1
    true, placebo = evidence(run, "memory", 1), evidence(run, "placebo", 1)
    assert (
        [one["option"] for one in true]
        == [one["option"] for one in placebo]
        == sorted(o["option"] for o in true)
    )
    scores = [[one["metrics"]["score"] for one in view] for view in (true, placebo)]
    assert scores[0] != scores[1] and sorted(scores[0]) == sorted(scores[1])
    assert evidence(run, "neutral", 2) == []
    assert set(true[0]) == {"option", "params", "status", "metrics"}


def test_forecasts_are_sent_in_an_order_that_changes_from_round_to_round():
    run = played(design={"rounds": 12, "batch": 1})
    orders = {
        tuple(task.arm for task in run.of("forecast") if task.position.round == n) for n in range(1, 13)
    }
    assert len(orders) >= 4 and {frozenset(order) for order in orders} == {frozenset(ARMS)}


def test_the_shuffle_of_the_placebo_does_not_follow_from_the_seed():
    def permutation(shift):
        run = played(evaluate=lambda task: ok(shift + noise(task)), design={"sample": 12, "rounds": 1})
        true, shown = ([one["metrics"] for one in evidence(run, arm, 1)] for arm in ("memory", "placebo"))
        return tuple(map(true.index, shown))

    assert len({permutation(shift) for shift in range(5)}) == 5


def test_the_ledger_stores_no_evidence_and_no_drawn_options():
    ranges = {"grid": {"x": {"min": 0, "max": 8}, "y": {"min": 0, "max": 6}}}
    run = played(options=ranges, design={"rounds": 3, "candidates": 50})
    jobs = {task.job.digest for task in run.tasks}
    for entry in run.entries[1:]:
        assert set(run.load(entry.input)["payloads"]) <= jobs


def test_a_tie_on_the_first_metric_is_broken_by_the_others_and_counted():
    def evaluate(task):
        x, y = task.args["params"]["x"], task.args["params"]["y"]
        return ok(min(x, 5), cost=abs(x - 6) + y)

    everything = {"sample": 48, "rounds": 0}
    metrics = {"score": "max", "cost": "min"}
    for design, ties in ((everything, 17), (everything | {"confirm": {"top": 3, "repeats": 2}}, 2)):
        best = played(evaluate=evaluate, metrics=metrics, design=design).findings["best"]
        assert (best["params"], best["ties"]) == ({"x": 6, "y": 0}, ties)


def test_an_arm_sees_the_sample_and_its_own_picks_and_is_shuffled_afresh():
    run = played(design={"sample": 12})
    own = {pick["option"] for pick in picks(run)[:18] if pick["arm"] in (None, "placebo")}
    views = [{one["option"]: one["metrics"] for one in evidence(run, "placebo", round)} for round in (1, 2)]
    assert set(views[1]) == own
    assert sum(views[0][option] == views[1][option] for option in views[0]) < 6


def test_notes_enter_evidence_only_when_asked_and_the_verdict_says_so():
    run = played(design={"notes": True})
    assert all(one["notes"] for one in evidence(run, "memory", 1)) and run.findings["verdict"]["notes"]


def test_shuffling_is_uniform_and_so_may_leave_things_in_place():
    counts = Counter(tuple(shuffled("abc", derive_seed(1, "test", index))) for index in range(6000))
    assert len(counts) == 6 and all(880 < count < 1120 for count in counts.values())


def test_evaluations_are_sent_in_an_order_shuffled_across_arms():
    run = played(design={"replicates": 30, "rounds": 1})
    first = {task.label[1]: task.arm for task in reversed(run.of("evaluate")) if task.arm}
    assert set(first.values()) == set(ARMS)


@pytest.mark.parametrize(("reuse", "scope"), [("per-arm", 4), ("per-replicate", 2), ("per-run", 1)])
def test_reuse_decides_how_often_an_option_is_measured(reuse, scope):
    run = played(design={"replicates": 4, "reuse": reuse})
    measured = Counter((*task.label, task.args["option"]) for task in run.of("evaluate"))
    assert {len(task.label) for task in run.of("evaluate")} == {scope} and set(measured.values()) == {1}
    assert run.findings["evaluations"] == 64 and (len(measured) == 64) == (reuse == "per-arm")
    assert run.findings["verdict"]["recorded_values"] == (reuse == "per-run")
    assert len({task.args["seed"] for task in run.of("evaluate")}) == len(measured)


def test_no_arm_picks_an_option_twice_and_running_out_ends_cleanly():
    run = played(options={"grid": {"x": [1, 2, 3], "y": [1, 2, 3]}}, design={"rounds": 10})
    for arm in ARMS:
        options = [pick["option"] for pick in picks(run) if pick["arm"] in (None, arm)]
        assert len(options) == len(set(options)) == 9
    assert len(run.outputs("allocate")) == 3


def test_ranges_are_drawn_for_each_arm_and_never_repeated():
    grid = {"x": {"min": 0.0, "max": 8.0}, "y": {"min": 0, "max": 5, "integer": True}}
    design = {"rounds": 6, "candidates": 200, "arms": ["memory"]}
    run = played(options={"grid": grid}, forecaster={"kind": "gp"}, design=design)
    assert len({pick["option"] for pick in picks(run)}) == 16
    assert run.findings["best"]["metrics"]["score"] > -1.5


def test_the_best_option_meets_every_limit_and_the_pareto_set_is_undominated():
    metrics = {"score": "max", "cost": {"goal": "min", "at_most": 4}}

    def evaluate(task):
        return ok(task.args["params"]["x"] - task.args["params"]["y"], cost=task.args["params"]["x"])

    findings = played(evaluate=evaluate, metrics=metrics, design={"sample": 48, "rounds": 0}).findings
    assert findings["best"]["params"] == {"x": 4, "y": 0}
    assert [member["params"] for member in findings["pareto"]] == [{"x": x, "y": 0} for x in (4, 3, 2, 1, 0)]


@settings(max_examples=12)
@given(st.integers(), st.sampled_from(["per-arm", "per-replicate", "per-run"]))
def test_the_order_in_which_results_arrive_changes_nothing(seed, reuse):
    design = {"replicates": 3, "reuse": reuse, "confirm": {"top": 2, "repeats": 2}}
    assert played(random.Random(seed), design=design).findings == played(design=design).findings


def test_raising_rounds_or_replicates_keeps_every_earlier_task():
    small, large = played(design={"replicates": 2}), played(design={"replicates": 3, "rounds": 3})
    assert {task.key for task in small.tasks} < {task.key for task in large.tasks}


def test_resuming_refuses_a_result_that_is_not_the_one_committed():
    study = planned()
    run, receipts = play(study.plan, study.blobs, evaluate=bowl), []
    for entry in run.entries:
        receipts.append(chain(entry, receipts[-1] if receipts else None, 1, "now"))

    def resume(results):
        return Protocol(design_of(study.plan).steps(run.blobs.__getitem__), results.values(), receipts)

    assert resume(run.results).idle
    key = run.of("evaluate")[0].key
    with pytest.raises(Diverged, match="receipt 2"):
        resume(run.results | {key: Result.of(key, encode(ok(99)))})
