"""`ask` and `tell` from Python."""

import math

import numpy as np
import pytest
from optuna.trial import TrialState

import trialfleet
from trialfleet import BadInput, Study


def started(**keys):
    defaults = {
        "name": "loop",
        "options": {"grid": {"x": {"min": 0.0, "max": 1.0}, "id": ["007", "b"]}},
        "metrics": {"loss": "min"},
        "design": {"evaluations": 6, "sample": 2},
        "forecaster": {"kind": "random"},
    }
    return trialfleet.run(Study(**defaults | keys))


def test_a_loop_ends_when_the_search_does_and_its_record_recomputes(here, caplog):
    run, told = started(), []
    while trial := run.ask():
        told.append((trial.params["x"], trial.params["id"]))
        run.tell(trial, np.float64(trial.params["x"]))
    table = run.to_pandas()
    assert list(zip(table.loss, table.id, strict=True)) == told and len(told) == 6
    assert run.state == "finished" and run.best["metrics"]["loss"] == min(told)[0] and not caplog.text
    here.call("verify", run.id, "--recompute")


def test_several_trials_may_be_out_at_once_and_one_that_was_lost_is_asked_for_again(here, caplog):
    run = started()
    trials = [run.ask(), *run.ask(3)]
    assert len(set(trials)) == 4
    for trial in trials[:0:-1]:
        run.tell(trial.id, {"loss": 1})
    assert here.row(run.id).config["parallel"] == 1
    while trial := run.ask():
        run.tell(trial, 2)
    assert run.state == "paused" and trials[0].id in caplog.text
    again = trialfleet.open_run("loop")
    assert again.ask() == trials[0]
    again.tell(trials[0], 0)
    assert run.state == "finished"


def test_failures_corrections_and_measurements_that_were_not_asked_for(here):
    run = started(design={"evaluations": 20})
    for result in (
        {"value": math.nan},
        {"status": TrialState.FAIL},
        {"status": "pruned"},
        {"status": "skipped"},
    ):
        run.tell(run.ask(), **result)
    run.tell(trial := run.ask(), 150)
    with pytest.raises(BadInput, match="correct=True"):
        run.tell(trial, 15)
    run.tell(trial, 15, correct=True)
    run.tell({"x": 0.5, "id": "007"}, 20)
    assert run.finish().summary()["outcomes"].items() >= {"ok": 2, "failed": 2, "pruned": 1}.items()
    assert run.best["metrics"] == {"loss": 15} and run.ask() is None
    here.call("verify", run.id, "--recompute")


def test_a_result_that_cannot_be_read_is_refused_and_the_trial_stays_open(here):
    run = started(design={"kind": "rounds", "sample": 1, "rounds": 0})
    trial = run.ask()
    for arguments, message in [
        ((trial,), 'needs a value for "loss"'),
        ((trial, {"los": 1}), 'did you mean "los"'),
        ((trial, (1, 2)), "2 values for loss"),
        ((trial, "3"), "not a finite number"),
        (({"y": 1}, 1), '"y" is not a parameter'),
        ((None, 1), "takes a trial"),
    ]:
        with pytest.raises(BadInput, match=message):
            run.tell(*arguments)
    run.tell(trial, 3)
    assert run.state == "finished"


def test_a_tuple_is_read_as_the_metrics_are_written_and_a_number_is_the_first_objective(here, caplog):
    run = started(metrics={"cost": {"at_most": 40}, "loss": "min"})
    run.tell(run.ask(), (30, 1))
    run.tell(run.ask(), 2)
    assert run.frame().select("cost", "loss").rows() == [(30, 1), (None, 2)]
    assert "tell: the result is recorded with cost unknown" in caplog.text


def test_a_frame_has_a_column_for_a_parameter_that_has_never_been_active(here):
    grid = {"optimiser": ["adam", "sgd"], "momentum": {"min": 0, "max": 1, "when": {"optimiser": "sgd"}}}
    run = started(options={"grid": grid})
    assert run.to_pandas().optimiser.empty
    run.tell({"optimiser": "adam"}, 1)
    assert run.frame()["momentum"].to_list() == [None]
