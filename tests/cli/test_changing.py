"""Changing an async study: what the new run inherits, what it says, and what it pays for."""

import csv
import io

import pytest

from support.desk import SCORE
from support.servers import wait_for

GRID = {"x": list(range(8)), "y": list(range(6))}


def run(desk, *flags, code=0, grid=GRID, design=None, **tables):
    """Run a study. The answer has `summary`, `lines`, what was `said` first, and how many were `paid` for."""
    design = {"kind": "async", "evaluations": 8, "sample": 4, "parallel": 1, **(design or {})}
    tables = {"evaluator": tables.get("evaluator") or desk.program(), **tables}
    before = len(desk.starts())
    done = desk.call(
        "run", desk.study(options={"grid": grid}, design=design, **tables), "--json", *flags, code=code
    )
    if code != 2:
        done.summary, done.paid = done.json, len(desk.starts()) - before
        done.exported = desk.export(done.summary["run"])
        done.inherited = [line for line in done.exported if line["inherited"]]
    return done


def test_an_unchanged_study_continues_and_a_longer_one_pays_only_for_the_rest(desk):
    first = run(desk)
    assert (run(desk, design={"parallel": 2, "failures": 3}).summary, first.paid) == (first.summary, 8)
    desk.study(evaluator=desk.program(), design={"kind": "async", "evaluations": 11, "sample": 4})
    checked = desk.call("check", "study.toml").out
    longer = run(desk, design={"evaluations": 11})
    for said in (checked, longer.err):
        assert (
            f"Kept 8 evaluations of {first.summary['run']}" in said and "At most 3 evaluations will" in said
        )
    assert ": 0 of 11" not in longer.err
    assert longer.summary["run"] in checked and (longer.paid, longer.summary["evaluations"]) == (3, 11)
    assert [line["inherited"] for line in longer.exported] == [first.summary["run"]] * 8 + [None] * 3
    assert [line["ended"] for line in longer.inherited] == [line["ended"] for line in first.exported]
    assert len({line["option"] for line in longer.exported}) == 11

    again, back = run(desk, design={"evaluations": 11}), run(desk)
    assert (again.summary["run"], again.paid) == (longer.summary["run"], 0)
    assert back.summary["run"] != first.summary["run"] and (back.paid, len(back.inherited)) == (0, 11)
    desk.call("export", "small", "--bundle", "-o", "run.zip")
    desk.call("verify", "run.zip", "--recompute")
    assert "inherited; `trialfleet logs" in desk.call("logs", "small").out


def test_outcomes_outside_the_space_stay_evidence_and_are_never_best(desk):
    first = run(desk, design={"first": [{"x": 3, "y": 2}]})
    narrowed = run(desk, grid={"x": {"min": 4, "max": 9}, "y": GRID["y"]}, design={"evaluations": 10})
    assert (
        first.summary["best"]["params"] == {"x": 3, "y": 2} and narrowed.summary["best"]["params"]["x"] >= 4
    )
    assert len(narrowed.inherited) == 8 and "outside the space now" in narrowed.err
    assert run(desk, design={"evaluations": 10}).summary["best"]["params"] == {"x": 3, "y": 2}


@pytest.mark.parametrize("gained", [["--depth={depth}"], ["--depth", "{depth}"], []], ids=str)
def test_a_new_parameter_needs_its_default_and_the_command_may_gain_its_placeholder(desk, gained):
    run(desk)
    evaluator = desk.program()
    evaluator["command"] += gained
    depth = {"min": 1, "max": 9, "integer": True}
    refused = run(desk, grid=GRID | {"depth": depth}, evaluator=evaluator, code=2)
    assert '"depth" is a new parameter' in refused.err and "default = 4" in refused.err
    for table in (depth, {"values": [2, 4]}):
        added = run(desk, grid=GRID | {"depth": table | {"default": 4}}, evaluator=evaluator)
        assert [line["params"]["depth"] for line in added.inherited] == [4] * 8 and added.paid == 0


def test_a_parameter_that_was_removed_by_mistake_gets_its_values_back(desk):
    wider = GRID | {"depth": [1, 2, 3]}
    first = run(desk, grid=wider)
    assert run(desk).summary["best"] is None
    restored = run(desk, grid=wider)
    assert [line["params"] for line in restored.inherited] == [line["params"] for line in first.exported]
    assert restored.summary["best"] == first.summary["best"]


def test_a_new_metric_is_inherited_if_the_evaluator_had_returned_it(desk):
    ending = """
        size = {"size": 1} if os.path.exists(folder + "/size") else {}
        print(json.dumps({"score": x, "Cost": y, **size}))
    """
    evaluator = desk.program(ending)
    run(desk, evaluator=evaluator)
    (desk.folder / "size").touch()
    metrics = {"score": "max", "Cost": "min", "size": {"goal": "min", "at_most": 5}}
    added = run(
        desk, evaluator=evaluator, metrics=metrics, forecaster={"kind": "gp"}, design={"evaluations": 10}
    )
    assert "8 without a value for a new metric" in added.err
    assert all(
        line["metrics"] == {"score": line["params"]["x"], "Cost": line["params"]["y"]}
        for line in added.inherited
    )
    own = {line["option"] for line in added.exported if not line["inherited"]}
    assert {added.summary["best"]["option"], *(one["option"] for one in added.summary["pareto"])} <= own
    desk.call("verify", "small", "--recompute")


