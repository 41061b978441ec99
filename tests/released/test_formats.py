import json
import shutil
from pathlib import Path

import pytest

from trialfleet.ledger.schema import FORMAT

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def expected(request, desk):
    shutil.copytree(request.param, desk.folder, dirs_exist_ok=True)
    desk.set(ledger=f"sqlite:///{desk.folder}/ledger.db")
    return json.loads((desk.folder / "expected.json").read_text())


def test_the_current_format_is_recorded():
    assert FORMATS[-1].name == f"format-{FORMAT}"


def test_a_released_ledger_and_bundle_open_whole_and_verify(desk, expected):
    summary = expected["summary"]
    assert desk.call("status", "finished", "--json").json.items() >= summary.items()
    assert desk.export("finished") == expected["evaluations"]
    for record in ("finished", "bundle.zip"):
        desk.call("verify", record, "--head", summary["head"], "--recompute")
    desk.call("report", "finished", "-o", "report.html")


def test_a_run_that_a_release_left_unfinished_continues(desk, expected):
    paused = desk.call("status", "paused", "--json").json
    desk.write("study.toml", (desk.folder / "study.toml").read_text().replace('"evaluations" = 11', ""))
    finished = desk.call("run", "study.toml", "--json").json
    assert (paused["state"], finished["state"], finished["run"]) == ("paused", "finished", paused["run"])
    desk.call("verify", "paused", "--head", paused["head"])
