"""Whole runs of option studies that have a scorer, cases and sealed files."""

import csv
import io
import os
import re

import pytest

from support.dashboard import Dashboard
from support.images import base_image
from trialfleet.report.page import render

SCORE = """
read -r request
case $request in *'"sealed"'*) . holdout/key.sh;; *) . checks/key.sh;; esac
x=$(cat x.txt)
printf '{"score": %d, "cases": {"high": %d, ' $((key + x)) $((x > 1))
printf '"<i>low</i>": {"score": %d, "notes": "=got %d"}}}' $((x < 2)) $x
"""


def scored(desk, sealed=True, **scorer):
    for name, text in {
        "checks/score.sh": SCORE,
        "checks/key.sh": "key=0",
        "holdout/key.sh": "key=100",
    }.items():
        desk.write(name, text)
    run = ["sh", "-c", 'echo "$1" > x.txt; echo \'{"score": 999}\'', "sh", "{x}"]
    own = {"command": ["sh", "checks/score.sh"], "files": ["checks"], "inputs": ["x.txt"]}
    return {
        "options": {"grid": {"x": [1, 2]}},
        "evaluator": {"kind": "command", "command": run, "isolation": "bubblewrap"},
        "scorer": own | ({"sealed": ["holdout"]} if sealed else {}) | scorer,
        "design": {"sample": 2, "rounds": 0, "arms": ["memory"], "confirm": {"top": 1, "repeats": 2}},
    }


def test_cases_reach_the_export_and_the_leaderboard(desk):
    study = scored(desk)
    assert "checks/key.sh, checks/score.sh, holdout/key.sh" in desk.call("check", desk.study(**study)).out
    summary = desk.run(**study)
    assert (summary["best"]["search_metrics"], summary["best"]["metrics"]) == ({"score": 2}, {"score": 102})
    lines = {line["params"]["x"]: line for line in desk.export("small") if line["phase"] == "evaluate"}
    assert lines[1]["cases"] == {"<i>low</i>": {"score": 1, "notes": "=got 1"}, "high": {"score": 0}}

    rows = list(csv.DictReader(io.StringIO(desk.call("export", "small", "--cases").out.lstrip("\ufeff"))))
    assert {(row["x"], row["case"], float(row["score"])) for row in rows} == {
        ("1", "<i>low</i>", 1), ("1", "high", 0), ("2", "<i>low</i>", 0), ("2", "high", 1)
    }  # fmt: skip
    assert len(rows) == 8 and not any(row["notes"].startswith("=") for row in rows)
    assert "got" not in desk.call("export", "small").out

    with desk.history("small") as history:
        board = render(history, ["cases"]).partition('id="contenders"')[2]
    assert board.count(">1 of 2<") == 2 and board.count(" leads") == 2
    assert "&lt;i&gt;low" in board and "<i>low" not in board
    desk.call("verify", "small", "--recompute")

    dashboard, here = Dashboard(desk), f"/runs/{summary['run']}"
    assert dashboard.page(f"{here}/cases").count(">1 of 2<") == 2
    evaluation = re.search(r'href="(evaluations/.+?)"', dashboard.page(f"{here}/cases"))[1]
    assert "=got 2" in dashboard.page(f"{here}/{evaluation}")
    assert dashboard.get(f"{here}/cases.csv").text.count("high") == 4


def test_a_later_use_of_sealed_files_is_a_second_look(desk):
    study = scored(desk)
    first = desk.run(**study)
    assert first["sealed"] == {"used": True, "second_look": False, "earlier_runs": []}
    # This is another run, but it reuses the final measurements, so nothing new is seen.
    longer = desk.run(**study | {"design": study["design"] | {"replicates": 2}})
    assert longer["run"] != first["run"] and not longer["sealed"]["second_look"]

    done = desk.call("run", desk.study(**study, seed=2, name="renamed"))
    assert f"already used by {first['run']}, so" in " ".join(done.err.split())
    assert "second look at the sealed cases" in " ".join(done.out.split())
    assert not desk.call("status", first["run"], "--json").json["sealed"]["second_look"]

    desk.call("export", "renamed", "--bundle", "-o", "run.zip")
    assert "second look" in " ".join(desk.call("verify", "run.zip").out.split())
    desk.call("import", "run.zip", "--ledger", "received.db")
    received = desk.call("status", "renamed", "--ledger", "received.db", "--json").json
    assert received["sealed"] == {"used": True, "second_look": True, "earlier_runs": [first["run"]]}

    desk.call("delete", first["run"], "--yes")
    assert desk.call("status", "renamed", "--json").json["sealed"]["earlier_runs"] == [first["run"]]
    desk.write("holdout/key.sh", "key=200")
    assert "already used" not in desk.call("check", desk.study(**study, seed=3)).err


def test_an_async_study_keeps_results_when_the_scorer_gets_longer_but_not_when_it_changes(desk):
    study = scored(desk, sealed=False) | {"design": {"kind": "async", "evaluations": 2, "sample": 2}}
    desk.run(**study)
    study["scorer"]["timeout"] = 900
    assert all(line["inherited"] for line in desk.export(desk.run(**study)["run"]))
    assert all(line["cases"] for line in desk.export("small"))
    desk.write("checks/key.sh", "key=5")
    done = desk.call("check", desk.study(**study))
    assert "the file checks/key.sh" in " ".join((done.out + done.err).split())


def test_an_evaluator_that_runs_no_program_cannot_have_one(desk):
    assert "runs none" in desk.call("check", desk.study(scorer={"command": ["x"], "inputs": []}), code=2).err


@pytest.mark.slow
def test_a_fleet_scores_in_another_kind_of_sandbox(fleet):
    image = base_image()
    fleet.worker(env={"CONTAINERS_CONF": os.environ["CONTAINERS_CONF"]})
    summary = fleet.run(**scored(fleet, isolation="podman", image=image))
    assert summary["best"]["metrics"] == {"score": 102} and summary["sealed"]["used"]
    assert fleet.run(**scored(fleet), seed=2)["sealed"]["earlier_runs"] == [summary["run"]]
    fleet.call("delete", summary["run"], "--yes")
    assert fleet.call("status", "small", "--json").json["sealed"]["second_look"]