def test_a_higher_timeout_makes_the_options_that_it_stopped_eligible_again(desk):
    slow = "time.sleep(300 if x == 0 and not os.path.exists(folder + '/quick') else 0)\n" + SCORE
    grid, design = {"x": [0, 1, 2], "y": [0]}, {"sample": 3}
    first = run(desk, grid=grid, design=design, evaluator=desk.program(slow, timeout=4))
    assert first.summary["outcomes"] == {"ok": 2, "failed": 0, "timeout": 1, "pruned": 0}
    (desk.folder / "quick").touch()
    assert run(desk, grid=grid, design=design, evaluator=desk.program(slow, timeout=3)).paid == 0
    raised = run(desk, grid=grid, design=design, evaluator=desk.program(slow, timeout=60))
    assert (raised.paid, raised.summary["outcomes"]["ok"]) == (1, 3) and "Dropped 1 evaluation," in raised.err


def test_a_changed_program_keeps_nothing_unless_the_user_says_so(desk):
    first, edited = run(desk), SCORE + "  # edited"
    changed = run(desk, evaluator=desk.program(edited))
    assert "Dropped 8 evaluations, because the evaluator has changed: the file bench.py" in changed.err
    assert (changed.paid, changed.inherited) == (8, [])
    undone = run(desk)
    assert (undone.paid, {line["inherited"] for line in undone.exported}) == (0, {first.summary["run"]})

    assert run(desk, "--keep-results", evaluator=desk.program(edited + " twice")).paid == 0
    assert run(desk, evaluator=desk.program(edited + " twice", version=1)).paid == 0
    assert run(desk, evaluator=desk.program(edited + " again", version=1)).paid == 0
    assert run(desk, evaluator=desk.program(edited + " again", version=2)).paid == 8


def test_a_fresh_start_and_another_seed_inherit_nothing(desk):
    first = run(desk, design={"evaluations": 4})
    fresh = run(desk, "--fresh", design={"evaluations": 4})
    assert (fresh.paid, fresh.inherited) == (4, []) and fresh.summary["run"] != first.summary["run"]
    seeded = run(desk, seed=2, design={"evaluations": 4})
    assert (seeded.paid, seeded.inherited) == (4, []) and "has another seed" in seeded.err
    assert run(desk, design={"evaluations": 4}).summary["run"] == fresh.summary["run"]
    assert "cannot be given with" in run(desk, "--fresh", "--retry-failed", code=2).err
    assert 'need [design] kind = "async"' in desk.call("run", desk.study(), "--fresh", code=2).err


def test_failures_in_a_row_pause_the_run_and_can_be_measured_again(desk):
    broken = "if place >= 3 and not os.path.exists(folder + '/fixed'): sys.exit('OSError: no GPU')\n" + SCORE
    keys = {"evaluator": desk.program(broken), "design": {"failures": 2}}
    paused = run(desk, code=3, **keys)
    assert paused.summary["outcomes"] == {"ok": 3, "failed": 2, "timeout": 0, "pruned": 0}
    assert (
        "2 evaluations in a row have failed" in paused.summary["reason"]
        and "no GPU" in paused.summary["reason"]
    )
    assert run(desk, code=3, **keys).summary["outcomes"]["failed"] == 4
    failed = {line["option"] for line in desk.export("small") if line["status"] == "failed"}
    (desk.folder / "fixed").touch()
    retried = run(desk, "--retry-failed", **keys)
    assert (retried.paid, retried.summary["outcomes"]["ok"]) == (5, 8)
    assert failed <= {line["option"] for line in retried.exported}


def table_run(desk, *flags, design, **tables):
    return desk.run(
        *flags, design={"kind": "async", "parallel": 1, "sample": 4, "controls": 30, **design}, **tables
    )


def test_evidence_carries_over_unless_what_is_tested_has_changed(desk):
    def counts(summary):
        return [row["n"] for row in summary["verdict"]["comparisons"]], summary["verdict"]["exploratory"]

    assert counts(table_run(desk, design={"evaluations": 15})) == ([3, 3], False)
    assert counts(table_run(desk, design={"evaluations": 23})) == ([5, 5], False)
    assert {line["comparison"] for line in desk.export("small")} == {None, 1, 2, 3, 4, 5}
    assert counts(table_run(desk, design={"evaluations": 29}, metrics={"score": "min"})) == ([1, 1], True)
    assert counts(table_run(desk, design={"evaluations": 35}, metrics={"score": "min"})) == ([2, 2], True)
    assert counts(table_run(desk, "--fresh", design={"evaluations": 15})) == ([3, 3], False)


