import json
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.desk import scored_with_later_cost
from support.repos import by_turn, candidates, evolving
from trialfleet.audit.bundle import archive, read_bundle
from trialfleet.ledger.schema import payloads
from trialfleet_core.digests import digest
from trialfleet_core.errors import Corrupt


def members(path):
    with ZipFile(path) as bundle:
        return {name: bundle.read(name) for name in bundle.namelist()}


def pack(path, contents, compression=ZIP_DEFLATED):
    with ZipFile(path, "w", compression) as bundle, warnings.catch_warnings(action="ignore"):
        for name, body in contents.items() if isinstance(contents, dict) else contents:
            bundle.writestr(name, body)
    return path


def independently(path):
    command = [sys.executable, Path(__file__).with_name("verifier.py"), path]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_bundle_verifies_with_no_ledger_and_holds_the_whole_run(audited, desk):
    source, summary = audited
    checked = desk.call("verify", source.folder / "run.zip", "--head", summary["head"], "--recompute")
    assert "2 samples, 12 allocations and the verdict" in checked.out and not list(desk.folder.iterdir())
    assert checked.out == source.call("verify", "small", "--recompute").out
    with read_bundle(source.folder / "run.zip") as history:
        assert history.summary() == summary
    source.call("export", "small", "--bundle", "-o", desk.folder / "again.zip")
    assert (desk.folder / "again.zip").read_bytes() == (source.folder / "run.zip").read_bytes()


def test_a_verifier_written_from_the_docs_agrees(audited, tmp_path):
    desk, summary = audited
    done = independently(desk.folder / "run.zip")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["head"], found["result_digest"]) == (summary["head"], summary["result_digest"])
    with desk.history("small") as history:
        ours = next(one.forecast for one in history.forecasts() if one.position.arm == "memory")
    expected = [list(pair) for pair in zip(ours.success.tolist(), ours.quantiles.tolist(), strict=True)]
    assert any(all(row in whole for row in expected) for whole in found["forecasts"])
    assert np.ptp(ours.quantiles[:, 0, 1]) > 0
    edited = members(desk.folder / "run.zip")
    edited["results.jsonl"] = edited["results.jsonl"].replace(b'\\"score\\":', b'\\"score\\": ', 1)
    assert "AssertionError: result" in independently(pack(tmp_path / "edited.zip", edited)).stderr


def test_a_verifier_written_from_the_docs_agrees_on_an_async_run(desk):
    """The second run inherits outcomes that lack a metric, and ends with picks that were never measured."""
    study = {
        "options": {"grid": {"x": list(range(60)), "y": [0]}},
        "evaluator": desk.program(scored_with_later_cost("x % 7", "x")),
    }
    design = {"kind": "async", "sample": 4, "controls": 12}
    desk.run(**study, design=design | {"evaluations": 14, "parallel": 3})
    desk.write("costs", "")
    summary = desk.run(
        **study,
        metrics={"score": "max", "cost": "min"},
        design=design | {"patience": 7, "parallel": 1, "confirm": {"top": 1, "repeats": 2}},
    )
    with desk.history("small") as history:
        assert any(one.outcome is None for one in history.picks)
        assert not history.picks[0].outcome.is_complete(history.plan.metrics)
    desk.call("export", "small", "--bundle", "-o", "run.zip")
    done = independently(desk.folder / "run.zip")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["head"], found["result_digest"]) == (summary["head"], summary["result_digest"])


def test_an_evolved_repository_is_bundled_and_derived_again(desk):
    agent = by_turn("save(value=2)", "write('README')")
    desk.run(code=3, **evolving(desk, agent, "process", design={"rounds": 2}))
    desk.call("approve", "small", candidates(desk, "small")[0]["candidate"])
    summary = desk.call("run", "study.toml", "--json").json
    desk.call("export", "small", "--bundle", "-o", "run.zip")
    assert "and the verdict" in desk.call("verify", "run.zip", "--recompute").out
    done = independently(desk.folder / "run.zip")
    assert summary["result_digest"] in done.stdout, done.stderr


def swap(name, old, new):
    def edit(contents):
        assert old in contents[name]
        contents[name] = contents[name].replace(old, new, 1)

    return edit


def without_last_receipt(contents):
    contents["receipts.jsonl"] = b"".join(contents["receipts.jsonl"].splitlines(keepends=True)[:-1])


