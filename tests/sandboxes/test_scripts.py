"""Running a training script as it is: its arguments, folders, variables and metrics file."""

import os
import shutil
import subprocess

import pytest

from trialfleet_core.errors import Fault
from trialfleet_workers.programs.placeholders import Folder, fill

KINDS = ["process", "bubblewrap", "podman"]
TRAIN = """
import json, os, sys
import only_in_venv
values = {"rows": len(open("data/rows").read()), "epochs": int(os.environ["EPOCHS"])}
assert sys.argv[1] == os.environ["TRIALFLEET_OUT"] == os.getcwd()
json.dump({"val": values, "score": only_in_venv.SCORE}, open(sys.argv[1] + "/metrics.json", "w"))
print("done")
"""


@pytest.mark.parametrize(
    ("command", "filled"),
    [
        (["{flag:use_amp}", "{flag:use-amp}", "{flag:ema}"], ["--use_amp", "--use-amp"]),
        (["run {flag:use_amp} {flag:ema};", "{{flag:ema}}"], ["run --use_amp ;", "{flag:ema}"]),
        (["--momentum={momentum}", "-m", "{momentum}", "-v", "{flag:nesterov}", "x"], ["-v", "x"]),
        (["-v", "optimiser.momentum={momentum}", "{rate}", "{momentum}"], ["-v", "0"]),
        (["{layers}", "{each:layers}", "-l={each:layers}"], ["[64,32]", "64", "32", "-l=64,32"]),
        (["{out}/a", "--out={out}", "run out={out};"], ["/o/a", "--out=/o", "run out=/o;"]),
        (["out = 1; print(f'{out}')"], ["out = 1; print(f'{out}')"]),
    ],
)
def test_placeholders(command, filled):
    values = {"use_amp": True, "ema": False, "rate": 0, "layers": [64, 32], "out": Folder("/o")}
    assert fill(command, values, inactive=["momentum", "nesterov"]) == filled


def test_a_parameter_named_out_wins(bound):
    assert bound(["echo", '{"score": {out}}'], {"out": 4})().metrics == {"score": 4}


@pytest.fixture
def project(folder):
    """A script, its data, and a virtual environment that has the one module that it imports."""
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", folder / ".venv"], check=True)
    (next(folder.glob(".venv/lib/*/site-packages")) / "only_in_venv.py").write_text("SCORE = 3")
    (folder / "data").mkdir()
    (folder / "data/rows").write_text("12345")
    (folder / "train.py").write_text(TRAIN)
    return folder


@pytest.mark.parametrize("isolation", KINDS)
def test_a_script_has_its_virtualenv_its_data_its_variables_and_a_metrics_file(bound, project, isolation):
    evaluate = bound(
        [".venv/bin/python", "train.py", "{out}", "{x}"],
        files=["train.py", "data"],
        mounts=["data"],
        env={"EPOCHS": 52},
        metrics_file="metrics.json",
        isolation=isolation,
        tables={"metrics": {"score": "max", "val.rows": "max"}},
    )
    outcome = evaluate()
    assert outcome.metrics == {"score": 3, "val.rows": 5}, outcome.reason
    assert outcome.other_values["val.epochs"] == 52
    assert list(evaluate.evaluator.pinned(evaluate.context)) == ["train.py"]
    assert len(evaluate.pinning.warnings) == (isolation == "podman")
    assert (project / "data/rows").exists()


def test_with_cwd_a_script_runs_in_its_project_and_its_output_folder_is_its_own(bound, project):
    script = TRAIN.replace("== os.getcwd()", "!= os.getcwd()")
    keys = {"cwd": ".", "env": {"EPOCHS": "1"}, "metrics_file": "{out}/metrics.json"}
    evaluate = bound([".venv/bin/python", "train.py", "{out}", "{x}"], write={"train.py": script}, **keys)
    assert (evaluate().metrics, evaluate.pinning.warnings) == ({"score": 3}, [])
    assert list(evaluate.evaluator.pinned(evaluate.context)) == ["train.py"]
    assert "give the program {out}" in bound("echo {} >metrics.json", **keys)().reason
    shutil.rmtree(project)
    with pytest.raises(Fault, match="is not a folder on this worker"):
        evaluate()


def test_a_function_is_imported_from_cwd(bound):
    files = {"src/f.py": "def f(x): return int(open('n').read())", "src/n": "4"}
    evaluate = bound(function="f:f", cwd="src", write=files)
    assert evaluate().metrics == {"score": 4}
    assert list(evaluate.evaluator.pinned(evaluate.context)) == ["src/f.py"]


def test_names_and_values_can_be_mixed_in_env_and_only_the_workers_values_are_masked(bound, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "canary-value")
    evaluate = bound('echo "$HF_TOKEN $MODEL"', env=["HF_TOKEN", {"MODEL": "resnet"}], isolation="bubblewrap")
    evaluate()
    assert evaluate.context.attachments["stdout"] == b"************ resnet\n"
    [warning] = bound("true", env={"HF_TOKEN": "canary-value", "MAX_TOKENS": 5}).pinning.warnings
    assert "HF_TOKEN" in warning and "canary" not in warning