def test_a_new_metric_of_a_table_is_looked_up_in_the_row_that_was_drawn(desk):
    rows = (f"{x},0,{x + repeat},{10 * (x + repeat)}\n" for x in range(6) for repeat in (0, 0.5))
    desk.write("table.csv", "x,y,score,cost\n" + "".join(rows))
    tables = {"options": {"grid": {"x": list(range(6)), "y": [0]}}, "design": {"controls": 0}}
    table_run(desk, **tables)
    assert table_run(desk, metrics={"score": "max", "cost": "min"}, **tables)["evaluations_inherited"] == 6
    assert all(line["metrics"]["cost"] == 10 * line["metrics"]["score"] for line in desk.export("small"))


def test_a_study_in_rounds_can_go_on_as_one_search(desk):
    rounds = desk.run(design={"arms": ["memory"]})
    narrower = {"grid": GRID | {"x": list(range(7))}}
    search = table_run(desk, design={"evaluations": 12, "controls": 0}, options=narrower)
    assert [line["inherited"] for line in desk.export("small")] == [rounds["run"]] * 8 + [None] * 4
    assert search["verdict"]["result"] == "untested"
    desk.write("table.csv", (desk.folder / "table.csv").read_text().replace(",-", ","))
    table_run(desk, design={"evaluations": 12, "controls": 0})
    assert not any(line["inherited"] for line in desk.export("small"))


def test_a_run_that_is_still_going_must_be_ended_before_the_study_changes(desk):
    desk.set(lease_seconds=2)
    design = {"kind": "async", "evaluations": 8, "parallel": 2}
    desk.shut_gate(after=2)
    going = desk.start("run", desk.study(evaluator=desk.program(), design=design), "--json")
    wait_for(lambda: len(desk.starts()) == 4 and (desk.row("small").progress or {}).get("busy") == 2)
    assert "2/2 slots busy" in desk.call("status", "small").out
    assert "its last run is still going" in run(desk, code=2).err

    finishing = desk.start("finish", "small")
    wait_for(lambda: desk.row("small").config.get("finish"))
    desk.open_gate()
    ended = going.finish().json
    assert (ended["evaluations"], ended["stopped_by"], len(desk.starts())) == (4, "finish", 4)
    assert finishing.finish().out.rstrip().endswith(f"Next: trialfleet report {ended['run']}")
    assert run(desk).paid == 4


def test_a_run_without_a_coordinator_is_cancelled_when_a_changed_study_takes_its_place(desk):
    design = {"kind": "async", "evaluations": 4}
    desk.call("submit", desk.study(design=design))
    queued = desk.row("small")
    new = desk.run(design=design | {"evaluations": 3})["run"]
    assert desk.row(queued.id).state == "cancelled" and desk.row("small").id == new


def test_unanswered_lab_rows_carry_over_with_their_ids_unless_they_left_the_space(desk):
    def ask():
        return list(csv.DictReader(io.StringIO(desk.call("ask", "small").out)))

    def tell(rows, *flags):
        desk.write("told.csv", "id,score,purity\n" + "".join(f"{row['id']},{row['x']},1\n" for row in rows))
        return desk.call("tell", "small", "told.csv", *flags).out

    keys = {
        "evaluator": {"kind": "manual"},
        "design": {"kind": "async", "parallel": 4, "sample": 6, "controls": 0},
    }
    assert "waiting for 4 measurements" in desk.run(code=3, **keys)["reason"]
    first = ask()
    tell(first[:1])
    assert len(second := ask()) == 4 and all(row in second for row in first[1:])

    gone = first[1]
    options = {"grid": GRID, "exclude": [{"x": int(gone["x"]), "y": int(gone["y"])}]}
    desk.run(code=3, options=options, metrics={"score": "max", "purity": "max"}, **keys)
    ids = {row["id"] for row in ask()}
    assert len(ids) == 4 and gone["id"] not in ids and {row["id"] for row in first[2:]} <= ids
    assert "Took 2 new results; 1 row corrected" in tell([first[0], *first[2:]], "--correct")
    assert len(ask()) == 4
    finished = desk.call("finish", "small", "--json")
    assert finished.json["evaluations"] == 3 and ask() == [] and "will stay unanswered" in finished.err
    desk.call("verify", "small", "--recompute")


def test_correcting_a_misspelt_metric_measures_the_options_that_failed_for_it(desk):
    grid, design = {"x": [0, 1], "y": [0]}, {"sample": 2}
    assert run(desk, grid=grid, design=design, metrics={"scor": "max"}).summary["outcomes"]["failed"] == 2
    assert "`run --retry-failed` measures" in desk.call("status", "small").out
    corrected = run(desk, grid=grid, design=design)
    assert "Dropped 2 evaluations, because they lacked a metric" in corrected.err
    assert corrected.summary["outcomes"]["ok"] == corrected.paid == 2


def test_reordering_the_metrics_of_a_function_says_which_names_the_kept_values_have(desk):
    desk.write("f.py", "def f(x, y):\n    return x, y\n")
    tables = {"evaluator": {"kind": "python", "function": "f:f"}, "design": {"evaluations": 1, "sample": 1}}
    run(desk, metrics={"a": "max", "b": {}}, **tables)
    assert "is in another order" in run(desk, metrics={"b": {}, "a": "max"}, **tables).err
