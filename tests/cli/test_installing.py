import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from support.repos import git

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "trialfleet", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "celery", "sqlalchemy", "pydantic"}
    assert all(f"  {command} " in done.stdout for command in ("init", "run", "worker", "report", "up", "mcp"))


def test_listing_finished_runs_and_a_fleet_imports_neither_numpy_nor_celery(desk, redis_server):
    best = desk.run()["best"]["metrics"]
    command = [sys.executable, "-X", "importtime", "-m", "trialfleet", "status", "--json"]
    env = desk.env | {"TRIALFLEET_BROKER": redis_server.url}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "redis" in imported and not imported & {"numpy", "celery", "alembic"}
    assert [run["best"] for run in json.loads(done.stdout)["runs"]] == [best]


def test_shell_completion_offers_commands():
    words = {"_TRIALFLEET_COMPLETE": "complete_bash", "COMP_WORDS": "trialfleet re", "COMP_CWORD": "1"}
    offered = subprocess.check_output([sys.executable, "-m", "trialfleet"], env=os.environ | words, text=True)
    assert offered.split() == ["resume", "report", "replay"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout(tmp_path, source):
    """The new environment borrows this one's libraries, but not its link to the checkout."""

    def run(*command):
        env = {name: value for name, value in os.environ.items() if not name.startswith("TRIALFLEET_")}
        env["PATH"] = f"{tmp_path}/venv/bin:{env['PATH']}"
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    if source == "wheel":
        run(
            UV,
            "build",
            "--quiet",
            "--no-build-isolation",
            "--python",
            sys.executable,
            "--wheel",
            "-o",
            "dist",
            ROOT,
        )
        [package] = (tmp_path / "dist").glob("*.whl")
    else:
        git(tmp_path, "init", "-q", "clone")
        git(ROOT, f"--git-dir={tmp_path}/clone/.git", f"--work-tree={ROOT}", "add", "-A")
        git(tmp_path / "clone", "commit", "-qm", "As it stands")
        package = f"git+file://{tmp_path}/clone"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    python = tmp_path / "venv/bin/python"
    run(UV, "pip", "install", "--quiet", "--no-build-isolation", "--no-deps", "--python", python, package)
    assert run(python, "-c", "import trialfleet; print(trialfleet.__file__)").startswith(str(packages))
    run(tmp_path / "venv/bin/trialfleet", "init")
    if source == "git":  # installing from git builds the wheel that the other case runs
        return
    study = tmp_path / "study.toml"
    study.write_text(study.read_text().replace("evaluations = ", "evaluations = 14 # "))
    summary = json.loads(run(tmp_path / "venv/bin/trialfleet", "run", "study.toml", "--json"))
    assert summary["state"] == "finished" and summary["best"]["metrics"]["bytes"] > 0
    run(tmp_path / "venv/bin/trialfleet", "report", summary["run"], "-o", "report.html")
