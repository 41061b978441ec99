"""Functions that yield steps, and functions that run in other processes."""

import os
import signal
import sys
import threading
from contextlib import closing

import psutil
import pytest

import trialfleet
from support.desk import Process
from support.plugins import context_for
from support.servers import wait_for
from trialfleet import BadInput, Study
from trialfleet.plugins import EvaluateRequest, Fault, FaultKind, Option
from trialfleet_workers.evaluators.function import FunctionEvaluator, registered_function
from trialfleet_workers.evaluators.function_processes import FunctionProcesses

KEYS = {
    "name": "steps",
    "options": {"grid": {"x": range(30)}},
    "metrics": {"score": "max"},
    "design": {"kind": "async", "evaluations": 9},
    "forecaster": {"kind": "random"},
}


def evaluate(function, context, processes=None, x=3):
    with registered_function("code", function, processes):
        return FunctionEvaluator(code="code").evaluate(
            EvaluateRequest(Option.of({"x": x}), ["score"], 7), context
        )


def yields(x):
    yield {"score": 1, "val": {"loss": 9}, "model": object()}
    yield 5
    yield {"score": 2}


def returns(x):
    yield from yields(x)
    return 4


async def awaits(x):
    for value in yields(x):
        yield value


@pytest.mark.parametrize(
    ("function", "reduce", "score"),
    [(yields, {}, 2), (returns, {}, 4), (awaits, {}, 2), (yields, {"score": "max"}, 5)],
)
def test_each_yield_is_a_step_and_the_last_is_the_result_unless_one_is_returned(
    tmp_path, function, reduce, score
):
    context = context_for(tmp_path, reduce=reduce)
    assert evaluate(function, context).metrics == {"score": score}
    first, *others = context.step_log.steps
    assert first == {"step": 1, "score": 1, "val.loss": 9}
    assert others == [{"step": 2, "score": 5}, {"step": 3, "score": 2}]


def test_a_stopped_generator_is_closed_at_its_next_step_and_gives_no_outcome(tmp_path):
    context, closed = context_for(tmp_path), []

    def objective(x):
        try:
            context.stop.set()
            yield 1
            raise AssertionError("it went on")
        finally:
            closed.append(True)

    with pytest.raises(Fault) as raised:
        evaluate(objective, context)
    assert raised.value.kind is FaultKind.STOPPED and closed


def test_pruning_closes_the_generator_at_the_step_that_was_judged(here):
    ended = {}

    def objective(x):
        try:
            for epoch in range(1, 6):
                yield x + epoch / 10
        finally:
            ended[x] = epoch

    run = trialfleet.run(Study(**KEYS, evaluator=objective, prune={"grace": 2}))
    table = run.to_pandas()
    assert set(zip(table.status, table.x.map(ended), table.steps.map(len), strict=True)) == {
        ("ok", 5, 5),
        ("pruned", 2, 2),
    }
    assert table.score.isna().equals(table.status == "pruned")
    assert run.best["metrics"]["score"] == table.x.max() + 0.5


def test_pruning_a_function_that_does_not_yield_is_warned_of(here, caplog):
    trialfleet.run(Study(**KEYS, evaluator=lambda x: x, prune={"grace": 2}))
    assert "[prune] had no effect" in caplog.text


def test_a_function_leaves_files_in_its_folder_and_the_best_can_be_fetched(here):
    def objective(x, out):
        (out / "model.txt").write_text(str(x))
        return x

    keys = KEYS | {"design": {"kind": "async", "evaluations": 3}, "artifacts": {"keep": 2}}
    run = trialfleet.run(Study(**keys, evaluator={"function": objective, "artifacts": ["*.txt"]}))
    [model] = run.artifacts("best")
    assert model.read_text() == str(run.best["params"]["x"]) and len(run.artifacts("all", best=False)) == 2
    with pytest.raises(BadInput, match="needs a function with the argument out"):
        trialfleet.run(Study(**keys, evaluator={"function": lambda x: x, "artifacts": ["*.txt"]}))
    with pytest.raises(BadInput, match="needs files to keep"):
        trialfleet.run(Study(**keys, evaluator=lambda x: x))


def test_a_version_stands_for_the_function_in_both_designs(here):
    model = {"fits": 0}

    def run(version, **keys):
        model["fits"] += 1
        return trialfleet.run(Study(**KEYS | keys, evaluator=lambda x: x + model["fits"], version=version))

    first = run("1")
    assert run("1").id == first.id
    assert run("1", design={"kind": "async", "evaluations": 10}).summary()["evaluations_inherited"] == 9
    assert run("2").summary()["evaluations_inherited"] == 0
    rounds = {"name": "rounds", "design": {"sample": 2, "rounds": 0}}
    assert run(1, **rounds).id == run(1, **rounds).id != run(2, **rounds).id


def test_a_process_is_kept_between_calls_and_replaced_when_it_dies(tmp_path):
    def objective(x):
        if x == "exit":
            os._exit(3)
        if x == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        yield 1 / x
        yield os.getpid()

    with closing(FunctionProcesses(objective, 1)) as processes:

        def call(x):
            return evaluate(objective, context_for(tmp_path), processes, x)

        first = call(1).metrics["score"]
        assert "ZeroDivisionError" in call(0).reason and call(1).metrics["score"] == first != os.getpid()
        assert call("exit").reason == "the function's process exited with 3"
        with pytest.raises(Fault, match="ended from outside by SIGKILL"):
            call("kill")
        last = call(1).metrics["score"]
    assert last != first and not psutil.pid_exists(int(last))


def test_what_cannot_reach_another_process_is_refused_before_anything_is_recorded(here):
    lock = threading.Lock()
    with pytest.raises(BadInput, match="cannot be sent to other processes"):
        trialfleet.run(Study(**KEYS, evaluator=lambda x: lock.locked()), processes=2)
    assert here.call("status", "--json").json["runs"] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_scripts_function_runs_in_several_processes_which_end_with_the_script(desk, number):
    script = f"""
        import os, signal, threading, trialfleet

        def objective(x):
            try:
                open(f"pid-{{os.getpid()}}", "w").close()
                threading.Event().wait()
            finally:
                open("cleaned", "w").close()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        trialfleet.run(trialfleet.Study(**{KEYS!r}, evaluator=objective), workers=2, processes=True)
    """
    desk.write("script.py", script)
    desk.processes.append(parent := Process([sys.executable, "script.py"], desk.folder, desk.env, "script"))
    wait_for(lambda: len(list(desk.folder.glob("pid-*"))) == 2 or parent.popen.poll(), "two processes")
    children = [psutil.Process(int(path.name[4:])) for path in desk.folder.glob("pid-*")]
    parent.signal(number)
    parent.finish(-number)

    def ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(ended, children)), "the processes to end")
    assert len(children) == 2 and (desk.folder / "cleaned").exists() == (number == signal.SIGINT)
