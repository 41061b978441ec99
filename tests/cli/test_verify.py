import shutil
import sqlite3
from contextlib import closing

import pytest

from support.desk import Desk
from trialfleet_core.protocol import jobs, machine
from trialfleet_core.protocol.lane import Lane

LEDGER = ".trialfleet/ledger.db"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("recorded"))
    evaluator = desk.program('print("log", x, y); print(json.dumps({"score": x}))')
    return desk.folder, desk.run(evaluator=evaluator, design={"sample": 2, "batch": 1, "rounds": 1})


@pytest.fixture
def tamper(desk, recorded):
    def tamper(script, *flags):
        shutil.copytree(recorded[0] / ".trialfleet", desk.folder / ".trialfleet", dirs_exist_ok=True)
        with closing(sqlite3.connect(desk.folder / LEDGER)) as connection:
            connection.executescript(script)
        return desk.call("verify", recorded[1]["run"], *flags, code=None)

    return tamper


def values(recorded, query):
    with closing(sqlite3.connect(recorded[0] / LEDGER)) as connection:
        return [row[0] for row in connection.execute(query)]


SWAP = "UPDATE receipts SET seq = 99 WHERE seq = 3; UPDATE receipts SET seq = 3 WHERE seq = 4;"


@pytest.mark.parametrize(
    ("script", "place"),
    [
        *((f"UPDATE receipts SET {column} = 7 WHERE seq = 3", "receipt 3") for column in (
            "prev", "phase", "replicate", "round", "input", "output", "epoch", "at", "hash"
        )),
        ("DELETE FROM receipts WHERE seq = 3", "receipt 3 is missing"),
        ("UPDATE receipts SET epoch = 9007199254740999 WHERE seq = 3", "receipt 3"),
        ("DELETE FROM receipts", "receipt 0 is missing"),
        (SWAP + "UPDATE receipts SET seq = 4 WHERE seq = 99", "receipt 3"),
        ("DELETE FROM receipts WHERE seq > 4", "ends at receipt 4"),
        ("UPDATE results SET source = 'other'", "receipt 2"),
        ("UPDATE attempts SET after_seq = 0 WHERE phase = 'evaluate'", ") picked it"),
        ("INSERT INTO results SELECT run, 'x', body, digest, 1, NULL, 0, 0, 0 FROM results LIMIT 1",
         "task x"),
    ],
)  # fmt: skip
def test_an_edit_of_the_chain_is_found_and_placed(tamper, script, place):
    done = tamper(script)
    assert done.code == 1 and place in done.err


@pytest.mark.parametrize(("table", "column"), [("payloads", "digest"), ("results", "key")])
@pytest.mark.parametrize("edit", ["DELETE FROM {}", "UPDATE {} SET body = CAST(body AS TEXT) || ' '"])
def test_every_payload_and_result_is_bound(tamper, recorded, table, column, edit):
    names = values(recorded, f"SELECT {column} FROM {table}")
    assert len(names) > 10
    for name in names:
        done = tamper(f"{edit.format(table)} WHERE {column} = '{name}'")
        assert done.code == 1 and name in done.err and "receipt" in done.err


def test_a_cut_tail_is_exposed_by_a_kept_head(tamper, recorded):
    cut = """
        DELETE FROM receipts WHERE seq > 2;
        DELETE FROM results WHERE after_seq > 1;
        UPDATE runs SET state = 'paused', head = (SELECT hash FROM receipts WHERE seq = 2);
    """
    assert tamper(cut).code == 0
    done = tamper(cut, "--head", recorded[1]["head"])
    assert done.code == 1 and "cut or rewritten" in done.err
    assert tamper("", "--head", recorded[1]["head"].upper()).code == 0


def test_a_coordinator_that_sends_before_committing_picks_is_caught(desk, monkeypatch):
    take = machine.Protocol.take

    def hasty(protocol):
        due = take(protocol)
        if any(entry.phase == "sample" for entry in due.entries):
            protocol.committed()
        return due

    monkeypatch.setattr(machine.Protocol, "take", hasty)
    desk.run(design={"rounds": 0})
    assert "was sent, in attempt 1, before receipt 1" in desk.call("verify", "small", code=1).err


def test_a_coordinator_that_measures_what_it_did_not_pick_is_caught(desk, monkeypatch):
    commit = Lane.commit

    def forgetful(lane, phase, round, output, *rest):
        return commit(lane, phase, round, {**output, "picks": []} if phase == "allocate" else output, *rest)

    monkeypatch.setattr(Lane, "commit", forgetful)
    desk.run()
    assert "no earlier receipt picks" in desk.call("verify", "small", code=1).err


def test_a_coordinator_that_skips_a_phase_is_caught(desk, monkeypatch):
    commit = Lane.commit
    monkeypatch.setattr(
        Lane, "commit", lambda lane, phase, *rest: commit(lane, phase.replace("forecast", "x"), *rest)
    )
    desk.run()
    assert "(allocate, replicate 0, round 1) is out of order" in desk.call("verify", "small", code=1).err


def test_a_coordinator_that_unseals_early_is_caught(desk, monkeypatch):
    monkeypatch.setattr(jobs, "_unsealed", lambda plugin: plugin)
    desk.write("holdout.txt", "cases")
    evaluator = {"kind": "command", "command": ["echo", '{"score": 1}'], "isolation": "bubblewrap"}
    design = {"sample": 1, "rounds": 0, "confirm": {"top": 1, "repeats": 2}}
    desk.run(evaluator={**evaluator, "sealed": ["holdout.txt"]}, design=design)
    assert "carries sealed files before the winner was chosen" in desk.call("verify", "small", code=1).err
