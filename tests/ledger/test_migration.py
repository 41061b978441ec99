"""Migrating a ledger of format 0001, which has neither `last_run_at` nor `progress`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from support.servers import wait_for
from trialfleet.ledger import schema
from trialfleet.ledger.fence import FencedWriter
from trialfleet.ledger.records import LedgerWrite
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler import running
from trialfleet_core.errors import Unreachable


def execute(ledger, *statements):
    ledger.db.write(lambda connection: [connection.execute(sa.text(one)) for one in statements])


def make_format_1(ledger):
    """Remove each table and column that has a `since` in its `info`."""
    drops = ["DROP INDEX ix_results_arrival"]
    for table in schema.metadata.tables.values():
        added = (f"ALTER TABLE {table.name} DROP COLUMN {c.name}" for c in table.c if "since" in c.info)
        drops += [f"DROP TABLE {table.name}"] if "since" in table.info else added
    execute(ledger, *drops, "UPDATE alembic_version SET version_num = '0001'")


def test_a_migrated_run_is_whole_and_takes_progress(ledger, ledger_url, run):
    before = vars(ledger.run(run))
    make_format_1(ledger)
    with Ledger(ledger_url, create=False) as migrated:
        assert vars(migrated.run(run)) == before | {"last_run_at": None, "bytes": None}
        FencedWriter.take(migrated, run, "me", "here", 60).write(
            LedgerWrite(run={"progress": {"round": 2}}), 0
        )
        assert migrated.run(run).progress == {"round": 2}


def test_a_process_of_the_previous_release_can_still_insert_a_run(ledger, run, planned):
    columns = "name, plan, controls, state, epoch, head, writes, held_until, forgiven, seconds"
    columns += ", evaluations, planned, tested"
    execute(
        ledger,
        f"INSERT INTO runs (id, created_at, {columns}) SELECT 'new', created_at + 9, {columns} FROM runs",
    )
    assert ledger.run(planned.plan.name).id == "new"
    running.submit(ledger, planned)  # although this clock is 9 seconds behind the other one
    assert ledger.run(planned.plan.name).id == run


def test_an_old_ledger_that_cannot_be_written_is_read_as_it_is(ledger, ledger_url, run):
    make_format_1(ledger)
    if ledger.db.is_sqlite:
        execute(
            ledger,
            "CREATE TRIGGER t UPDATE ON alembic_version BEGIN SELECT RAISE(ABORT, 'read-only'); END",
        )
    else:
        ledger_url += "?options=-cdefault_transaction_read_only%3Don"
    with Ledger(ledger_url, create=False) as old:
        assert (old.db.format, old.run(run).state, old.run(run).progress) == ("0001", "queued", None)
        with pytest.raises(Unreachable, match="read-only"):
            old.ask(run, "cancel", {})


def test_a_migration_that_waits_for_a_backup_does_not_block_a_running_coordinator(postgres):
    with Ledger(url := postgres.new_database()) as ledger, ThreadPoolExecutor(1) as pool:
        make_format_1(ledger)
        with ledger.db.writing() as backup:
            backup.execute(sa.text("SELECT id FROM runs"))
            opening = pool.submit(Ledger, url)
            waiting = sa.select(sa.text("1 FROM pg_locks WHERE NOT granted"))
            wait_for(lambda: ledger.db.read(waiting), "the migration to wait")
            execute(ledger, "SET LOCAL lock_timeout = '10s'", "UPDATE runs SET waiting = NULL")
            assert backup.scalar(sa.text("SELECT 1")) == 1  # it was not ended for being idle
        with opening.result() as migrated:
            assert migrated.db.format == schema.FORMAT
