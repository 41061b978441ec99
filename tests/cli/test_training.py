"""A training script through the commands: what `check` shows, GPUs, and values that are no metrics."""

import csv
import io
import shutil

import pytest

from support.desk import Desk

ASYNC = {"kind": "async", "evaluations": 4, "sample": 4}
# Only one program at a time can make the folder that is named after its GPU.
ON_A_GPU = """mkdir "$0/$CUDA_VISIBLE_DEVICES" || exit 1; sleep 0.05; rmdir "$0/$CUDA_VISIBLE_DEVICES"
echo "{\\"score\\": 1, \\"gpu\\": \\"$CUDA_VISIBLE_DEVICES\\"}" """
RETURNS_MORE = '{"score": {x}, "Val": {"F1": 0.5}, "Model": "=small", "ok": true, "sizes": [1, 2], "y": 9}'


def study(desk, command, design=ASYNC, metrics=None, **keys):
    tables = {
        "metrics": metrics or {"score": "max"},
        "evaluator": {"kind": "command", "command": command, **keys},
    }
    return desk.study(design=design, **tables)


def test_check_shows_the_timeout_and_the_command_for_the_first_option(desk):
    design = {**ASYNC, "first": [{"x": 3, "y": 1}]}
    command = ["python3", "-c", "print(1)", "--x={x}", "--to={out}/a b"]
    done = desk.call("check", study(desk, command, design, env={"EPOCHS": 5, "HF_TOKEN": "canary"}))
    shown = [line.split(None, 1) for line in done.out.split("Evaluator: command\n")[1].splitlines()[:5]]
    assert dict(shown) == {
        "for": "x = 3, y = 1",
        "runs": """python3 -c 'print(1)' --x=3 --to="$TRIALFLEET_OUT"'/a b'""",
        "with": "EPOCHS=5 HF_TOKEN='****'",
        "in": "a private copy of the pinned files, with process isolation",
        "timeout": "600 s (the default)",
    }
    assert 'never uses the parameter "y"' in done.err


def test_run_never_gives_two_programs_one_gpu_even_if_more_may_run_at_once(desk):
    design = {**ASYNC, "evaluations": 8, "sample": 8, "parallel": 4}
    done = desk.call(
        "run", study(desk, ["sh", "-c", ON_A_GPU, desk.folder], design), "--gpus", "3,5", "--json"
    )
    assert done.json["outcomes"]["ok"] == 8
    assert {line["other_values"]["gpu"] for line in desk.export("small")} == {"3", "5"}


def test_other_values_are_exported_and_inherited_and_a_number_among_them_can_become_a_metric(desk):
    desk.call("run", study(desk, ["echo", RETURNS_MORE]))
    others = {"Model": "=small", "ok": True, "sizes": "[1, 2]", "y": 9}
    assert [line["other_values"] for line in desk.export("small")] == [{**others, "Val.F1": 0.5}] * 4
    row = next(csv.DictReader(io.StringIO(desk.call("export", "small").out)))
    assert (row["Val.F1"], row["Model"], row["other_values.y"]) == ("0.5", "'=small", "9")

    metrics = {"score": "max", "val.f1": {}, "model": {}, "sizes": {}, "ok": {}}
    desk.call("run", study(desk, ["echo", RETURNS_MORE], metrics=metrics))
    for line in desk.export("small"):
        assert line["inherited"] and line["other_values"] == {"y": 9}
        assert line["metrics"] == {"score": line["params"]["x"], "val.f1": 0.5}


def test_results_are_dropped_when_reduce_changes_and_kept_when_the_project_moves(desk, tmp_path):
    command = ["printf", '{"step": 1, "score": 9}\n{"score": {x}, "y": {y}}']
    desk.call("run", study(desk, command, cwd="."))
    shutil.copytree(desk.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("moved"))
    assert "Kept 4 evaluations" in Desk(tmp_path / "moved").call("check", "study.toml").out

    done = desk.call(
        "run", study(desk, command, metrics={"score": {"goal": "max", "reduce": "max"}}, cwd=".")
    )
    assert "Dropped 4 evaluations" in done.err and "metrics.score.reduce (last to max)" in done.err
    assert {line["metrics"]["score"] for line in desk.export("small")} == {9}


def test_the_argument_of_an_inactive_parameter_is_left_out(desk):
    grid = {"kind": ["adam", "sgd"], "momentum": {"values": [1], "when": {"kind": "sgd"}}}
    script = 'echo "{\\"score\\": 1, \\"notes\\": \\"$*\\"}"'
    command = ["sh", "-c", script, "sh", "{kind}", "--momentum", "{momentum}", "m={momentum}"]
    tables = {"options": {"grid": grid}, "design": ASYNC}
    desk.run(evaluator={"kind": "command", "command": command}, **tables)
    assert {line["notes"] for line in desk.export("small")} == {"adam", "sgd --momentum 1 m=1"}
    inline = {"kind": "command", "command": ["sh", "-c", "train {kind} {momentum}"]}
    assert "an argument of its own" in desk.call("check", desk.study(evaluator=inline, **tables)).err


@pytest.mark.parametrize(("levels", "warned"), [(["adam", "sgd"], True), ([False, True], False)])
def test_a_parameter_that_only_a_condition_uses_is_warned_of_unless_it_is_on_or_off(desk, levels, warned):
    grid = {"mode": levels, "momentum": {"min": 0, "max": 1, "when": {"mode": levels[1]}}}
    evaluator = {"kind": "command", "command": ["echo", "--momentum={momentum}"]}
    done = desk.call("check", desk.study(options={"grid": grid}, evaluator=evaluator))
    assert ('never uses the parameter "mode"' in done.err) == warned
