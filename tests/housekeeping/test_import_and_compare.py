import json
import zipfile

import pytest

from support.desk import Desk
from trialfleet.scheduler import running

ASYNC = {"kind": "async", "evaluations": 6, "sample": 3, "parallel": 1}


@pytest.fixture
def colleague(tmp_path):
    return Desk(tmp_path / "colleague")


def bundle_of(desk, name="run.zip"):
    desk.call("export", "small", "--bundle", "-o", name)
    return desk.folder / name


def test_an_imported_run_reads_as_it_did_where_it_was_made(desk, colleague, postgres):
    colleague.set(ledger=postgres.new_database())
    summary, bundle = desk.run(design=ASYNC), bundle_of(desk)
    assert "is not in the chain" in colleague.call("import", bundle, "--head", "0" * 64, code=1).err
    assert "finished with 6 evaluations" in colleague.call("import", bundle, "--head", summary["head"]).out
    assert "already has all" in colleague.call("import", bundle).out
    assert colleague.call("status", "small", "--json").json == summary
    assert colleague.export("small") == desk.export("small")
    assert bundle_of(colleague).read_bytes() == bundle.read_bytes()
    colleague.call("verify", "small", "--recompute")


def test_an_unfinished_import_runs_only_once_its_study_is_submitted(desk, colleague):
    tables = {"design": ASYNC, "evaluator": desk.program()}
    desk.run(code=3, budget={"evaluations": 1}, **tables)
    colleague.call("import", bundle_of(desk))
    desk.run(code=3, budget={"evaluations": 2}, **tables)
    assert "paused with 2 evaluations" in colleague.call("import", bundle_of(desk)).out

    for command in ("resume", "finish"):
        assert "run its study file" in colleague.call(command, "small", code=2).err
    with colleague.history("small") as history, running.fleet(history.ledger, None, 1) as broker:
        history.ledger.ask(history.row.id, "resume", {})
        row = running.drive(history.ledger, broker, history.row.id, 10)
    assert row.state == "paused" and "run its study file" in row.reason and len(desk.starts()) == 2

    colleague.program()
    assert colleague.run(**tables)["run"] == row.id and len(desk.starts()) == 6


def test_an_import_neither_replaces_nor_displaces_the_user_s_own_run(desk, colleague):
    own = colleague.run(design=ASYNC)
    desk.run(design=ASYNC)
    assert "with another record" in colleague.call("import", bundle_of(desk), code=2).err
    desk.run(design=ASYNC, seed=2)
    colleague.call("import", bundle_of(desk))
    assert colleague.call("status", "small", "--json").json == own


DAMAGE = [
    ("results.jsonl", lambda line: line | {"body": line["body"].replace("ok", "failed")}),
    ("attempts.jsonl", lambda line: line | {"sent_at": "soon"}),
    ("attempts.jsonl", lambda line: line | {"number": 1}),
    ("bundle.json", lambda line: line | {"run": "../" + line["run"]}),
]


def test_a_damaged_bundle_is_refused_and_leaves_no_ledger(desk, colleague):
    desk.run(design=ASYNC)
    bundle = bundle_of(desk)
    for member, change in DAMAGE:
        with zipfile.ZipFile(bundle) as good, zipfile.ZipFile(desk.folder / "bad.zip", "w") as bad:
            for name in good.namelist():
                lines = good.read(name).splitlines()
                changed = name == member and "\n".join(json.dumps(change(json.loads(one))) for one in lines)
                bad.writestr(name, changed or good.read(name))
        assert "bad.zip" in colleague.call("import", desk.folder / "bad.zip", code=1).err
        assert not list(colleague.folder.iterdir())


def test_compare_shows_runs_side_by_side_and_what_differs(desk):
    first = desk.run(design=ASYNC)
    assert "name a second run" in desk.call("compare", "small", code=2).err
    second = desk.run(design=ASYNC | {"evaluations": 30})
    table = {line[:14].strip(): line for line in desk.call("compare", "small").out.splitlines()}
    assert table["evaluations"].split()[1:] == ["6", "30"] and table["inherited"].split()[1:] == ["6"]

    compared = desk.call("compare", second["run"], first["run"], "--json").json
    assert [run["best"] for run in compared["runs"]] == [second["best"], first["best"]] != [first["best"]] * 2
    assert [run["best_after_common"] for run in compared["runs"]] == [first["best"]["metrics"]] * 2
    assert compared["runs"][1]["differences"] == "design.evaluations (30 to 6)"


def test_the_command_that_import_suggests_opens_the_run(desk, colleague):
    desk.run(design=ASYNC)
    said = colleague.call("import", bundle_of(desk), "--ledger", "received.db").out
    colleague.call(*said.partition("Next: trialfleet ")[2].split())
