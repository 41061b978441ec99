import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from trialfleet.plugins import Fault, Forecast, Outcome
from trialfleet.testing import AllocatorSuite, EvaluatorSuite, ForecasterSuite
from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.evaluators.command import CommandEvaluator
from trialfleet_workers.forecasters.gp import GaussianProcess

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


class TestGp(ForecasterSuite):
    kind = "gp"


class TestRandom(ForecasterSuite):
    kind = "random"
    learns = False


class TestImprovement(AllocatorSuite):
    kind = "improvement"


class TestCommand(EvaluatorSuite):
    kind = "command"
    settings = {"command": ["echo", '{"score": {x}}']}


def passes(suite, word):
    [test] = [getattr(suite(), name) for name in dir(suite) if name.startswith("test_") and word in name]
    try:
        test()
    except (AssertionError, Fault):
        return False
    return True


def negated(made, request):
    return replace(made, quantiles=-made.quantiles[..., ::-1]) if request.metrics[0].goal == "min" else made


@pytest.mark.parametrize(
    ("word", "spoil"),
    [
        ("own_units", negated),
        (
            "own_units",
            lambda made, request: Forecast(made.success, made.quantiles[np.argsort(request.options.ids)]),
        ),
        ("alike", lambda made, _: replace(made, success=np.random.default_rng().random(len(made.success)))),
        ("every_metric", lambda made, _: replace(made, quantiles=made.quantiles[:, :1])),
        ("without_evidence", lambda made, _: replace(made, quantiles=made.quantiles * np.nan)),
        ("one_observation", lambda made, request: request.evidence.clear() or made),
    ],
)
def test_the_suite_fails_a_faulty_forecaster(word, spoil, monkeypatch):
    sound = GaussianProcess.forecast
    monkeypatch.setattr(GaussianProcess, "forecast", lambda self, r, c: spoil(sound(self, r, c), r))
    assert not passes(TestGp, word)


def test_the_suites_fail_a_faulty_allocator_and_evaluator(monkeypatch):
    def greedy(self, request, context):
        return np.argsort(-request.forecast.quantiles[:, 0, 1], kind="stable")[: request.batch]

    monkeypatch.setattr(ExpectedImprovement, "allocate", greedy)
    monkeypatch.setattr(CommandEvaluator, "evaluate", lambda *_: Outcome("ok", {"score": np.inf}))
    assert [passes(TestImprovement, word) for word in ("any_size", "row_order", "goal")] == [
        True,
        False,
        False,
    ]
    assert not passes(TestCommand, "every_metric")


def test_the_suites_fail_plug_ins_that_mishandle_pending_picks(monkeypatch):
    forecast, allocate = GaussianProcess.forecast, ExpectedImprovement.allocate

    def too_many(self, request, context):
        return Forecast.join([forecast(self, request, context)] * (1 + len(request.pending)))

    monkeypatch.setattr(GaussianProcess, "forecast", too_many)
    monkeypatch.setattr(ExpectedImprovement, "allocate", lambda s, r, c: allocate(s, r, c)[len(r.pending) :])
    assert [passes(TestGp, word) for word in ("one_observation", "pending")] == [True, False]
    assert [passes(TestImprovement, word) for word in ("any_size", "pending")] == [True, False]


def test_the_example_installs_by_entry_point_passes_the_suite_and_runs(desk, tmp_path):
    def run(*command, **env):
        done = subprocess.run(command, cwd=desk.folder, env=desk.env | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shutil.copytree(EXAMPLE, desk.folder, dirs_exist_ok=True)
    refused = desk.call("check", desk.study(forecaster={"kind": "nearest"}), code=2)
    assert 'there is no forecaster of kind "nearest"' in refused.err
    target = str(tmp_path / "site")
    install = ["pip", "install", "--offline", "--no-cache", "--no-deps", "--python", sys.executable]
    run(sys.executable, "-m", "uv", *install, "--target", target, ".")
    report = run(sys.executable, "-m", "pytest", "-q", PYTHONPATH=target, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "12 passed" in report
    assert run(sys.executable, "search.py", PYTHONPATH=target).endswith(" helps\n")
