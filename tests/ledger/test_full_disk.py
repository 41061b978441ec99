"""A ledger on a small file system of the test's own, which the test fills and empties."""

import os
import subprocess
from contextlib import suppress

import pytest

from support.desk import SCORE
from support.servers import wait_for
from trialfleet.ledger import fence

FULL = "is full; free some space"
WORDY = f"print(os.urandom(10_000).hex())\n{SCORE}"  # more output than fits in a half-empty page
SMALL = {"sample": 4, "batch": 1, "rounds": 1, "arms": ["memory"]}


class Disk:
    def __init__(self, folder):
        self.folder = folder

    def fill(self):
        with suppress(OSError), open(self.folder / "filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(2**16))

    def free(self):
        (self.folder / "filler").unlink(missing_ok=True)


@pytest.fixture(params=["sqlite", "postgresql"])
def disk(request, desk, postgres):
    """The disk under the desk's ledger."""
    (folder := postgres.folder / f"disk{next(postgres.names)}").mkdir()
    owner = f"uid={os.stat(postgres.folder).st_uid},mode=700"
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size=16m,{owner}", "tmpfs", folder], check=True)
    try:
        if request.param == "sqlite":
            desk.set(ledger=folder / "ledger.db")
        else:
            postgres.execute(f"CREATE TABLESPACE {folder.name} LOCATION '{folder}'")
            desk.set(ledger=(url := postgres.new_database(f"TABLESPACE {folder.name}")))
        yield Disk(folder)
        desk.close()
        if request.param == "postgresql":
            database = url.rpartition("/")[2]
            postgres.execute(f"DROP DATABASE {database} WITH (FORCE)", f"DROP TABLESPACE {folder.name}")
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def shown(desk):
    return desk.call("status", "--json").json["runs"][0]["waiting"] or ""


@pytest.mark.parametrize("mode", ["embedded", "fleet"])
def test_a_full_disk_is_named_and_the_run_goes_on_when_there_is_room(desk, disk, mode, request):
    study = desk.study(evaluator=desk.program(WORDY), design=SMALL)
    desk.shut_gate(after=0)
    desk.set(lease_seconds=3)
    if mode == "fleet":
        desk.set(broker=request.getfixturevalue("redis_server").url)
        desk.call("submit", study)
        desk.start("worker", "--concurrency", 2)
    driver = desk.start("coordinator") if mode == "fleet" else desk.start("run", study)
    wait_for(desk.starts)
    disk.fill()
    desk.open_gate()
    wait_for(lambda: FULL in driver.err, "the log to name the cause")
    wait_for(lambda: FULL in shown(desk), "status to name the cause")
    assert FULL in desk.call("doctor", code=1).out
    disk.free()
    assert desk.call("wait", "small", "--json").json["evaluations"] == len(desk.starts()) == 5
    desk.call("verify", "small")
    assert "Traceback" not in driver.err


def test_run_outlasts_a_disk_that_stays_full_and_pays_for_nothing_twice(desk, disk, monkeypatch):
    write, failures = fence.FencedWriter.write, []

    def write_on_a_full_disk(writer, changes, after_seq):
        if changes.results and len(failures) < 3:
            disk.fill()
        try:
            write(writer, changes, after_seq)
        except fence.LedgerFull as error:
            failures.append(error)
            disk.free()
            raise

    monkeypatch.setattr(fence, "FULL_DISK_SECONDS", 0)
    monkeypatch.setattr(fence.FencedWriter, "write", write_on_a_full_disk)
    finished = desk.run(evaluator=desk.program(WORDY), design=SMALL)
    assert failures and finished["evaluations"] == len(desk.starts()) == 5


@pytest.mark.parametrize("disk", ["sqlite"], indirect=True)
def test_commands_that_start_on_a_full_disk_say_so(desk, disk):
    desk.call("submit", desk.study())
    disk.fill()
    for command in (["status"], ["run", "study.toml"], ["doctor"]):
        done = desk.call(*command, code=None)
        assert FULL in done.out + done.err
