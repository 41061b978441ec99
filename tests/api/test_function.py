import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import trialfleet
from support.plugins import context_for
from trialfleet import BadInput, Study
from trialfleet.plugins import EvaluateRequest, Fault, FaultKind, Option
from trialfleet_workers.evaluators.function import FunctionEvaluator, registered_function

LIMIT = 100


def study(function, **keys):
    defaults = {
        "name": "function",
        "options": {"grid": {"x": range(30)}},
        "metrics": {"score": "max"},
        "design": {"sample": 4, "batch": 2, "rounds": 1},
        "forecaster": {"kind": "random"},
    }
    return Study(**defaults | keys, evaluator=function)


def evaluate(function, scratch, metrics=("score",)):
    request = EvaluateRequest(Option.of({"x": 3, "y": "a"}), metrics, 7)
    with registered_function("code", function):
        return FunctionEvaluator(code="code").evaluate(request, context_for(scratch))


async def awaited(x, y):
    return x + 7


@pytest.mark.parametrize(
    "function",
    [
        lambda params: params["x"] + 7,
        lambda params, seed: params["x"] + seed,
        lambda x, y, seed, cases: np.float32(x + seed if cases == "search" else 0),
        lambda **params: {"score": np.array(params["x"] + 7), "model": object(), 1: 2},
        lambda params: (10,),
        awaited,
    ],
)
def test_a_function_is_called_and_read_as_the_python_evaluator_does(function, tmp_path):
    assert evaluate(function, tmp_path).metrics == {"score": 10}


def test_a_tuple_follows_the_metrics_and_the_clock_gives_wall_seconds(tmp_path):
    metrics = evaluate(lambda params: (1, 2), tmp_path, ("a", "wall_seconds", "b")).metrics
    assert (metrics["a"], metrics["b"]) == (1, 2) and metrics["wall_seconds"] > 0
    assert evaluate(lambda params: {"score": 1, "notes": {"k": 2}}, tmp_path).notes == '{"k": 2}'


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda params: None, '"score" is missing'),
        (lambda params: {"scor": 1, "model": object()}, 'were "model", "scor"; did you mean "scor"?'),
        (lambda params: float("nan"), "nan, not a finite number"),
        (lambda params: "3", "not a finite number"),
        (lambda params: (1, 2), "returned 2 values for score"),
        (lambda params: sys.exit(3), "raised SystemExit: 3"),
        (lambda x: x, "unexpected keyword argument 'y'"),
    ],
)
def test_anything_but_finite_metrics_is_a_failure_with_its_reason(function, reason, tmp_path):
    outcome = evaluate(function, tmp_path)
    assert (outcome.status, outcome.metrics) == ("failed", {}) and reason in outcome.reason


def test_an_exceptions_reason_has_its_place_and_cause_and_no_secret(tmp_path, monkeypatch):
    def objective(params):
        raise RuntimeError("\x1b[31mno\nmodel\x1b[0m") from KeyError("hunter2")

    monkeypatch.setenv("TOKEN", "hunter2")
    context = context_for(tmp_path, secrets={"TOKEN": True})
    with registered_function("code", objective):
        outcome = FunctionEvaluator(code="code").evaluate(
            EvaluateRequest(Option.of({}), ["score"], 7), context
        )
    first, place, cause = outcome.reason.splitlines()
    assert (first, cause) == ("the function raised RuntimeError: no model", "caused by KeyError: '*******'")
    assert place.startswith("  in objective, test_function.py, line ")
    assert b"hunter2" not in context.attachments["stderr"]


def test_exit_code_75_is_no_outcome(tmp_path):
    with pytest.raises(Fault) as raised:
        evaluate(lambda params: sys.exit(75), tmp_path)
    assert raised.value.kind is FaultKind.TRANSIENT


def test_an_exception_is_a_failed_outcome_with_its_traceback_in_the_logs(here):
    def objective(x):
        return 1 / (x % 2)

    run = trialfleet.run(study(objective))
    rows = run.frame().rows(named=True)
    assert {(row["x"] % 2, row["status"]) for row in rows} == {(0, "failed"), (1, "ok")}
    logs = here.call("logs", run.id, "--failed").out
    assert "the function raised ZeroDivisionError" in logs and "return 1 / (x % 2)" in logs
    assert "python_child" not in logs


def test_running_again_calls_nothing_until_something_that_the_function_reads_changes(here, monkeypatch):
    threads, counts = [], {"calls": 0}

    def objective(x):
        threads.append(threading.get_ident())
        counts["calls"] += 1
        return min(x, LIMIT)

    same = study(objective)
    first, second = trialfleet.run(same), trialfleet.run(same)
    assert first.id == second.id and counts["calls"] == 10 and len(set(threads)) == 1
    monkeypatch.setitem(globals(), "LIMIT", -1)
    edited = trialfleet.run(same)
    assert edited.id != first.id and counts["calls"] == 20 and edited.best["metrics"] == {"score": -1}


def test_a_function_is_refused_wherever_it_could_not_be_called(here, redis_server):
    with pytest.raises(BadInput, match="a fleet's workers cannot call it"):
        trialfleet.run(study(lambda x: x), broker=redis_server.url)
    with pytest.raises(BadInput, match="a fleet's workers cannot call it"):
        trialfleet.submit(study(lambda x: x))
    refused = here.call("run", here.study(evaluator={"kind": "function"}), code=2)
    assert 'write kind = "python"' in refused.err
    assert here.call("status", "--json").json["runs"] == []
    here.set(broker=redis_server.url)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIALFLEET_BROKER", redis_server.url)
        assert trialfleet.run(study(lambda x: x), broker="").state == "finished"


def test_a_paused_run_goes_on_only_with_the_function_that_began_it(here, monkeypatch):
    calls = []

    def objective(x):
        calls.append(x)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return min(x, LIMIT)

    run = trialfleet.run(study(objective))
    assert (run.state, run.reason) == ("paused", "interrupted; run the study again to continue")
    with pytest.raises(BadInput, match="no other process can call it"):
        trialfleet.open_run(run.id).resume()
    assert "no other process can call it" in here.call("resume", run.id, code=3).out
    with monkeypatch.context() as patch, pytest.raises(BadInput, match="the function has changed"):
        patch.setitem(globals(), "LIMIT", -1)
        run.resume()
    assert run.resume().state == "finished" and len(calls) == 11
    assert set(run.frame()["status"]) == {"ok"}


def test_the_example_in_the_docs_runs_with_no_source_file(here, capsys):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], notebook := {"__name__": "__main__"})
    assert notebook["run"].best["params"]["depth"] == 4 and "shape: (25, 17)" in capsys.readouterr().out