@pytest.mark.parametrize(
    ("edit", "code", "message"),
    [
        (swap("receipts.jsonl", b'"epoch":1', b'"epoch":2'), 1, "receipt 1 (sample, replicate 0, round 0)"),
        (swap("receipts.jsonl", b'"seq":2', b'"seq":"2"'), 1, "line 3 of receipts.jsonl"),
        (swap("receipts.jsonl", b'"seq":2', b'"seq":2,"approved":true'), 1, "line 3 of receipts.jsonl"),
        (swap("receipts.jsonl", b'"epoch":1', b'"epoch":1' + b"0" * 30), 1, "has been edited"),
        (swap("results.jsonl", b'\\"ok\\"', b'\\"failed\\"'), 1, "has been edited"),
        (swap("attempts.jsonl", b'"after_seq":', b'"after_seq":-'), 1, ") picked it"),
        (swap("bundle.json", b'"small-', b'"other-'), 1, "is labelled other-"),
        (swap("bundle.json", b'"format":1', b'"format":2'), 2, "upgrade trialfleet"),
        (swap("bundle.json", b"{", b"[" * 100_000), 1, "wrong form"),
        (without_last_receipt, 1, "later receipts are missing"),
        (lambda contents: contents.pop("attempts.jsonl"), 1, "lacks attempts.jsonl"),
        (lambda contents: contents.popitem(), 1, "is missing"),
        (lambda contents: contents.update({contents.popitem()[0]: b"{}"}), 1, "has been edited"),
        (lambda contents: contents.update({"payloads/big": bytes(3 * 2**20)}), 2, "2 MB if compressed"),
    ],
)
def test_an_edited_bundle_is_refused_with_the_place(edit, code, message, audited, desk):
    edit(contents := members(audited[0].folder / "run.zip"))
    error = desk.call("verify", pack(desk.folder / "run.zip", contents).name, code=code).err
    assert error.startswith("error: run.zip: ") and message in error


def test_a_file_that_is_no_whole_bundle_is_refused(audited, desk):
    whole, path = audited[0].folder / "run.zip", desk.folder / "run.zip"
    assert "no such file" in desk.call("verify", "run.zip", code=2).err
    for data in (b"", b"name = 'study'", whole.read_bytes()[:-30], whole.read_bytes()[:20_000]):
        path.write_bytes(data)
        assert "damaged or cut short" in desk.call("verify", path, code=1).err
    twice = [("results.jsonl", b""), *members(whole).items()]
    assert "same name" in desk.call("verify", pack(path, twice), code=1).err
    assert "neither stored nor" in desk.call("verify", pack(path, members(whole), ZIP_BZIP2), code=1).err
    assert "was cut or rewritten" in desk.call("verify", whole, "--head", "0" * 64, code=1).err


@settings(max_examples=25)
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_damaged_byte_is_reported_or_changes_nothing_that_is_read(audited, where, bits):
    desk, summary = audited
    data = bytearray((desk.folder / "run.zip").read_bytes())
    data[int(where * len(data))] ^= bits
    (desk.folder / "damaged.zip").write_bytes(data)
    done = desk.call("verify", "damaged.zip", code=None)
    assert done.err.startswith("error: damaged.zip: ") if done.code else summary["head"] in done.out


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_DIRECTORY_BYTES"])
def test_a_bundle_past_a_limit_is_neither_read_nor_written(limit, audited, monkeypatch, tmp_path):
    desk = audited[0]
    monkeypatch.setattr(archive, limit, 1000)
    assert "is limited to" in desk.call("verify", "run.zip", code=2).err
    assert "is limited to" in desk.call("export", "small", "--bundle", "-o", tmp_path / "big.zip", code=2).err
    assert not list(tmp_path.iterdir())


def test_a_member_that_understates_its_size_is_not_unpacked(desk):
    with ZipFile(desk.folder / "run.zip", "w", ZIP_DEFLATED, compresslevel=1) as bundle:
        bundle.writestr("bundle.json", bytes(30 * 2**20))
        bundle.getinfo("bundle.json").file_size = 100
    tracemalloc.start()
    try:
        with pytest.raises(Corrupt, match="cannot be unpacked"), read_bundle(desk.folder / "run.zip"):
            pass
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_large_members_are_stored_so_that_the_bundle_can_be_read(audited, monkeypatch, tmp_path):
    monkeypatch.setattr(archive, "MAX_INFLATED_BYTES", 1000)
    audited[0].call("export", "small", "--bundle", "-o", tmp_path / "run.zip")
    audited[0].call("verify", tmp_path / "run.zip")


def test_sealed_files_are_in_a_bundle_by_digest_only(desk):
    secret = desk.write("holdout.txt", "the sealed answers").read_bytes()
    command = ["sh", "-c", 'cat holdout.txt; echo; echo "{\\"score\\": 1}"']
    desk.run(
        evaluator={"kind": "command", "command": command, "sealed": "holdout.txt", "isolation": "bubblewrap"},
        design={"sample": 1, "rounds": 0, "confirm": {"top": 1, "repeats": 2}},
    )
    desk.call("export", "small", "--bundle", "-o", "run.zip")
    everything = b"".join(members(desk.folder / "run.zip").values())
    assert secret not in everything and digest(secret).encode() in everything
    assert "1 sealed file by digest only" in desk.call("verify", "run.zip", "--recompute").out


def test_an_unfinished_run_is_bundled_as_such_and_a_damaged_one_is_not(desk):
    desk.run(code=3, budget={"evaluations": 7})
    assert "needs a file" in desk.call("export", "small", "--bundle", code=2).err
    assert "folder that exists" in desk.call("export", "small", "--bundle", "-o", "a/b.zip", code=2).err
    desk.call("export", "small", "--bundle", "-o", "run.zip")
    checked = desk.call("verify", "run.zip", "--recompute").out
    assert "The run is unfinished" in checked and "1 sample, 3 allocations." in checked
    with desk.history("small") as history, history.source.db.writing() as connection:
        connection.execute(payloads.delete().where(payloads.c.digest == history.plan.space))
    assert "is missing" in desk.call("export", "small", "--bundle", "-o", "run.zip", code=1).err
    desk.call("verify", "run.zip")
