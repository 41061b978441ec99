"""Workers whose machine, or whose connection to the broker, keeps them from doing tasks."""

import os
import shutil
import signal
import subprocess
import tempfile

import pytest

from support.servers import wait_for
from trialfleet_core.digests import digest
from trialfleet_workers.runtime.blobs import BlobCache

MB = 2**20
ONE = {"sample": 1, "rounds": 0}


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, leaving=0):
    with open(disk / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - leaving)


def status(fleet):
    return fleet.call("status", "--json").json


def errors(fleet, run):
    with fleet.history(run) as history:
        return [error.kind for attempt in history.attempts for error in attempt.task_errors]


def test_a_worker_with_a_full_disk_takes_nothing_says_why_and_comes_back(fleet, small_disk):
    worker = fleet.worker(slots=1, env={"TMPDIR": str(small_disk)})
    fleet.start("coordinator")
    fill(small_disk)
    (problem,) = wait_for(lambda: (now := status(fleet))["workers"] == [] and now["worker_problems"])
    assert f"-{worker.pid}@" in problem["worker"] and f"{small_disk} is full" in problem["problem"]
    assert f"the worker {problem['worker']} takes no tasks: the disk of" in fleet.call("status").out
    assert f"the worker {problem['worker']} takes no tasks: the disk of" in fleet.call("doctor").out

    run = fleet.call("submit", fleet.study(evaluator=fleet.program(), design=ONE)).out.strip()
    wait_for(lambda: "is full" in (fleet.row(run).waiting or ""), "the run to say why it waits")
    assert fleet.row(run).waiting.startswith("no worker serves the evaluate pool; the worker ")
    wait_for(lambda: status(fleet)["queues"]["evaluate"]["depth"], "the task to stay in its queue")
    (small_disk / "filler").unlink()
    fleet.call("wait", run, "--timeout", 60)
    assert not errors(fleet, run)
    wait_for(lambda: (now := status(fleet))["workers"] and not now["worker_problems"])

    # What a killed worker leaves is all in one folder, which the next worker removes.
    worker.signal(signal.SIGKILL, group=True)
    assert [path.name.startswith("trialfleet-worker-") for path in small_disk.iterdir()] == [True]


def test_a_worker_without_room_for_a_tasks_files_leaves_the_task_to_another(fleet, small_disk):
    (fleet.folder / "data").write_bytes(bytes(9 * MB))
    fleet.worker(slots=1, env={"TMPDIR": str(small_disk)})
    fleet.start("coordinator")
    evaluator = fleet.program(files=["bench.py", "data"])
    study = fleet.study(evaluator=evaluator, design=ONE, budget={"evaluations": 1})
    run = fleet.call("submit", study).out.strip()
    wait_for(lambda: "No space left" in str(status(fleet)["worker_problems"]), "the worker to stand aside")
    fleet.start("worker", "--concurrency", 1)
    fleet.call("wait", run, "--timeout", 60)
    assert set(errors(fleet, run)) == {"unhealthy"} and len(fleet.starts()) == 1


def test_a_program_that_fails_on_a_full_disk_is_no_outcome_unless_it_filled_the_disk_itself(
    desk, small_disk, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    desk.set(lease_seconds=0.5)

    def writing(path):
        return {"kind": "command", "command": ["dd", "if=/dev/zero", f"of={path}", "bs=1M", "count=9"]}

    greedy = desk.run(name="greedy", evaluator=writing("own"), design=ONE, code=None)
    assert [line["status"] for line in desk.export(greedy["run"])] == ["failed"]
    paused = desk.run(evaluator=writing(small_disk / "filler"), design=ONE, code=3)
    assert f"the disk of {small_disk} is full" in paused["reason"] and paused["evaluations"] == 0
    desk.call("resume", paused["run"], "--accept-failed", code=2)


def test_the_cache_leaves_half_of_the_free_space_and_works_without_any(small_disk):
    blobs = {digest(blob): blob for blob in (bytes([n]) * MB for n in range(12))}
    cache = BlobCache(small_disk / "blobs")
    for name, blob in blobs.items():
        assert cache.pinned(name, blobs.get) == blob
        assert shutil.disk_usage(small_disk).free >= 4 * MB
    assert cache.pinned(name, None) == blob  # the latest is still there
    cache.clear_disk()
    fill(small_disk)
    assert cache.pinned(name, blobs.get) == blob


def test_a_worker_that_cannot_read_its_queues_is_not_listed_as_live(fleet, redis_server):
    def set_user(*rules):
        redis_server.client.execute_command("ACL", "SETUSER", "limited", *rules)

    set_user("on", ">made-up", "~*", "+@all", "resetchannels")
    worker = fleet.start(
        "worker", "--concurrency", 1, "--broker", redis_server.url.replace("//", "//limited:made-up@")
    )
    (problem,) = wait_for(lambda: (now := status(fleet))["workers"] == [] and now["worker_problems"])
    assert f"-{worker.pid}@" in problem["worker"] and "channel" in problem["problem"]
    set_user("allchannels")
    wait_for(lambda: (now := status(fleet))["workers"] and not now["worker_problems"], "it to recover")
