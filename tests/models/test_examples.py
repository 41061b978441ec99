"""The examples that use the gateway, and `replay`."""

import json
import re
import runpy
import shutil
import threading
import tomllib
from datetime import date, timedelta
from pathlib import Path

import pytest

from support.desk import toml
from support.model_server import error

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(desk, server, name, **changes):
    """Copy an example, with its models on the scripted server."""
    shutil.copytree(EXAMPLES / name, desk.folder, dirs_exist_ok=True)
    study = tomllib.loads((desk.folder / "study.toml").read_text()) | changes
    for model in study["gateway"]["models"].values():
        model["base_url"] = server.url
    desk.write("study.toml", "".join(f"{key} = {toml(value)}\n" for key, value in study.items()))
    return study


def calendar(request):
    """Right only when it is told to work in steps."""
    days, start = re.search(r"(\d+) days after (\S+)\?", request["messages"][-1]["content"]).groups()
    careful = "then end with" in request["messages"][0]["content"]
    return f"It is {date.fromisoformat(start) + timedelta(int(days) + (not careful))}."


def test_prompts_and_models_are_chosen_under_a_dollar_and_an_outage_buys_nothing_twice(desk, server):
    outages = iter([False] * 20 + [True])
    server.script = lambda request: error(503) if next(outages, False) else calendar(request)
    study = example(desk, server, "prompts")
    summary = desk.call("run", "study.toml", "--json").json
    assert summary["best"]["metrics"]["accuracy"] == 1
    assert len(server.requests) == summary["spent"]["model_calls"] == 8 * summary["evaluations"] + 1
    measured = sum(line["metrics"]["usd"] for line in desk.export(summary["run"]))
    assert measured == pytest.approx(float(summary["spent"]["usd"]))
    assert 0 < measured < study["budget"]["usd"]
    assert "none diverged" in desk.call("replay", "prompts").out
    assert len(server.requests) == summary["spent"]["model_calls"]


def planner(request):
    """Its first plan has a cycle and its second an unknown tool, unless it is advised to plan in one go."""
    system, task, *rest = (message["content"] for message in request["messages"])
    if rest and "outputs" in (news := json.loads(rest[-1])):
        return {"answer": float(news["outputs"]["total"])}
    if "one plan" not in system and len(rest) < 4:
        loop = {"a": {"tool": "add", "arguments": {"numbers": ["$a"]}}}
        return {"calls": {"a": {"tool": "guess", "arguments": {}}} if rest else loop}
    parts = re.findall("bolt|bracket|hinge|washer", task)
    total = {"total": {"tool": "add", "arguments": {"numbers": [f"${part}" for part in parts]}}}
    return {"calls": total | {part: {"tool": "weight", "arguments": {"part": part}} for part in parts}}


def test_the_agent_rejects_bad_plans_runs_good_ones_and_is_tuned(desk, server):
    server.script = planner
    example(desk, server, "agent")
    summary = desk.call("run", "study.toml", "--json").json
    assert (summary["best"]["params"]["advice"], summary["best"]["metrics"]["solved"]) == ("whole-graph", 1)
    for line in desk.export(summary["run"]):
        assert line["metrics"]["solved"] == (
            line["params"]["advice"] == "whole-graph" or line["params"]["turns"] > 3
        )
    heard = " ".join(request["messages"][-1]["content"] for request in server.requests)
    assert "there is a cycle: a -> a" in heard and "the unknown tool guess" in heard
    assert "none diverged" in desk.call("replay", "agent").out


def test_the_agent_runs_independent_calls_in_parallel(monkeypatch):
    agent = runpy.run_path(EXAMPLES / "agent" / "agent.py")
    together = threading.Barrier(2, timeout=30)

    def tool(path, arguments):
        if not arguments:
            together.wait()
        return {"output": "+".join(arguments.values()) or "leaf", "error": None}

    monkeypatch.setitem(agent["execute"].__globals__, "gateway", tool)
    calls = {name: {"tool": "t", "arguments": {}} for name in "ab"}
    calls["c"] = {"tool": "t", "arguments": {"x": "$a", "y": "$b"}}
    assert agent["execute"](calls, agent["ordered"](calls, ["t"]))["c"] == "leaf+leaf"


def test_replay_names_each_kind_of_divergence(desk, server):
    server.script = lambda request: "hi"
    source = f"""
import json, os, sys, score
case, changed = json.load(sys.stdin)["params"]["case"], os.path.exists({str(desk.folder / "changed")!r})
for _ in range(1 if changed and case == "fewer" else 2):
    score.chat("m", [{{"role": "user", "content": "late" if changed and case == "prompt" else "early"}}])
print(json.dumps({{"score": int(changed and case == "metric")}}))
sys.exit(changed and case == "status")
"""
    desk.write("program.py", source)
    shutil.copy(EXAMPLES / "prompts" / "score.py", desk.folder)
    summary = desk.run(
        options={"grid": {"case": ["same", "prompt", "fewer", "metric", "status"]}},
        metrics={"score": "max", "wall_seconds": "min"},
        design={"sample": 5, "rounds": 0},
        evaluator={"kind": "command", "command": ["python3", "program.py"], "files": ["*.py"]},
        gateway={"models": {"m": {"base_url": server.url}}},
    )
    desk.write("changed", "")
    said = desk.call("replay", summary["run"], code=1).out
    for words in (
        "same, 2 calls",
        'messages.0.content is "late" but was "early"',
        "1 of 2 recorded calls were not made",
        "score is 1.0 but was 0.0",
        "the status is failed but was ok",
        "4 diverged",
    ):
        assert words in said
    [same] = [line["option"] for line in desk.export(summary["run"]) if line["params"]["case"] == "same"]
    assert "Replayed 1 evaluation " in desk.call("replay", summary["run"], "--option", same[:8]).out
    assert "no evaluation" in desk.call("replay", summary["run"], "--option", "none", code=2).err
    assert len(server.requests) == 10


def test_replay_refuses_a_run_without_a_gateway(desk):
    assert "has no [gateway]" in desk.call("replay", desk.run()["run"], code=2).err
