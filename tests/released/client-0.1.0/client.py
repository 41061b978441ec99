"""A user's tests, written against release 0.1.0. They must keep passing, so this file is never edited.

They need `third_party` on the path, and in CLIENT_BROKER the URL of a Redis that has a worker.
"""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from celery import Celery
from third_party import Greedy, Nearest

import trialfleet
from trialfleet import BadInput, Corrupt, Run, Study, TrialfleetError, Unreachable, open_run, plugins, submit
from trialfleet.plugins import (
    AllocateRequest,
    Catalogue,
    Column,
    Context,
    EvaluateRequest,
    Fault,
    FaultKind,
    Forecast,
    ForecastRequest,
    Metric,
    Observation,
    Option,
    Outcome,
    Pinning,
    Traits,
)
from trialfleet.testing import AllocatorSuite, EvaluatorSuite, ForecasterSuite
from trialfleet_workers.sandboxes.interface import Cause, Ending

HERE = Path(__file__).parent
MAIN = entry_points(group="console_scripts")["trialfleet"].load()
SEARCH = {
    "options": {"grid": {"x": range(8), "mode": ("a", "b")}},
    "metrics": {"score": "max"},
    "design": {"sample": 3, "batch": 1, "rounds": 1, "arms": ["memory"]},
    "forecaster": {"kind": "nearest"},
    "allocator": {"kind": "greedy"},
}
FORMULA = {"kind": "formula", "target": "target.json"}
STUDY = """
name = "client"
options = { grid = { x = [1, 2, 3, 4, 5, 6] } }
metrics = { score = "max" }
design = { sample = 2, batch = 1, rounds = 1, arms = ["memory"] }
forecaster = { kind = "nearest" }
evaluator = { kind = "formula", target = "target.json" }
"""
SUMMARY = """run state reason waiting evaluations best verdict result_digest head reused spent spent_by_arm
spent_by_phase models model_changed"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("target.json").write_text("5")
    Path("study.toml").write_text(STUDY)
    return tmp_path


@pytest.fixture
def command(capfd, monkeypatch):
    """Calls the `trialfleet` program in this process, checks its exit code, and returns what it printed."""

    def call(line, code=0):
        monkeypatch.setattr(sys, "argv", ["trialfleet", *line.split()])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        with pytest.raises(SystemExit) as end:
            MAIN()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        printed = capfd.readouterr()
        assert (end.value.code or 0) == code, (line, printed)
        return printed.out

    return call


class TestNearest(ForecasterSuite):
    kind = "nearest"
    settings = {"spread": 2.0}
    learns = True
    deterministic = True


class TestGreedy(AllocatorSuite):
    kind = "greedy"


class TestFormula(EvaluatorSuite):
    kind = "formula"
    settings = {"target": "target.json"}
    folder = HERE
    options = {"grid": {"x": [0, 1, 2]}}
    metrics = {"score": "max", "cost": "min"}
    deterministic = True


def test_names_and_errors():
    names = "BadInput Corrupt Run Study TrialfleetError Unreachable open_run run submit"
    assert set(names.split()) <= set(trialfleet.__all__) & set(dir(trialfleet))
    assert all(issubclass(error, TrialfleetError) for error in (BadInput, Corrupt, Unreachable, Fault))
    assert plugins.BadInput is BadInput
    with pytest.raises(BadInput):
        Study(name="client", evaluator=FORMULA, **SEARCH, colour="red")
    with pytest.raises(BadInput):
        trialfleet.run(Study(name="client", evaluator=FORMULA | {"target": "absent"}, **SEARCH))
    with pytest.raises(BadInput):
        open_run("absent")
    with pytest.raises(Unreachable):
        submit(Study.load("study.toml"), ledger=Path("study.toml/ledger.db"))


def test_a_study_with_every_plug_in_pauses_resumes_and_is_reopened(folder, monkeypatch, caplog):
    Path("holdout.txt").write_text("sealed")
    study = Study(
        folder=folder,
        name="whole",
        seed=3,
        options={"grid": {"x": np.arange(8), "mode": ["a", "b"]}, "baseline": {"x": 1, "mode": "a"}},
        metrics={"score": "max", "cost": {"goal": "min", "at_most": 7, "at_least": 0}},
        design={"sample": 3, "batch": 1, "rounds": 1, "confirm": {"top": 1, "repeats": 2}},
        forecaster={"kind": "nearest", "shortlist": 8},
        allocator={"kind": "greedy"},
        evaluator=FORMULA | {"target": Path("target.json"), "sealed": ["holdout.txt"]},
        arms={"control": {"evidence": "none", "forecaster": {"kind": "random"}}},
        budget={"model_calls": 100},
        memory=None,
        gateway=None,
        evolve=None,
        proposer=None,
    )
    monkeypatch.setenv("THIRD_PARTY_IS_BROKEN", "1")
    run = trialfleet.run(study, workers=2, ledger=folder / "runs.db", broker="")
    assert isinstance(run, Run) and study.name == "whole" and run.id.startswith("whole-")
    assert (run.state, run.best, run.result_digest) == ("paused", None, None) and "is broken" in run.reason
    assert any(one.name == "trialfleet" and "measures nothing" in one.getMessage() for one in caplog.records)
    monkeypatch.delenv("THIRD_PARTY_IS_BROKEN")
    assert run.resume(workers=2).wait().state == "finished" and run.reason is None
    assert {"option", "params", "metrics", "confirmed", "n", "interval", "cases"} <= run.best.keys()
    assert {"gain", "interval", "better", "meets_limits"} <= run.best["versus_baseline"].keys()
    assert run.best["metrics"]["score"] == 100 - abs(run.best["params"]["x"] - 5)
    assert {"result", "exploratory", "comparisons", "replicates", "arms", "notes"} <= run.verdict.keys()
    summary, frame = run.summary(), run.frame()
    assert {*SUMMARY.split(), "pareto"} <= summary.keys()
    assert summary["spent"]["model_calls"] == summary["evaluations"] == len(frame) == 13
    assert {"phase", "replicate", "round", "arm", "option", "status", "x", "score"} <= set(frame.columns)
    again = open_run(run="whole", ledger=f"sqlite:///{folder}/runs.db", broker="")
    assert (again.id, again.result_digest) == (run.id, run.result_digest) and len(run.result_digest) == 64


def test_a_run_is_submitted_cancelled_and_run(folder):
    run = submit(study=Study.load(path=folder / "study.toml"), ledger=None, broker=None)
    assert (run.state, run.verdict) == ("queued", None)
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)
    assert run.cancel().wait(0).state == "cancelled" and run.resume().state == "queued"
    assert (
        trialfleet.run(study=Study.load("study.toml")).id == open_run(run.id).id and run.state == "finished"
    )


def test_functions_as_evaluators_and_an_earlier_run_as_memory():
    seeds = []

    def by_keyword(x, mode, seed):
        seeds.append(seed)
        if len(seeds) == 1:
            raise Fault("not yet", FaultKind.PASSING, 0.01)
        return x

    async def by_dict(params):
        return {"score": params["x"], "notes": "async"}

    first = trialfleet.run(Study(name="first", evaluator=by_keyword, **SEARCH))
    assert (first.state, len(seeds), len(set(seeds))) == ("finished", 5, 4)
    second = trialfleet.run(Study(name="second", evaluator=by_dict, memory={"runs": [first.id]}, **SEARCH))
    assert second.best["metrics"]["score"] == second.best["params"]["x"]


def test_a_sandbox_of_our_own():
    limits = {"timeout": 30, "memory": "1GB", "disk": "2GB", "max_processes": 50, "cpus": 1.5}
    program = {"kind": "command", "command": ["/bin/sh", "-c", 'echo "score $IMAGE"'], "env": ["PATH"]}
    program |= {"patterns": {"score": r"score (\d+)"}, "isolation": "plain", **limits}
    run = trialfleet.run(Study(name="plain", evaluator=program | {"image": "42"}, **SEARCH))
    assert run.best["metrics"] == {"score": 42}
    run = trialfleet.run(Study(name="missing", evaluator=program | {"image": "missing"}, **SEARCH))
    assert run.state == "paused" and "no such image" in run.reason
    causes = Cause.EXIT, Cause.SIGNAL, Cause.TIME, Cause.MEMORY, Cause.DISK, Cause.PROCESSES, Cause.OUTPUT
    assert " ".join(causes) == "exit signal time memory disk processes output"
    assert Ending(cause=Cause.EXIT, seconds=1.0, number=0) == Ending(Cause.EXIT, 1.0)


def test_a_fleet_runs_our_plug_ins_under_the_known_task_and_queue_names(command):
    broker = os.environ["CLIENT_BROKER"]
    study = Study(name="fleet", evaluator=FORMULA | {"faults": 1}, **SEARCH)
    assert trialfleet.run(study, broker=broker).state == "finished"
    status = json.loads(command(f"status --json --broker {broker}"))
    assert {"runs", "broker", "coordinators", "workers", "queues"} <= status.keys()
    assert {"run", "state", "reason", "evaluations", "planned", "owner", "waiting"} <= status["runs"][
        0
    ].keys()
    [worker] = status["workers"]
    with Celery(broker=broker, set_as_current=False) as app:
        tasks = app.control.inspect([worker["name"]], timeout=120).registered()[worker["name"]]
    for pool in ("forecast", "allocate", "evaluate"):
        assert f"trialfleet.{pool}" in tasks and pool in worker["queues"]
        assert status["queues"][pool].items() >= {"depth": 0, "slots": worker["slots"]}.items()


def test_faults():
    kinds = FaultKind.PASSING, FaultKind.INVALID, FaultKind.KILLED, FaultKind.THROTTLED, FaultKind.FATAL
    kinds += FaultKind.STOPPED, FaultKind.MISSING_BLOB
    assert " ".join(kinds) == "passing invalid killed throttled fatal stopped missing-blob"
    assert Fault("why").kind is FaultKind.PASSING is FaultKind("passing") is FaultKind["PASSING"]
    fault = Fault(message="why", kind=FaultKind.THROTTLED, retry_seconds=2)
    assert (str(fault), fault.kind, fault.retry_seconds) == ("why", FaultKind.THROTTLED, 2)


def catalogue():
    columns = Column("x", "number", (1, 2, 3)), Column("mode", "category", ("a", "b"), None, ((0.0,), (1.0,)))
    return Catalogue.build(columns, np.array([[0, 0], [1, 1], [2, 0], [2, 0]]))


def test_options_and_columns():
    options = catalogue()
    first, second, third = options
    assert len(options) == 3 and first == Option(first.id, first.params) == Option.of(first.params)
    assert Option.of(params={"x": 1, "mode": "a"}).id == "a7b05d800c74fbea"
    assert [f"{number:016x}" for number in options.ids] == [first.id, second.id, third.id]
    mode, x = options.columns
    assert (mode.name, mode.kind, mode.range, mode.descriptors) == (
        "mode",
        "category",
        None,
        ((0.0,), (1.0,)),
    )
    assert x.levels[options.codes[0, 1]] == first.params["x"] and Column.from_json(mode.to_json()) == mode
    bounds = {"min": 1, "max": 9, "log": False, "integer": True, "step": 2}
    span = Column.from_json(x.to_json() | {"range": bounds}).range
    assert (span.min, span.max, span.log, span.integer, span.step) == (1, 9, False, True, 2)
    assert list(options.take(options.rows_without([second.id]))) == [first, third]
    assert list(Catalogue.decode(options.encode())) == list(options)
    assert Catalogue(options.columns, options.codes, options.ids).lots(seed=1).tolist() == [
        8674699899365194954,
        473920471999908139,
        7842031790832606418,
    ]


def test_outcomes_metrics_and_traits():
    cost = Metric(name="cost", goal="min", at_most=4, at_least=1)
    assert (cost.name, cost.goal, cost.at_most, cost.at_least, cost.sign) == ("cost", "min", 4, 1, -1)
    assert cost.allows(2) and not cost.allows(5) and Metric.parse({"name": "a", "goal": "max"}).sign == 1
    good, late = Outcome("ok", {"cost": 2.0}, "fine", None), Outcome(status="timeout", reason="late")
    assert good == Outcome.measured(values={"cost": 2}, names=["cost"], notes="fine")
    assert (late.status, late.metrics, late.notes, late.reason) == ("timeout", {}, None, "late")
    assert Outcome.measured({}, ["cost"]).status == "failed" and Outcome.from_json(good.to_json()) == good
    assert good.feasible([cost]) and good.standing([cost]) > late.standing([cost])
    seen = Observation(Option.of({"x": 1}), good)
    assert Observation.from_json(seen.to_json()) == Observation(option=seen.option, outcome=seen.outcome)
    flags = ["cheap", "metered", "prepares", "manual", "recorded", "confined", "reflects"]
    given = {"data": {"a": 1}, "shortlist": 4, "chunk": 2, **dict.fromkeys(flags, True)}
    traits = Traits(**given)
    assert {name: getattr(traits, name) for name in given} == given == traits.to_json()
    assert Traits.decode(traits.encode()) == traits


def test_plug_ins_are_called_with_requests_of_our_own(folder):
    options, metrics = catalogue(), [Metric(name="score", goal="max")]
    pinning = Pinning(None, folder, "forecaster", options.columns, options)
    digest = pinning.keep(data=b"7")
    context = Context(SimpleNamespace(read=pinning.blobs.get), [digest], None, {"a": 1}, {"b": 2})
    assert (context.blob(digest=digest), context.data, context.prepared) == (b"7", {"a": 1}, {"b": 2})
    assert Context(blobs=context.blobs, needs=[], slot=None, attempt=1, earlier=digest).earlier == digest
    evidence = [Observation(one, Outcome("ok", {"score": float(one.params["x"])})) for one in options]
    request = ForecastRequest(options, evidence, metrics, 1, ())
    assert request == ForecastRequest(options=options, evidence=evidence, metrics=metrics, seed=1)
    forecast = Nearest.parse({"spread": 2}, "forecaster").forecast(replace(request, seed=2), context)
    forecast.check(3, 1)
    with pytest.raises(Fault):
        forecast.check(options=4, metrics=1)
    assert np.allclose(Forecast.decode(forecast.encode()).quantiles, forecast.quantiles, atol=1e-5)
    assert (
        Forecast.join(
            [forecast, Forecast(success=forecast.success, quantiles=forecast.quantiles)]
        ).success.size
        == 6
    )
    rows = Greedy().allocate(AllocateRequest(options, forecast, evidence, metrics, 2, 9), context)
    assert [one.params["x"] for one in options.take(rows=rows)] == [3, 2]
    asked = EvaluateRequest(evidence[0].option, ["score"], 5, "sealed", None)
    assert asked == EvaluateRequest(
        option=asked.option, metrics=["score"], seed=5, cases="sealed", changes=None
    )


SERVERS = "--ledger sqlite:///x.db --broker redis://127.0.0.1/0"
DRIVING = f"--workers 1 {SERVERS} --lease-seconds 5 --notify http://127.0.0.1/"
FLAGS = f"""
init DIR
check STUDY --ledger URL
run STUDY --json {DRIVING}
submit STUDY --json {SERVERS}
status RUN --json {SERVERS}
wait RUN --timeout 1 --json {SERVERS} --notify URL
cancel RUN {SERVERS} --lease-seconds 5
resume RUN {DRIVING}
logs RUN --failed --option ID --calls --ledger URL
report RUN -o FILE --output FILE --ledger URL
export RUN --receipts --bundle --format csv -o FILE --output FILE --ledger URL
verify RUN --head HASH --recompute --ledger URL
replay RUN --option ID --ledger URL
ask RUN -o FILE --output FILE --ledger URL
tell RUN FILE --encoding cp1252 --sheet NAME --separator ; --decimal , --header-row 2 {DRIVING}
approve RUN CANDIDATE --none --workers 1 {SERVERS} --notify URL
branch RUN --repo PATH --ledger URL
up --workers 1 --flower-port 0 --ledger URL --lease-seconds 5
worker --pool evaluate --queue gpu --concurrency 1 --allow process --gpus 0,1 --broker URL --lease-seconds 5
coordinator {DRIVING} --metrics-port 9000 --metrics-host 127.0.0.1
flower --address 127.0.0.1 --port 0 --auth USER:PASSWORD --broker URL
doctor {SERVERS}
mcp {DRIVING}
"""


def test_every_command_takes_its_flags(command):
    """With `--help` a command does nothing, but still refuses a flag that it does not know."""
    for line in FLAGS.strip().splitlines():
        command(f"{line} --help")
    command("run STUDY --colour red --help", code=2)
    assert {"--install-completion", "--show-completion"} <= set(command("--help").split())
    assert subprocess.check_output([sys.executable, "-m", "trialfleet", "--version"]).startswith(
        b"trialfleet "
    )


def test_the_commands_and_their_exit_codes(command):
    command("init starter")
    command("check starter/study.toml")
    command("check absent.toml", code=2)
    run = command("submit study.toml").strip()
    assert json.loads(command("submit study.toml --json"))["run"] == run
    command(f"wait {run} --timeout 0", code=124)
    command("cancel client")
    command("wait client", code=1)
    command("resume client")
    summary = json.loads(command("run study.toml --json --workers 1 --lease-seconds 30"))
    assert set(SUMMARY.split()) <= summary.keys() and Path(".trialfleet/ledger.db").exists()
    assert (
        json.loads(command(f"status {run[:-2]} --json"))
        == json.loads(command("wait client --json"))
        == summary
    )
    lines = [json.loads(line) for line in command("export client --format jsonl").splitlines()]
    assert {"phase", "replicate", "round", "arm", "option", "params", "status", "metrics"} <= lines[0].keys()
    assert f"measured {lines[0]['option']}" in command(f"logs client --option {lines[0]['option']} --calls")
    assert "measured" not in command("logs client --failed")
    assert len(list(csv.DictReader(io.StringIO(command("export client --format csv"))))) == len(lines) == 3
    assert (
        json.loads(command("export client --receipts --format jsonl").splitlines()[-1])["hash"]
        == summary["head"]
    )
    command("export client --format parquet --output table.parquet")
    assert Path("table.parquet").read_bytes().startswith(b"PAR1")
    command("export client --bundle -o run.zip")
    command(f"verify run.zip --head {summary['head']} --recompute")
    command(f"verify client --head {'0' * 64}", code=1)
    Path("study.toml").write_text(STUDY.replace("rounds = 1", "rounds = 2"))
    assert json.loads(command("run study.toml --json"))["reused"][run] >= 3


def test_measuring_by_hand(command):
    Path("study.toml").write_text(STUDY.replace('"formula", target = "target.json"', '"manual"'))
    command("run study.toml", code=3)
    command("ask client --output sheet.csv")
    rows = list(csv.DictReader(Path("sheet.csv").read_text("utf-8-sig").splitlines()))
    assert {"id", "x", "score", "status", "notes"} <= rows[0].keys()
    Path("told.csv").write_text(
        "Résultats\nid;score\n" + "".join(f"{row['id']};1,5\n" for row in rows), "cp1252"
    )
    command("tell client told.csv --encoding cp1252 --separator ; --decimal , --header-row 2 --workers 1")
    assert open_run("client").best["metrics"] == {"score": 1.5}
