"""Programs, plug-ins and study files that were written for a release keep working."""

import json
import shutil
import subprocess
import sys

import pytest

from released.recordings import HERE, unpack
from support.desk import Desk


@pytest.mark.parametrize("client", sorted(path.name for path in HERE.glob("client-*")))
def test_a_client_of_the_whole_public_interface_passes_its_own_tests(client, tmp_path, redis_server):
    shutil.copytree(HERE / client, folder := tmp_path / "client")
    desk = Desk(folder, broker=redis_server.url)
    desk.env["PYTHONPATH"] = str(folder)
    env = {name: value for name, value in desk.env.items() if not name.startswith(("TRIALFLEET_", "PYTEST_"))}
    env |= {"CLIENT_BROKER": redis_server.url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest_command = [sys.executable, "-m", "pytest", "client.py", "-q", "--tb=short", "--basetemp=work"]
    try:
        desk.worker(slots=1)
        done = subprocess.run(pytest_command, cwd=folder, env=env, capture_output=True, text=True)
    finally:
        desk.close()
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("release", sorted(path.name for path in HERE.glob("release-*")))
def test_studies_with_every_key_find_the_runs_that_a_release_submitted(desk, release):
    unpack(HERE / release / "keys-folder.zip", desk.folder)
    runs = json.loads((HERE / release / "keys.json").read_text())
    assert runs and {study: desk.call("submit", study).out.strip() for study in runs} == runs
    assert len(desk.call("status", "--json").json["runs"]) == len(runs)
    for run in runs.values():
        desk.call("verify", run, "--recompute")
