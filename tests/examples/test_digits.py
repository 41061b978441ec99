import sys
from pathlib import Path

import pytest


def shortened(study):
    study["design"]["evaluations"] = 1
    study["evaluator"]["command"][-1] = "--epochs=4"


def test_the_script_reports_its_epochs_and_its_best_model_is_kept(desk, example):
    example("training", shortened)
    desk.env["PATH"] = f"{Path(sys.executable).parent}:{desk.env['PATH']}"
    done = desk.call("run", "study.toml", "--json")
    [line] = desk.export("digits")
    assert "warning" not in done.err
    assert [one["step"] for one in line["steps"]] == [1, 2, 3, 4]
    assert line["metrics"]["val.loss"] == pytest.approx(
        min(one["val.loss"] for one in line["steps"]), abs=1e-6
    )
    assert line["metrics"]["val.accuracy"] > 0.8 and line["other_values"] == {"best_epoch": 4}
    desk.call("artifacts", "digits", "--best", "-o", "best")
    assert b"MLPClassifier" in (desk.folder / "best/model.pkl").read_bytes()
