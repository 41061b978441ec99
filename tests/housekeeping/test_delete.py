import os
import threading

import pytest
import sqlalchemy as sa

from support.servers import wait_for
from support.trainings import ASYNC, files_of, stored, training
from trialfleet.ledger import deletion, schema
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet.results.deleting import delete_runs
from trialfleet.scheduler import running
from trialfleet_core.errors import BadInput, Unreachable
from trialfleet_workers.artifacts.store import Store


def rows(desk):
    with Ledger(desk.env["TRIALFLEET_LEDGER"]) as ledger:
        tables = (table for table in schema.metadata.sorted_tables if table.name != "meta")
        return {t.name: ledger.db.read(sa.select(sa.func.count()).select_from(t))[0][0] for t in tables}


def test_deleting_keeps_what_another_run_inherited_and_then_leaves_nothing(desk, postgres):
    desk.set(ledger=postgres.new_database())
    tables = training(desk, artifacts={"store": "models"})
    first = desk.run(**tables)
    tables |= {"options": {"grid": {"x": [1, 2, 3, 4, 5]}}, "design": ASYNC | {"evaluations": 5}}
    second, lines = desk.run(**tables), desk.export("small")
    assert "add --yes" in desk.call("delete", first["run"], code=2).err

    desk.call("delete", first["run"], "--yes")
    [left] = desk.call("status", "--json").json["runs"]
    assert (left["run"], left["artifact_bytes"]) == (second["run"], 5 * 13)
    assert "10 files" in desk.call("verify", "small", "--recompute").out
    assert desk.export("small") == lines and desk.run(**tables)["run"] == second["run"]
    assert "which has been deleted" in desk.call("logs", "small").out
    assert stored(desk.folder / "models") == files_of(1, 2, 3, 4, 5)

    desk.call("delete", "small", "--yes")
    assert not any(rows(desk).values()) and stored(desk.folder / "models") == []


def test_runs_that_reused_or_remember_a_deleted_run_go_on(desk):
    tables = training(desk, design={"sample": 2, "batch": 1, "rounds": 0})
    first = desk.run(**tables)
    longer = desk.run(**tables | {"design": {"sample": 2, "batch": 1, "rounds": 1, "arms": ["memory"]}})
    remembering = {"name": "other", "memory": {"runs": [first["run"]]}, **tables, "design": ASYNC}
    other, logs = desk.run(**remembering), desk.call("logs", longer["run"]).out
    assert longer["evaluations_reused"] == 2

    desk.call("delete", first["run"], "--yes")
    for run in (longer, other):
        desk.call("verify", run["run"], "--recompute")
        desk.call("export", run["run"], "--bundle", "--artifacts", "-o", "run.zip")
    assert desk.call("logs", longer["run"]).out == logs
    assert desk.run(**remembering)["run"] == other["run"]


def test_the_file_shrinks_and_status_gives_date_best_and_size(desk):
    (desk.folder / "data.bin").write_bytes(os.urandom(2_000_000))
    desk.run(**training(desk, levels=2, evaluator={"files": ["train.sh", "data.bin"]}))
    [run], ledger = desk.call("status", "--json").json["runs"], desk.folder / ".trialfleet/ledger.db"
    assert run["best"] == {"score": 2} and run["artifact_bytes"] == 26
    assert 2_000_000 < run["bytes"] < ledger.stat().st_size
    with Ledger(str(ledger)) as old:  # as an earlier format leaves it
        old.db.write(lambda connection: connection.execute(sa.update(schema.runs).values(bytes=None)))
    assert all(text in desk.call("status").out for text in ("date", "score = 2", "2.0 MB"))

    assert "Freed 2.0 MB in the ledger" in desk.call("delete", "small", "--yes").out
    assert sum(path.stat().st_size for path in ledger.parent.glob("ledger.db*")) < 200_000


def test_an_active_run_is_refused_and_an_error_deletes_nothing(desk, monkeypatch):
    done = desk.run(**training(desk, levels=1))["run"]
    queued = desk.call("submit", desk.study(name="queued")).out.strip()
    before = rows(desk)
    assert f"trialfleet cancel {queued}" in desk.call("delete", done, queued, "--yes", code=2).err
    with Ledger(desk.env["TRIALFLEET_LEDGER"]) as ledger:
        with pytest.raises(BadInput, match="is queued"):  # as if it had been resumed after the first check
            deletion.delete_rows(ledger, [ledger.run(queued)], {})
        monkeypatch.setattr(deletion, "mark_removed", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            delete_runs(ledger, [ledger.run(done)])
    assert rows(desk) == before
    desk.call("verify", done)


def test_files_that_could_not_be_removed_go_with_the_next_delete(desk, monkeypatch):
    desk.run(**training(desk, levels=1))
    desk.run(name="other", design={"sample": 1, "rounds": 0})

    def refuse(*_):
        raise Unreachable("the store is away")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "remove", refuse)
        assert "the store is away" in desk.call("delete", "small", "--yes").err
    desk.call("delete", "other", "--yes")
    assert stored(desk.folder / ".trialfleet/artifacts") == []


def test_an_active_run_keeps_the_payloads_that_no_receipt_names_yet(desk):
    """The two runs have the same job, which the second has sent and not yet finished when the first goes."""
    tables = {"evaluator": desk.program(), "design": {"sample": 1, "rounds": 0}}
    desk.run(**tables)
    desk.shut_gate(after=1)
    with Ledger(desk.env["TRIALFLEET_LEDGER"]) as ledger:
        run = running.submit(ledger, plan_file(desk.folder / desk.study(name="other", **tables))).id
        with running.fleet(ledger, None, 1, run) as broker:
            (driver := threading.Thread(target=running.drive, args=(ledger, broker, run, 10))).start()
            wait_for(lambda: len(desk.starts()) == 2)
            delete_runs(ledger, [ledger.run("small")])
            desk.open_gate()
            driver.join()
    assert desk.row("other").state == "finished" and len(desk.starts()) == 2
    desk.call("verify", "other")


def test_a_study_that_is_run_again_uses_no_attempt_number_of_the_deleted_run(desk):
    numbers = []
    for _ in range(2):
        desk.run(design={"sample": 2, "rounds": 0})
        with desk.history("small") as history:
            numbers += [attempt.number for attempt in history.attempts]
        desk.call("delete", "small", "--yes")
    assert numbers == sorted(set(numbers))
