"""The `python` evaluator."""

import ast
import inspect
import subprocess
import sys
from dataclasses import replace

import pytest

from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.evaluators import python_child
from trialfleet_workers.sandboxes.workspace import File


@pytest.fixture
def function(bound):
    return lambda source, **keys: bound(function="train:f", write={"train.py": source}, **keys)


@pytest.mark.parametrize("isolation", ["process", "bubblewrap", "podman"])
def test_a_function_runs_under_any_isolation_whatever_it_prints(function, isolation):
    source = """import atexit, os
atexit.register(print, '{"returned": 9}')
def f(params):
    os.write(1, b"from C"); print("no newline", end="")
    return params["x"] * 2"""
    evaluate = function(source, isolation=isolation)
    assert evaluate() == Outcome("ok", {"score": 4})
    assert b"from Cno newline" in evaluate.context.attachments["stderr"]


@pytest.mark.parametrize(
    ("source", "score"),
    [
        ("def f(x): return x", 2),
        ("def f(**params): return params['x']", 2),
        ("def f(config, seed): return config['x'] + seed", 9),
        ("def f(seed, x, y=1): return seed + x + y", 10),
        ("from decimal import Decimal\ndef f(x): return {'score': Decimal(3), 1: 2, 'model': object()}", 3),
    ],
)
def test_the_signature_says_how_parameters_are_passed(function, source, score):
    assert function(source)().metrics == {"score": score}


def test_the_workers_libraries_are_in_bubblewrap_and_numpy_scalars_are_numbers(function):
    source = "import numpy as np\ndef f(x): return np.float32(0.5), np.int64(3)"
    evaluate = function(source, isolation="bubblewrap", tables={"metrics": {"a": "max", "b": "min"}})
    assert evaluate().metrics == {"a": 0.5, "b": 3}


@pytest.mark.parametrize("isolation", ["process", "bubblewrap"])
def test_another_interpreter_needs_no_trialfleet(function, folder, isolation):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    source = """import importlib.util, sys
def f(x): return {"score": int(not importlib.util.find_spec("trialfleet_core")), "notes": sys.prefix}"""
    outcome = function(source, python="env/bin/python", isolation=isolation)()
    assert outcome == Outcome("ok", {"score": 1}, str(folder / "env"))


@pytest.mark.parametrize("name", ["pkg.train:f", "pkg/train.py:f"])
def test_the_modules_file_is_pinned_without_being_listed(bound, name):
    files = {"pkg/__init__.py": "N = 5", "pkg/train.py": "def f(x): return 5", "unrelated.py": ""}
    evaluate = bound(function=name, write=files)
    assert evaluate().metrics == {"score": 5}
    assert "unrelated.py" not in evaluate.evaluator.pinned(evaluate.context)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("raise ValueError('diverged')", "ValueError: diverged"),
        ("return float('nan')", "not a finite number"),
        ("return None", "missing"),
        ("return 1, 2", "2 values for score"),
        ("raise SystemExit(0)", "without returning"),
    ],
)
def test_a_function_that_gives_no_number_has_failed(function, body, reason):
    outcome = function(f"def f(x): {body}")()
    assert outcome.status == "failed"
    assert reason in outcome.reason


def test_a_module_that_cannot_be_imported_pauses_the_run(function):
    with pytest.raises(Fault, match=r"No module named 'absent'.*files") as caught:
        function("import absent\ndef f(x): return 1")()
    assert caught.value.kind is FaultKind.FATAL


def test_a_module_that_was_given_at_call_time_and_cannot_be_imported_has_failed(function):
    evaluate = function("def f(x): return 1")
    evaluator, request, context = evaluate.evaluator, evaluate.request(), evaluate.fresh_context()
    call = replace(evaluator.invocation(request, context), written={"train.py": File(b"def f(")})
    assert "SyntaxError" in evaluator.measure(call, request, context).reason


@pytest.mark.parametrize(
    ("name", "message"),
    [("train", "such as"), ("trian:objective", '"train.py"'), ("train:objectve", 'did you mean "objective"')],
)
def test_a_misnamed_function_is_refused_when_the_study_is_bound(bound, name, message):
    with pytest.raises(BadInput, match=message):
        bound(function=name, write={"train.py": "def objective(x): return 1"})


def test_the_text_that_the_studys_interpreter_runs_is_python_3_7():
    ast.parse(inspect.getsource(python_child), feature_version=(3, 7))
