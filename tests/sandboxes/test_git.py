"""Pinning a commit."""

import os
import subprocess

import pytest

from trialfleet_core.errors import BadInput


def git(repo, *arguments, stdin=None):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", repo, *settings, *arguments], input=stdin, text=True).strip()


@pytest.fixture
def repo(tmp_path):
    """One commit, and then changes that are staged and changes that are not."""
    (repo := tmp_path / "theirs").mkdir()
    git(repo, "init", "--quiet")
    (repo / "run").write_text("""#!/bin/sh\necho "{\\"score\\": $(cat link)}"\n""")
    (repo / "run").chmod(0o755)
    (repo / "né w").write_text("3")
    (repo / "train.py").write_text("def f(x): return 4")
    (repo / "link").symlink_to("né w")
    (repo / "out").symlink_to("../elsewhere")
    (repo / "loop").symlink_to("loop")
    git(repo, "add", ".")
    git(repo, "commit", "--quiet", "-m", "First")
    (repo / "né w").write_text("99")
    git(repo, "add", ".")
    (repo / "train.py").write_text("broken")
    return repo


def snapshot(repo):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in repo.rglob("*")}


@pytest.mark.parametrize("address", ["../theirs", "file://{}"])
def test_the_commit_runs_and_its_repository_is_untouched(bound, repo, address, monkeypatch):
    commit, before = git(repo, "rev-parse", "--short", "HEAD"), snapshot(repo)
    monkeypatch.setenv("GIT_DIR", os.devnull)
    evaluate = bound(["./run"], git={"repo": address.format(repo), "commit": commit})
    assert evaluate().metrics == {"score": 3}
    assert evaluate.pinning.warnings[0].endswith("loop, out")
    assert snapshot(repo) == before


def test_a_function_can_come_from_a_commit(bound, repo):
    assert bound(function="train:f", git={"repo": str(repo), "commit": "HEAD"})().metrics == {"score": 4}


def test_a_sealed_path_is_left_out_of_the_commit(bound, repo):
    keys = {"sealed": "train.py", "isolation": "bubblewrap", "tables": {"design": {"confirm": {}}}}
    evaluate = bound(["./run"], git={"repo": str(repo), "commit": "HEAD"}, write={"train.py": "x"}, **keys)
    assert b"def f(x): return 4" not in evaluate.pinning.blobs.values()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"commit": "absent"}, 'no commit, branch or tag "absent"'),
        ({"commit": "--all"}, "no commit"),
        ({"repo": "nowhere"}, "No such file"),
        ({"repo": "https://token@127.0.0.1:0/x"}, "credential helper"),
    ],
)
def test_a_wrong_repository_or_commit_is_bad_input(bound, repo, keys, message):
    with pytest.raises(BadInput, match=message):
        bound(["./run"], git={"repo": str(repo), "commit": "HEAD", **keys})


def test_a_commit_with_a_path_that_climbs_out_is_refused(bound, repo):
    tree = git(repo, "mktree", stdin=f"040000 tree {git(repo, 'rev-parse', 'HEAD^{tree}')}\t..\n")
    with pytest.raises(BadInput, match="not safe"):
        bound(["./run"], git={"repo": str(repo), "commit": git(repo, "commit-tree", "-m", "Up", tree)})
