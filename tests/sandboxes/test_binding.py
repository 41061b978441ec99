"""What `check` and `run` say about the files that a study pins."""

import os
import subprocess

import pytest

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
SCORE = {"kind": "command", "command": ["echo", '{"score": 1}']}
SEALED = {**SCORE, "sealed": ["held"], "isolation": "bubblewrap"}
CONFIRM = {"confirm": {"top": 1, "repeats": 2}, "sample": 1, "rounds": 0}
FORECASTER = {"kind": "command", "command": ["true"]}


def said(desk, command="check", code=0, **tables):
    desk.study(**tables)
    done = desk.call(command, "study.toml", code=code)
    return done.out + done.err


def commit_pointer(desk):
    desk.write("repo/data.bin", POINTER)
    desk.write("repo/main.py", "x = 1")
    git = ["git", "-C", desk.folder / "repo", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *arguments], check=True)


@pytest.mark.parametrize(
    ("tables", "key"),
    [
        ({"evaluator": {**SCORE, "files": ["held"]}}, "[evaluator] files"),
        ({"evaluator": SEALED, "design": CONFIRM}, "[evaluator] sealed"),
        ({"forecaster": {**FORECASTER, "files": ["held"]}}, "[forecaster] files"),
    ],
)
def test_a_pinned_lfs_pointer_is_warned_of(desk, tables, key):
    desk.write("held", POINTER)
    assert f'{key}: "held" is a Git LFS pointer' in said(desk, **tables)
    desk.write("held", f"A pointer looks like this:\n{POINTER}")
    assert "LFS" not in said(desk, **tables)


def test_a_pointer_in_a_commit_is_warned_of_unless_the_real_file_replaces_it(desk):
    commit_pointer(desk)
    evaluator = {**SCORE, "git": {"repo": "repo", "commit": "HEAD"}}
    assert '[evaluator] git: "data.bin" is a Git LFS pointer' in said(desk, evaluator=evaluator)
    desk.write("data.bin", "real")
    assert "LFS" not in said(desk, evaluator={**evaluator, "files": ["data.bin"]})


def test_a_pointer_in_an_evolved_repository_is_warned_of(desk):
    commit_pointer(desk)
    study = """
        name = "evolved"
        metrics = { score = "max" }
        evolve = { repo = "repo", editable = ["main.py"] }
        proposer = { kind = "command", command = ["true"] }
        evaluator = { kind = "command", command = ["true"] }"""
    done = desk.call("check", desk.write("study.toml", study))
    assert (done.out + done.err).count('[evolve] repo: "data.bin" is a Git LFS pointer') == 1


@pytest.mark.parametrize("table", ["options", "memory", "evaluator"])
def test_a_table_that_is_a_pointer_is_refused(desk, table):
    desk.write("big.parquet", POINTER.replace("\n", "\r\n"))
    keys = {"file": "big.parquet", **({"kind": "table"} if table == "evaluator" else {})}
    assert "big.parquet: is a Git LFS pointer, not a table" in said(desk, code=2, **{table: keys})


def test_sealed_files_beside_an_unconfined_forecaster_are_warned_of(desk):
    desk.write("held", "cases")
    study, warning = {"evaluator": SEALED, "design": CONFIRM}, "] is not confined"
    for command in ("check", "run"):
        assert f"[forecaster{warning}" in said(desk, command, forecaster=FORECASTER, **study)
    assert f"[arms.own.forecaster{warning}" in said(desk, arms={"own": {"forecaster": FORECASTER}}, **study)
    assert warning not in said(desk, forecaster={**FORECASTER, "isolation": "bubblewrap"}, **study)
    assert warning not in said(desk, **study)
    assert warning not in said(desk, forecaster=FORECASTER)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([220 << 20] * 5, "the files total 1,100 MB, and pinned files are limited to 1,024 MB together"),
        ([1, (256 << 20) + 1], '"data/1" has 257 MB, and pinned files are limited to 256 MB each'),
    ],
)
def test_files_too_large_to_pin_are_refused_with_their_size(desk, sizes, message):
    for number, size in enumerate(sizes):
        os.truncate(desk.write(f"data/{number}", ""), size)
    assert message in said(desk, code=2, evaluator={**SCORE, "files": ["data"]})


@pytest.mark.parametrize(("table", "value"), [("metrics", "max"), ("arms", {})])
def test_too_many_metrics_or_arms_are_counted(desk, table, value):
    tables = {table: {f"n{number}": value for number in range(33)}}
    assert said(desk, code=2, **tables).endswith(f"[{table}] has 33 entries, but the limit is 32\n")
