import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import trialfleet
from support.servers import free_port
from trialfleet.ledger import schema


def test_32_processes_and_a_reader_open_a_new_ledger_at_once(ledger_url):
    crowd = [sys.executable, Path(__file__).with_name("crowd.py"), ledger_url]
    done = subprocess.run(crowd, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    assert len(uuids := done.stdout.split()) == 33 and len(set(uuids)) == 1


def test_the_migrations_give_the_tables_that_the_code_declares(ledger):
    with ledger.db.engine.connect() as connection:
        context, found = MigrationContext.configure(connection), sa.inspect(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.FORMAT
        for name, table in schema.metadata.tables.items():
            assert found.get_pk_constraint(name)["constrained_columns"] == table.primary_key.columns.keys()


def test_a_ledger_from_a_newer_release_is_refused_by_name(desk, ledger, ledger_url):
    ledger.db.write(lambda c: c.execute(sa.text("UPDATE alembic_version SET version_num = '9999'")))
    for command in (["status"], ["submit", desk.study()]):
        error = desk.call(*command, "--ledger", ledger_url, code=2).err
        assert "format 9999, from a newer release" in error and "upgrade trialfleet" in error
    assert ledger.runs() == []


def test_a_reader_does_not_wait_for_a_writer(desk, ledger, ledger_url, run):
    with ledger.db.writing() as connection:
        connection.execute(sa.update(schema.runs).values(state="paused"))
        assert desk.call("status", run, "--json", "--ledger", ledger_url).json["state"] == "queued"


@pytest.mark.parametrize("table", [None, "customers", "alembic_version"])
def test_a_file_that_is_not_a_ledger_is_refused_and_left_as_it_was(desk, table):
    path = desk.folder / "other.db"
    if table is None:
        path.write_text("x,y,score\n" * 100)
    else:
        with closing(sqlite3.connect(path)) as other:
            other.execute(f"CREATE TABLE {table} AS SELECT 'v3' AS version_num")
    before = path.read_bytes()
    for command in (["status"], ["run", desk.study()]):
        error = desk.call(*command, "--ledger", f"sqlite:///{path}", code=2).err
        assert "other.db is not a ledger" in error
    assert path.read_bytes() == before


def test_a_database_whose_tables_clash_with_ours_is_refused(desk, postgres):
    with psycopg.connect(url := postgres.new_database()) as other:
        other.execute("CREATE TABLE runs (miles integer)")
    assert (
        'is not a ledger: it has another program\'s table "runs"'
        in desk.call("status", "--ledger", url, code=2).err
    )


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", 1),
        ("postgresql://me@127.0.0.1:{port}/db?password=hunter2", 1),
        ("postgresql://me:hunter2@hunter2@127.0.0.1:{port}/db", 2),
        ("mysql://me:hunter2@127.0.0.1:{port}/db", 2),
    ],
)
def test_a_ledger_that_cannot_be_used_is_named_without_its_password(desk, url, code):
    error = desk.call("status", "--ledger", url.format(port=free_port()), code=code).err
    assert "***" in error and "hunter2" not in error


@pytest.mark.parametrize("path", ["ledger.db", "new folder/50%20?#.db", "./a:b.db", "~/home.db"])
def test_a_plain_path_names_a_sqlite_ledger_in_the_flag_the_variable_and_the_api(desk, path, monkeypatch):
    desk.env["HOME"] = str(desk.folder)
    run = desk.call("submit", desk.study(), "--ledger", path).out.strip()
    assert (desk.folder / path.removeprefix("~/")).is_file()
    desk.set(ledger=path)
    assert desk.call("status", "small", "--json").json["run"] == run
    monkeypatch.setenv("HOME", str(desk.folder))
    monkeypatch.chdir(desk.folder)
    opened = [trialfleet.open_run("small", ledger=given) for given in (path, Path(path))]
    monkeypatch.chdir("/")
    assert [(one.id, one.state) for one in opened] == [(run, "queued")] * 2


@pytest.mark.parametrize(
    "location", ["", ".", ":memory:", "postgresql:/db", "me:hunter2@host/db", "host=db password=hunter2"]
)
def test_a_folder_or_a_mistyped_url_is_not_taken_for_a_files_name(desk, location):
    study = desk.study()
    before = set(desk.folder.iterdir())
    error = desk.call("submit", study, "--ledger", location, code=2).err
    assert "ledger.db" in error and "hunter2" not in error
    assert set(desk.folder.iterdir()) == before
