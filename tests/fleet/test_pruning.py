"""Pruning real programs, embedded and on Redis, PostgreSQL and Celery workers."""

import json
import os
import signal
import sys
from contextlib import suppress

import pytest

from support.servers import wait_for

# The lower its score, the worse. One that is behind would never end unless it were stopped.
TRAIN = """
import json, os, signal, sys, time
x, folder = int(sys.argv[1]), sys.argv[2]
open(folder + "/starts", "a").write(f"{x} {os.getpid()}\\n")
if os.path.exists(folder + "/stubborn"):
    signal.signal(signal.SIGTERM, lambda *_: open(folder + "/told", "w"))
for step in range(1, 5):
    print(json.dumps({"step": step, "score": x + step / 10}))
    while step == 3 and x < 5:
        time.sleep(0.05)
"""
FORECAST = """
import json, sys
asked = json.load(sys.stdin)
json.dump(asked, open(sys.argv[1], "w"))
print(json.dumps({"forecasts": [{**one, "metrics": {"score": [0, 1, 2]}} for one in asked["options"]]}))
"""


def study(desk, *first, **design):
    desk.write("train.py", TRAIN)
    design = {"evaluations": len(first), "sample": 0, "parallel": 1, "failures": 1, **design}
    return {
        "options": {"grid": {"x": [1, 2, 3, 5, 6, 7]}},
        "evaluator": {
            "kind": "command",
            "command": [sys.executable, "-S", "train.py", "{x}", desk.folder],
            "files": ["train.py"],
        },
        "design": {"kind": "async", "first": [{"x": x} for x in first], **design},
        "prune": {"grace": 2},
    }


def steps(x, last):
    return [{"step": step, "score": x + step / 10} for step in range(1, last + 1)]


def test_a_pruned_evaluation_is_no_failure_and_is_inherited_and_remembered(desk):
    tables = study(desk, 6, 1, 2, 7)
    assert (
        "by score at steps 2, 6, 18, ...; about 1 in 3 goes on"
        in desk.call("check", desk.study(**tables)).out
    )
    summary = desk.run(**tables)
    assert summary["outcomes"] == {"ok": 2, "failed": 0, "timeout": 0, "pruned": 2}
    assert (summary["best"]["params"], summary["failure_causes"]) == ({"x": 7}, [])
    lines = desk.export(summary["run"])
    assert [one["steps"] for one in lines] == [steps(6, 4), steps(1, 2), steps(2, 2), steps(7, 4)]
    assert (lines[1]["status"], lines[1]["metrics"]) == ("pruned", {})
    assert "2 pruned" in desk.call("status", summary["run"]).out
    assert not desk.call("logs", summary["run"], "--failed").out
    desk.call("verify", summary["run"], "--recompute")

    again = desk.run("--retry-failed", **tables | {"prune": {"grace": 3}})
    assert again["outcomes"] == summary["outcomes"] and len(desk.starts()) == 4
    assert [one["steps"] for one in desk.export(again["run"])] == [one["steps"] for one in lines]

    desk.write("forecast.py", FORECAST)
    command = [sys.executable, "-S", "forecast.py", desk.folder / "asked.json"]
    other = {
        "name": "other",
        "memory": {"runs": [summary["run"]]},
        "forecaster": {"kind": "command", "command": command, "files": ["forecast.py"]},
        "design": {"kind": "async", "evaluations": 1, "sample": 0},
        "options": {"grid": {"x": [1, 2, 6, 7, 8]}},
    }
    desk.run(**tables | other)
    asked = json.loads((desk.folder / "asked.json").read_text())
    assert [one["status"] for one in asked["evidence"]] == ["ok", "ok"]
    assert sorted(one["steps"][0]["score"] for one in asked["unfinished"]) == [1.2, 2.2]


def test_a_table_that_had_no_effect_is_pointed_out_and_another_pattern_keeps_no_result(desk):
    def run(pattern):
        return desk.call("run", desk.study(**study(desk, 5) | {"prune": {"grace": 9, "pattern": pattern}}))

    assert "it needs score at step 9 or later, and one ended with" in run("(?P<step>a)(?P<value>b)").out
    assert "the evaluator has changed: prune.pattern" in run("(?P<step>a)(?P<value>c)").err


def test_the_rounds_design_exports_steps_too(desk):
    tables = study(desk) | {"options": {"grid": {"x": [5]}}, "prune": None}
    summary = desk.run(**tables | {"design": {"sample": 1, "rounds": 0, "arms": ["memory"]}})
    assert [one["steps"] for one in desk.export(summary["run"])] == [steps(5, 4)]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"design": {}}, '[prune], which needs [design] kind = "async"'),
        ({"prune": {"factor": 2}}, '[prune] needs the key "grace"'),
        ({"prune": {"grace": 1, "factor": 1}}, "factor is 1"),
        ({"prune": {"grace": 1, "pattern": r"loss (\S+)"}}, 'groups named "step" and "value"'),
        ({"evaluator": {"kind": "manual"}}, 'of kind "manual" reports none'),
        ({"metrics": {"wall_seconds": "min"}}, 'cannot be "wall_seconds"'),
    ],
)
def test_a_table_that_cannot_work_is_refused(desk, tables, message):
    assert message in desk.call("check", desk.study(**study(desk, 5) | tables), code=2).err


def test_a_decision_outlasts_the_coordinator_the_worker_and_redis(fleet, redis_server):
    fleet.write("stubborn", "")
    worker = fleet.start("worker", "--concurrency", 1)
    run = fleet.call("submit", fleet.study(**study(fleet, 6, 1, 7))).out.strip()
    coordinator = fleet.start("coordinator")

    def live_steps():
        with fleet.history(run) as history:
            return [row.body for row in history.source.live_records(run)]

    wait_for(lambda: (fleet.folder / "told").exists() and live_steps() == steps(1, 3), "the stop")
    coordinator.kill()
    worker.kill()
    with suppress(ProcessLookupError):
        os.kill(fleet.starts()[1][1], signal.SIGKILL)
    redis_server.client.flushall()
    fleet.start("worker", "--concurrency", 1)
    fleet.start("coordinator")
    fleet.call("wait", run, "--timeout", 150)

    lines = fleet.export(run)
    assert [(one["status"], len(one["steps"])) for one in lines] == [("ok", 4), ("pruned", 2), ("ok", 4)]
    assert lines[1]["started"] <= lines[1]["ended"]
    assert [x for x, _ in fleet.starts()] == [6, 1, 7] and not live_steps()
    fleet.call("verify", run, "--recompute")
