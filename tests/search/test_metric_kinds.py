"""Metrics with a target, with only a limit, or that are only recorded."""

import statistics

import pytest

from support.playing import ok, planned, play
from support.search import grid, search
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.llm import prompts

UNIT = {"min": 0, "max": 1}
PH = Metric(name="ph", target=7.4)


def test_values_equally_far_from_a_target_tie():
    below, above, on, far = (Outcome("ok", {"ph": ph}).standing([PH]) for ph in (7.3, 7.5, 7.4, 9.0))
    assert on > below == above > far


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"cost": {"at_most": 4}, "seconds": {}}, "has no objective"),
        ({"ph": {"target": 7, "goal": "max"}}, "both goal and target"),
    ],
)
def test_a_study_must_say_what_is_better(metrics, message):
    with pytest.raises(BadInput, match=message):
        planned(metrics=metrics)


def test_picks_close_in_on_a_target():
    evidence = search(grid({"x": UNIT, "y": UNIT}), lambda x, y: {"ph": 2 + 9 * x * x + 3 * y}, [PH], 3)
    errors = [abs(one.outcome.metrics["ph"] - 7.4) for one in evidence]
    assert min(errors) < 0.1
    assert statistics.median(errors[-10:]) < statistics.median(errors[:10]) / 4


def test_picks_approach_a_limit_on_which_the_optimum_lies_from_within():
    metrics = [Metric(name="score", goal="max"), Metric(name="cost", at_most=0.6)]
    space = grid({"x": UNIT, "y": UNIT})
    evidence = search(space, lambda x, y: {"score": 2 * x + y, "cost": x * x + y * y}, metrics, 4)
    assert max(one.outcome.standing(metrics) for one in evidence)[1] == pytest.approx(3**0.5, abs=0.01)
    assert sum(0.55 < one.outcome.metrics["cost"] <= 0.6 for one in evidence[-10:]) >= 7


def test_a_recorded_metric_changes_no_pick():
    def picks(seconds):
        design = {"replicates": 1, "rounds": 2}
        found = planned(metrics={"seconds": {}, "score": "max"}, design=design, forecaster={"kind": "gp"})
        played = play(
            found.plan, found.blobs, evaluate=lambda task: ok(task.args["params"]["x"], seconds=seconds(task))
        )
        return [task.args for task in played.tasks]

    assert picks(lambda task: task.args["params"]["y"]) == picks(lambda task: -task.args["seed"])


@pytest.mark.parametrize(
    "design", [{"confirm": {"top": 2}}, {"kind": "async", "parallel": 20, "controls": 0}]
)
def test_a_limit_and_a_recorded_metric_are_no_objectives_even_when_written_first(desk, design):
    rows = (f"{x},{y},{5 + x / 2 + y / 100},{x + y},{-x}" for x in range(8) for y in range(6))
    desk.write("table.csv", "\n".join(["x,y,ph,cost,seconds", *rows]))
    metrics = {"seconds": {}, "cost": {"at_most": 9}, "ph": {"target": 7.4}}
    whole = {} if "kind" in design else {"sample": 46, "rounds": 1}
    summary = desk.run(metrics=metrics, design=design | whole)
    assert summary["best"]["params"] == {"x": 5, "y": 0}
    assert summary["best"]["metrics"] == {"ph": 7.5, "cost": 5, "seconds": -5}
    assert "pareto" not in summary
    assert "nearest to 7.4 (primary)" in desk.call("check", "study.toml").out
    desk.call("verify", summary["run"], "--recompute")
    if "kind" in design:
        desk.call("report", summary["run"], "-o", "report.html")
        assert "lowest <b>distance of ph from 7.4" in (desk.folder / "report.html").read_text()


def test_the_pareto_set_has_only_objectives_and_stop_at_is_a_distance_from_the_target(desk):
    rows = (f"{x},{y},{x},{x},{y}" for x in range(8) for y in range(6))
    desk.write("table.csv", "\n".join(["x,y,ph,score,cost", *rows]))
    metrics = {"cost": {"at_most": 1}, "ph": {"target": 5}, "score": "max"}
    summary = desk.run(metrics=metrics, design={"sample": 48, "rounds": 0})
    assert {tuple(one["params"].values()) for one in summary["pareto"]} == {
        (x, y) for x in (5, 6, 7) for y in (0, 1)
    }
    first = [{"x": x, "y": 0} for x in (7, 0, 4)]
    design = {"kind": "async", "sample": 0, "first": first, "stop_at": 6, "parallel": 1}
    summary = desk.run(name="stops", metrics=metrics, design=design)
    assert (summary["stopped_by"], summary["evaluations"]) == ("stop_at", 3)


def test_a_model_is_told_what_a_metric_without_a_goal_means():
    def system(*metrics):
        return repr(prompts.forecasting("", metrics, "evidence", [], []))

    assert "nearest" in system(PH)
    assert "within its limits" in system(PH, Metric(name="cost", at_most=1))
    assert "nearest" not in system(Metric(name="score", goal="max"))


def test_values_without_names_are_read_in_the_order_in_which_the_metrics_are_written(desk):
    desk.write("model.py", "def measure(x, y):\n    return 30, 0.5\n")
    summary = desk.run(
        metrics={"cost": {"at_most": 40}, "loss": "min"},
        evaluator={"kind": "python", "function": "model:measure"},
        design={"sample": 1, "rounds": 0},
    )
    assert summary["best"]["metrics"] == {"cost": 30, "loss": 0.5}
