"""Runs whose candidates are stopped early, and evaluators that were written for other tools."""

import io
from types import SimpleNamespace

from support.model_server import ModelServer
from support.repos import by_turn, candidates, evolving, git
from trialfleet_workers.evaluators.python_child import openevolve_stages, run_steps

ANSWER = """
import json, os, sys, urllib.request
request = json.load(sys.stdin)
value = int(open("knobs.txt").read().split("=")[1])
names = request.get("only", "abcdef")
for _ in names:
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    urllib.request.urlopen(urllib.request.Request(url, body, key)).read()
json.dump(dict.fromkeys(names, value), open("answers.json", "w"))
print(json.dumps({"score": 999, "sees": os.path.exists("checks")}))
"""
SCORE = """
import json, os
assert not os.path.exists("knobs.txt") and os.path.exists("README")
answers = json.load(open("answers.json"))
print(json.dumps({"score": sum(answers.values()), "cases": answers}))
"""


def test_a_worse_candidate_stops_after_its_first_stage_and_a_deterministic_gain_is_kept_at_once(desk):
    with ModelServer() as server:
        server.script = lambda request: "ok"
        study = evolving(
            desk,
            by_turn("save(value=0)", "save(value=2)"),
            files={"answer.py": ANSWER, "checks/score.py": SCORE},
            evaluator={"command": ["python3", "-S", "answer.py"]},
            scorer={"command": ["python3", "-S", "checks/score.py"], "inputs": ["answers.json"]},
            gateway={"models": {"m": {"model": "m", "base_url": server.url}}},
            metrics={"score": "max", "model_calls": {}},
            design={"rounds": 2, "retests": 0, "first_stage": 2},
        )
        del study["design"]["confirm"]
        summary = desk.run(**study)
    worse, better = candidates(desk, summary["run"])
    assert (worse["status"], worse["decision"], worse["metrics"], len(worse["cases"])) == (
        "pruned",
        "reject",
        {},
        2,
    )
    assert (better["decision"], better["metrics"]) == ("keep", {"score": 12, "model_calls": 6})
    # The start, two first stages, one full evaluation, and six confirmations.
    assert len(server.requests) == 6 + 2 * 2 + 6 + 6 * 6
    assert summary["best"]["versus_baseline"]["better"]
    assert "fresh" not in git(desk.folder, "log", "-1", f"trialfleet/{summary['run']}")
    assert b'"sees": false' in desk.call("logs", "small").out.encode()
    desk.call("verify", "small", "--recompute")


PROGRAM = "LIMIT = 9\n# EVOLVE-BLOCK-START\nvalue = 0.3\n# EVOLVE-BLOCK-END\n"
CASCADE = """
import runpy
from openevolve.evaluation_result import EvaluationResult
def evaluate_stage1(path):
    return EvaluationResult({"combined_score": runpy.run_path(path)["value"]}, {"hint": b"go higher"})
def evaluate_stage2(path):
    return {"combined_score": 10 * runpy.run_path(path)["value"]}
def evaluate(path):
    return {"combined_score": -1}
"""


def edit(old, new):
    return f"write('program.py', open('program.py').read().replace({old!r}, {new!r}))"


def test_openevolves_artifacts_cascade_and_markers_are_used(desk):
    moves = by_turn(edit("0.3", "0.2"), edit("9", "8"), edit("0.3", "0.4"))
    study = evolving(
        desk,
        f"said = request['notes']\n{moves}",
        files={"program.py": PROGRAM, "evaluator.py": CASCADE},
        evolve={"editable": ["program.py"], "hidden": ["evaluator.py"]},
        metrics={"combined_score": "max"},
        design={"rounds": 3, "retests": 0, "notes": True},
    )
    study["evaluator"] = {"kind": "openevolve", "isolation": "bubblewrap"}
    stopped, outside, kept = candidates(desk, desk.run(**study)["run"])
    assert stopped["hypothesis"] == "hint: go higher"
    assert (stopped["status"], stopped["reason"]) == ("pruned", "it scored 0.2 in stage 1, and needed 0.3")
    assert outside["decision"] == "invalid" and "outside its EVOLVE-BLOCK" in outside["why"]
    assert (kept["decision"], kept["metrics"]) == ("keep", {"combined_score": 4})


def cascade(*stages, bars=(), whole=None):
    """What the adapter returns for stages that return these values."""
    functions = {f"evaluate_stage{n}": lambda _, one=one: one for n, one in enumerate(stages, 1)}
    module = SimpleNamespace(**functions, evaluate=lambda _: whole)
    steps = openevolve_stages(module, "program.py", {"cascade": True, "bars": bars, "metrics": ["score"]})
    return run_steps(steps, {}, io.StringIO())


def test_stages_are_merged_but_an_early_score_does_not_stand_in_for_a_stage_that_failed():
    assert cascade({"score": 1}, {"size": 2, "error": 0.1})["values"] == {"score": 1, "size": 2, "error": 0.1}
    assert cascade({"runs": 1}, {"size": 2}, whole={"score": 3})["values"]["score"] == 3
    failed = cascade({"score": 1}, {"size": 0, "error": "All trials failed"}, whole={"score": 3})
    assert failed == {
        "values": {"size": 0, "error": "All trials failed"},
        "notes": "error: All trials failed",
    }
    assert "stage 2" in cascade({"combined_score": 1}, {"error": "x"}, {}, bars=[0.5, 0.75])["stopped"]
