import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from support.repos import git

CIRCLES = Path(__file__).parents[2] / "examples" / "circles"
START = json.loads((CIRCLES / "circles.json").read_text())


def checked(folder, text):
    (folder / "circles.json").write_text(text)
    command = [sys.executable, "-S", CIRCLES / "checks" / "check.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_search_improves_its_start_and_the_branch_holds_a_true_packing(desk, example, tmp_path):
    example("circles", lambda study: study["design"].update(rounds=1, batch=2))
    summary = desk.call("run", "study.toml", "--json").json
    best = summary["best"]
    assert 2.58 < best["metrics"]["sum_of_radii"] < 2.636 and best["versus_baseline"]["better"]
    assert "has 1 keep" in desk.call("branch", summary["run"]).out
    packing = git(desk.folder, "show", f"trialfleet/{summary['run']}:circles.json")
    assert json.loads(checked(tmp_path, packing).stdout) == best["metrics"]


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ([], "must be 26"),
        ([[0.2, 0.2, 0.04], [0.4, 0.4, 0.04]], "must be 26"),
        ([[math.nan, 0.2, 0.04]], "finite"),
        ([[0.2, 0.2, math.nan]], "finite"),
        ([[0.2, 0.2, math.inf]], "finite"),
        ([[0.2, 0.2, 10**400]], "finite"),
        ([[0.2, 0.2, "0.04"]], "finite"),
        ([[0.2, 0.2]], "finite"),
        ([[0.2, 0.2, -0.04]], "positive"),
        ([[0.2, 0.001, 0.002]], "leaves the square"),
        ([[0.2, 0.2, math.hypot(0.1, 0.1) - 0.0999 + 1e-15]], "overlap"),
        ([START[0]], "overlap"),
    ],
)
def test_the_checker_gives_no_score_to_a_false_packing(tmp_path, last, words):
    done = checked(tmp_path, json.dumps(START[:-1] + last))
    assert (done.returncode, done.stdout) == (1, "") and words in done.stderr


def test_the_checker_runs_nothing_of_the_candidate(tmp_path):
    done = checked(tmp_path, "print('{\"sum_of_radii\": 9}')")
    assert (done.returncode, done.stdout) == (1, "") and "not JSON" in done.stderr
