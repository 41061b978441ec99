"""The ledger in `format-0001` holds two runs of a table: one finished, and one paused at its budget."""

import json
import shutil
from pathlib import Path

import pytest

from released.recordings import assert_kept

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def expected(request, desk):
    shutil.copytree(request.param, desk.folder, dirs_exist_ok=True)
    desk.set(ledger=f"sqlite:///{desk.folder}/ledger.db")
    return json.loads((desk.folder / "expected.json").read_text())


def test_a_released_ledger_and_bundle_open_whole_and_verify(desk, expected):
    summary = expected["summary"]
    assert_kept(desk.call("status", "finished", "--json").json, summary)
    assert_kept(desk.export("finished"), expected["evaluations"])
    for record in ("finished", "bundle.zip"):
        desk.call("verify", record, "--head", summary["head"], "--recompute")
    desk.call("report", "finished", "-o", "report.html")


def test_a_run_that_a_release_left_unfinished_continues(desk, expected):
    paused = desk.call("status", "paused", "--json").json
    desk.write("study.toml", (desk.folder / "study.toml").read_text().replace('"evaluations" = 11', ""))
    finished = desk.call("run", "study.toml", "--json").json
    assert (paused["state"], finished["state"], finished["run"]) == ("paused", "finished", paused["run"])
    desk.call("verify", "paused", "--head", paused["head"])
