"""Running out of file descriptors gives a message that says so, and never a traceback."""

import sqlite3
from unittest import mock

import pytest

SAYS_SO = "too many open files"


def limited(limit):
    return ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh"]


@pytest.mark.parametrize("command", [["run", "study.toml"], ["status"], ["doctor"]], ids=lambda c: c[0])
def test_a_command_with_almost_no_descriptors_is_refused_at_once(desk, command):
    desk.study()
    (line,) = desk.start(*command, prefix=limited("-n 10")).finish(1).err.splitlines()
    assert SAYS_SO in line and "ulimit -n" in line


def test_a_run_that_runs_out_halfway_says_so_and_continues_with_a_higher_limit(desk):
    study = desk.study(evaluator=desk.program(), design={"sample": 16, "rounds": 1, "arms": ["memory"]})
    desk.set(lease_seconds=1)
    done = desk.start("run", study, "--workers", 16, prefix=limited("-n 24")).finish(None)
    assert "Traceback" not in done.err and done.err.count("ulimit -n") < 10
    assert done.code == 0 or SAYS_SO in (done.out + done.err).lower()
    desk.start("run", study, "--workers", 16, prefix=limited("-S -n 24")).finish(0)
    assert {line["status"] for line in desk.export("small")} == {"ok"}


def test_a_ledger_that_sqlite_cannot_open_in_a_writable_folder_names_the_likely_causes(desk):
    desk.run()
    refused = sqlite3.OperationalError("unable to open database file")
    with mock.patch("sqlite3.dbapi2.connect", side_effect=refused):
        assert SAYS_SO in desk.call("status", code=None).err


def test_a_worker_with_more_slots_than_descriptors_says_so(desk, redis_server):
    worker = desk.start("worker", "--concurrency", 32, "--broker", redis_server.url, prefix=limited("-n 24"))
    error = worker.finish(1).err
    assert SAYS_SO in error and "Traceback" not in error
