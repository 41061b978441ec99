"""Data frames and Optuna's studies as `[memory]`, and what a run shows of itself."""

import json
import sys

import optuna
import pandas as pd
import polars as pl
import pytest

import trialfleet
from trialfleet import BadInput, Study
from trialfleet.planning.planner import plan_study

GRID = {"rate": {"min": 0.001, "max": 1.0, "log": True}, "depth": [2, 4], "act": ["relu", "tanh"]}


def remembered(memory, **keys):
    """The earlier results as they are pinned, and the warnings."""
    study = Study(
        **{"name": "m", "options": {"grid": GRID}, "metrics": {"loss": "min"}} | keys, memory=memory
    )
    planned = plan_study(study._parsed, study._folder)
    return json.loads(planned.blobs[planned.plan.earlier_results]), "\n".join(planned.warnings)


def objective(trial):
    rate = trial.suggest_float("rate", 0.001, 1.0, log=True)
    trial.suggest_int("depth", 2, 4, step=2), trial.suggest_categorical("act", ["relu", "tanh"])
    if trial.number == 1:
        trial.report(0.0, 1)
        raise optuna.TrialPruned
    return rate / (trial.number != 2)


def test_an_optuna_study_gives_the_same_evidence_in_every_form(here):
    sampler = optuna.samplers.RandomSampler(1)
    study = optuna.create_study(storage="sqlite:///o.db", study_name="old", sampler=sampler)
    study.optimize(objective, n_trials=5, catch=[ZeroDivisionError])
    study.ask()
    study.trials_dataframe().to_csv("o.csv")
    found, warnings = remembered(study)
    complete = [(one.params, {"loss": one.value}) for one in study.trials if one.state.name == "COMPLETE"]
    assert sorted(one["status"] for one in found) == ["failed", "ok", "ok", "ok"]
    assert all((one["params"], one["metrics"]) in complete for one in found if one["status"] == "ok")
    assert all(word in warnings for word in ("PRUNED", "FAIL", "RUNNING"))
    frames = [
        study.trials_dataframe(),
        study.trials_dataframe(multi_index=True),
        {"file": pl.read_csv("o.csv")},
    ]
    for form in ["o.csv", "sqlite:///o.db", {"storage": "sqlite:///o.db", "study_name": "old"}, *frames]:
        assert remembered(form)[0] == found
    assert 'is to minimize its value, but "loss" is "max"' in remembered(study, metrics={"loss": "max"})[1]
    optuna.create_study(storage="sqlite:///o.db", study_name="other")
    with pytest.raises(BadInput, match="several studies, so set study_name; there is old, other"):
        remembered("sqlite:///o.db")


def test_a_wrong_storage_is_refused_without_creating_it_or_showing_its_password(here, monkeypatch):
    with pytest.raises(BadInput, match="there is no file"):
        remembered("sqlite:///absent.db")
    here.write("empty.db", "")
    for address in ("sqlite:///empty.db", "nosuchdb://me:canary-word@/db"):
        with pytest.raises(BadInput, match="storage cannot be read") as raised:
            remembered(address)
        assert "canary-word" not in str(raised.value) and not (here.folder / "absent.db").exists()
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(BadInput, match="pip install optuna"):
        remembered("sqlite:///empty.db")


def test_a_data_frames_values_keep_their_meaning(here):
    rows = [{"rate": 0.1, "depth": 2, "act": "relu", "loss": 0.3}, {"rate": 0.2, "depth": 4, "act": "tanh"}]
    found = remembered(rows)[0]
    assert {one["status"] for one in found} == {"ok", "failed"}
    frame = pd.DataFrame(rows).astype(
        {"rate": "float32", "depth": float, "act": "category", "loss": "Float64"}
    )
    for form in (frame, frame.set_index("act"), pl.DataFrame(rows)):
        assert remembered(form)[0] == found


def test_a_run_shows_itself_as_a_frame_a_line_a_page_and_a_plot(here, capsys):
    grid = {"mix": ["<b>", 0.5], "on": [True, False], "n": [1, 2, 3]}
    study = Study(
        name="shown",
        options={"grid": grid},
        metrics={"loss": "min"},
        design={"kind": "async"},
        forecaster={"kind": "random"},
        evaluator=lambda mix, on, n: {"loss": (mix == 0.5) + on + 1 / (n - 1), "trees": n},
    )
    run = trialfleet.run(study, progress=True)
    assert f"{run.id}: " in capsys.readouterr().err
    table = run.to_pandas()
    assert list(table.columns) == run.frame().columns and set(table.mix) == {"<b>", 0.5}
    assert [str(table[name].dtype) for name in ("on", "n", "loss")] == ["bool", "int64", "float64"]
    assert repr(study) == "<Study shown: loss (min) over mix, on, n>"
    assert repr(run).endswith("(8 succeeded, 4 failed); best loss = 0.5 with mix = <b>, n = 3, on = false>")
    assert "mix = &lt;b&gt;" in run._repr_html_() and "ZeroDivisionError" in run._repr_html_()
    run.plot("parameters").save("plot.html")
    assert "Which parameters matter" in (here.folder / "plot.html").read_text()
    with pytest.raises(BadInput, match='did you mean "parameters"'):
        run.plot("parameter")
    with pytest.raises(BadInput, match='too few results of the kind that the plot "pareto"'):
        run.plot("pareto")


@pytest.mark.parametrize("further", [{}, {"seconds": {}}])
def test_optunas_objectives_are_read_in_the_order_in_which_the_metrics_are_written(here, further):
    study = optuna.create_study(directions=["minimize", "maximize"])
    study.optimize(lambda trial: trial.set_user_attr("seconds", 3) or (100, objective(trial)), n_trials=1)
    found, warnings = remembered(study, metrics={"size": {"at_most": 150}, "score": "max"} | further)
    assert found[0]["metrics"].items() >= {"size": 100, "score": study.trials[0].values[1]}.items()
    assert "is to minimize" not in warnings
