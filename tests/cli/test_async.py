"""The async design as a user meets it: keys, summaries, exports, budgets and the API."""

import csv
import io

import pytest

import trialfleet
from support.desk import SCORE


def design(**keys):
    return {"kind": "async", "evaluations": 12, "sample": 4, **keys}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            {"design": design(rounds=3)},
            'rounds belongs to the rounds design, not to kind = "async"; set evaluations',
        ),
        ({"design": design(batch=3)}, "set parallel"),
        ({"design": design(arms=["memory"])}, "set controls"),
        ({"design": design(replicates=5)}, "set controls"),
        ({"design": design(reuse="per-run")}, "set repeats"),
        ({"design": design(), "arms": {"other": {}}}, "[arms.other], which belongs to the rounds design"),
        ({"design": design(plateau=2)}, "plateau, which needs [evolve]"),
        ({"design": {"evaluations": 10}}, 'evaluations needs kind = "async"'),
        ({"design": {"sample": 0}}, "sample is 0, but should be at least 1"),
        ({"design": design(parallel=0)}, "parallel is 0"),
        ({"design": {"kind": "asynch"}}, "'rounds' or 'async'"),
        ({"design": design(first=[{"x": 1}])}, 'first, option 1 needs a value for "y"'),
        ({"design": design(first=[{"x": 99, "y": 1}])}, "first has x = 99, y = 1, which is not among"),
        ({"design": design(first=[{"x": 1, "y": 1}] * 2)}, "one option twice"),
        ({"design": design(evaluations=1, first=[{"x": 1, "y": 1}, {"x": 2, "y": 1}])}, "evaluations is 1"),
        ({"design": design(), "options": {"grid": {"x": {"values": [1], "max": 2}}}}, 'cannot have "max"'),
        (
            {"design": design(), "options": {"grid": {"x": {"values": [1], "default": "a"}}}},
            "should be a number",
        ),
        ({"evaluator": {"kind": "manual", "version": 2}}, 'version, which needs [design] kind = "async"'),
    ],
)
def test_bad_keys_are_refused_before_anything_is_recorded(desk, tables, message):
    assert message in desk.call("run", desk.study(**tables), code=2).err
    assert not (desk.folder / ".trialfleet").exists()


def test_check_points_a_study_that_can_give_no_verdict_to_the_async_design(desk):
    assert "can never give a verdict" in desk.call("check", desk.study()).out
    assert "never" not in desk.call("check", desk.study(design={"replicates": 5})).out
    assert (
        "a verdict needs [design] controls of at least 12"
        in desk.call("check", desk.study(design=design(controls=4))).err
    )
    assert "only a run with" in desk.call("finish", desk.run()["run"], code=2).err


def test_the_summary_counts_failures_names_their_cause_and_a_bound_and_ends_with_a_command(desk):
    ending = "if place % 3 == 2: sys.exit(f'ValueError: batch {place} is empty')\n" + SCORE
    options = {"grid": {"x": {"min": 0, "max": 2}, "y": [2]}}
    keys = design(parallel=1, first=[{"x": 2, "y": 2}])
    out = desk.call("run", desk.study(options=options, design=keys, evaluator=desk.program(ending))).out
    assert "12 evaluations (8 succeeded, 4 failed)" in out
    assert "4 x  the program exited with 1: ValueError: batch 2 is empty" in out
    assert "x is at its max of 2" in " ".join(out.split())
    assert out.splitlines()[-1] == f"Next: trialfleet report {desk.row('small').id}"


def test_in_a_table_a_new_field_gives_way_to_a_parameter_of_its_name(desk):
    options = {"grid": {"x": [1, 2], "y": [1], "steps": [100]}}
    desk.run(options=options, design=design(), evaluator=desk.program())
    line, row = desk.export("small")[0], next(csv.DictReader(io.StringIO(desk.call("export", "small").out)))
    assert (row["steps"], row["trialfleet.steps"], row["comparison"]) == ("100", "[]", "")
    assert line["started"] < line["ended"] and line["params"]["steps"] == 100
    assert line.items() >= {"replicate": 0, "arm": None, "inherited": None, "steps": []}.items()


def test_earlier_results_count_towards_the_sample_and_are_picked_again_only_if_asked(desk):
    desk.write("earlier.csv", "x,y,score\n" + "".join(f"{x},0,1\n" for x in range(4)))
    tables = {"options": {"grid": {"x": list(range(6)), "y": [0]}}, "memory": {"file": "earlier.csv"}}
    for name, repeats, picked in (("once", False, [4, 5]), ("again", True, list(range(6)))):
        desk.run(name=name, design=design(repeats=repeats), **tables)
        assert sorted(line["params"]["x"] for line in desk.export(name) if line["arm"] == "memory") == picked


def test_a_run_that_its_budget_has_paused_shows_its_verdict_and_can_be_finished(desk):
    paused = desk.run(
        code=3, design=design(evaluations=40, controls=30, parallel=1), budget={"evaluations": 11}
    )
    assert [row["n"] for row in paused["verdict"]["comparisons"]] == [2, 2]
    finished = desk.call("finish", "small", "--json").json
    assert (finished["state"], finished["evaluations"], finished["stopped_by"]) == ("finished", 11, "finish")
    assert [row["n"] for row in finished["verdict"]["comparisons"]] == [3, 3]
    desk.call("verify", "small", "--recompute")


def test_the_api_runs_changes_and_finishes_a_search_with_confirmation(tmp_path):
    def objective(x):
        return {"score": -abs(x - 3), "cost": x}

    def run(flags=None, **tables):
        keys = {"name": "api", "options": {"grid": {"x": {"min": 0, "max": 9}}}, "metrics": {"score": "max"}}
        keys |= {"design": design(), "evaluator": objective, "forecaster": {"kind": "random"}}
        return trialfleet.run(trialfleet.Study(**keys | tables), ledger=tmp_path / "ledger.db", **flags or {})

    first, confirm = run(), {"top": 2, "repeats": 2}
    longer = run(
        metrics={"score": "max", "cost": "min"},
        design=design(evaluations=50, confirm=confirm),
        budget={"evaluations": 6},
    )
    assert longer.state == "paused" and longer.frame()["cost"].null_count() == 0
    assert longer.frame()["inherited"].to_list() == [first.id] * 12 + [None] * 6
    assert "the budget" in longer.finish().reason  # confirmation costs evaluations too
    assert run({"fresh": True}).frame()["inherited"].null_count() == 12