def test_a_studys_variables_do_not_reach_the_programs_that_make_the_sandbox(bound, tmp_path):
    """The loader writes its log wherever the variable tells it to, and inside there is no such folder."""
    env = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "canary")}
    evaluate = bound('echo "is $LD_DEBUG" >&2', env=env, isolation="bubblewrap")
    evaluate()
    assert not list(tmp_path.glob("canary*"))
    assert b"is libs" in evaluate.context.attachments["stderr"]


@pytest.mark.parametrize(
    ("text", "last", "highest"),
    [
        ('\ufeff{\r\n "score": 2\r\n}', 2, 2),
        ('[{"score": 5}, {"score": 2}, {"other": 1}]', 2, 5),
        ('{"score": 5}\n\n{"score": 2}\n', 2, 5),
    ],
)
def test_a_metrics_file_holds_one_object_or_a_history(bound, text, last, highest):
    evaluate = bound("cp given m.json", files="given", write={"given": text}, metrics_file="m.json")
    assert (evaluate().metrics, evaluate(reduce={"score": "max"}).metrics) == (
        {"score": last},
        {"score": highest},
    )


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("true", "left no metrics_file"),
        ("mkfifo m.json", "left no metrics_file"),
        ('ln -s "$CANARY" m.json', "left no metrics_file"),
        ("echo 3 >m.json", "must hold a JSON object"),
        ("echo { >m.json", "nor JSON lines: Expecting property name enclosed in double quotes: line 2"),
        ("truncate -s 65M m.json", "larger than 64 MB"),
    ],
)
def test_a_metrics_file_that_is_stale_outside_or_malformed_is_a_failure(bound, folder, script, reason):
    keys = {"files": "m.json", "env": {"CANARY": str(folder / "m.json")}, "metrics_file": "m.json"}
    assert reason in bound(script, write={"m.json": '{"score": 1}'}, **keys)().reason


def test_nested_keys_in_a_result_are_named_with_dots(bound):
    files = {"f.py": "def f(x): return {'eval': {'reward': x}, 'notes': {'a': 1}}"}
    outcome = bound(function="f:f", write=files, tables={"metrics": {"eval.reward": "max"}})()
    assert (outcome.metrics, outcome.notes) == ({"eval.reward": 2}, '{"a": 1}')
    outcome = bound(function="f:f", tables={"metrics": {"eval/reward": "max"}})()
    assert 'did you mean "eval.reward"' in outcome.reason


def test_a_parameter_that_the_command_never_uses_is_warned_of(bound):
    def warnings(*arguments, script=""):
        files = {"t.py": script}
        return bound(
            ["python3", "t.py", *arguments], {"a": 1, "b": True}, write=files, files="t.py"
        ).pinning.warnings

    assert ['never uses the parameter "b"' in one for one in warnings("--a={a}")] == [True]
    assert ['the parameters "a", "b"' in one for one in warnings(script="import argparse")] == [True]
    assert warnings("{a}", "{flag:b}") == warnings(script="import json, sys; json.load(sys.stdin)") == []


def test_the_advice_for_what_is_not_pinned_works_when_followed(bound, project):
    files = {"t.py": "import model, sys, os; print(open(sys.argv[2] + '/rows').read(), os.stat('big'))"}
    files |= {"model.py": "import only_in_venv", "big": ""}
    command = [".venv/bin/python", "t.py", "{x}", "data", "--big=big"]
    keys = {"patterns": {"score": r"^(\d+)"}}
    bound("true", write=files)
    os.truncate(project / "big", 300 << 20)
    data, big, model = bound(command, files="t.py", **keys).pinning.warnings
    assert '"data"' in data and "add it to mounts" in data
    assert '"big"' in big and big.endswith("add it to mounts")
    assert '"model.py"' in model and model.endswith("add it to files")
    evaluate = bound(command, files=["t.py", "model.py"], mounts=["data", "big"], **keys)
    assert (evaluate().metrics, evaluate.pinning.warnings) == ({"score": 12345}, [])
    [copy] = bound([".venv/bin/python", "{x}"], files=".venv/bin/python").pinning.warnings
    assert copy.endswith("remove it from files")


def test_a_functions_first_argument_keeps_its_default_when_it_is_inactive(bound):
    evaluate = bound(function="f:f", write={"f.py": "def f(momentum=5, x=0): return momentum + x"})
    assert evaluate().metrics == {"score": 7}


def test_a_data_file_that_the_script_reads_is_warned_of_until_it_is_mounted(bound):
    files = {
        "t.py": "read('./data/a.csv'); read('absent.csv')\nopen('log.txt', 'w')",
        "data/a.csv": "",
        "log.txt": "",
    }
    [warning] = bound(["python3", "t.py"], files="t.py", write=files).pinning.warnings
    assert 't.py names "data/a.csv"' in warning
    assert bound(["python3", "t.py"], files="t.py", mounts="data").pinning.warnings == []


def test_a_function_that_requires_out_gets_the_output_folder(bound):
    files = {"f.py": "def f(x, out): (out / 'm.json').write_text('{\"score\": 4}')"}
    assert bound(function="f:f", write=files, cwd=".", metrics_file="m.json")().metrics == {"score": 4}
