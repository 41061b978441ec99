"""Saving a checkpoint while its program runs, and resuming from it."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.images import base_image
from support.servers import wait_for
from support.trainings import GENERATOR, stored, training
from trialfleet_core.errors import Unreachable
from trialfleet_core.protocol.artifacts import Artifact
from trialfleet_core.protocol.trees import matches
from trialfleet_workers.artifacts import checkpointer as saving
from trialfleet_workers.artifacts.checkpointer import Checkpointer
from trialfleet_workers.artifacts.output_folder import OutputFolder
from trialfleet_workers.artifacts.storage import Storage
from trialfleet_workers.artifacts.store import Store


class Job:
    """The test plays the program, and writes to `out`."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.out.mkdir()

    def storage(self, attempt):
        return Storage(str(self.folder / "store"), "ledger", "run", "key", attempt, threading.Event())

    @contextmanager
    def running(self, *patterns):
        saver = Checkpointer(self.storage(1), self.out, patterns, self.folder, dict, threading.Event())
        self.tries, save = 0, saver._save

        def counted():
            try:
                return save()
            finally:
                self.tries += 1

        saver._save = counted
        with saver:
            yield saver

    def steps_until_tried(self, saver, times=4):
        """Report steps until the saver has looked at the files several times."""
        target = self.tries + times
        wait_for(lambda: saver.step() or self.tries >= target, "the saver to try")

    def restored(self):
        (folder := self.folder / f"restored-{time.monotonic_ns()}").mkdir()
        self.storage(9).restore_checkpoint(folder)
        return stored(folder)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_file_that_is_open_for_writing_is_not_saved(job):
    with job.running("last.ckpt") as saver:
        (job.out / "last.ckpt").write_text("epoch 1")
        job.steps_until_tried(saver)
        assert job.restored() == ["epoch 1"]
        with (job.out / "last.ckpt").open("w") as file:
            print("half of", file=file, end="", flush=True)
            job.steps_until_tried(saver)
            assert job.restored() == ["epoch 1"]
            file.write(" epoch 2")
        job.steps_until_tried(saver)
        assert job.restored() == ["half of epoch 2"]
    assert len(stored(job.folder / "store")) == 2  # the file and its list


def test_a_file_that_a_dying_program_closed_is_not_saved(job, monkeypatch):
    copied, copy = threading.Event(), saving._copy
    monkeypatch.setattr(saving, "_copy", lambda *arguments: (copy(*arguments), copied.set()))
    monkeypatch.setattr(saving, "_SURVIVE_SECONDS", (60, 60))
    with job.running("last.ckpt") as saver:
        saver.step()
        (job.out / "last.ckpt").write_text("half")
        assert copied.wait(60)
    assert job.restored() == []


def test_files_of_two_different_steps_are_not_saved_together(job, monkeypatch):
    monkeypatch.setattr(saving, "LONG_QUIET_SECONDS", 60)
    with job.running("model", "optimiser") as saver:
        for name in ("model", "optimiser"):
            (job.out / name).write_text("1")
        os.utime(job.out / "optimiser", (time.time() - 50,) * 2)
        (job.out / "model").write_text("2")
        saver.step()
        wait_for(lambda: job.tries >= 4)
        (job.out / "optimiser").write_text("2")
        assert job.restored() == []
        job.steps_until_tried(saver)
        assert job.restored() == ["2", "2"]


def test_without_steps_files_are_saved_once_they_have_rested(job, monkeypatch):
    monkeypatch.setattr(saving, "LONG_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(saving, "_SURVIVE_SECONDS", (0, 0))
    with job.running("last.ckpt"):
        (job.out / "last.ckpt").write_text("epoch 1")
        assert wait_for(job.restored) == ["epoch 1"]


def test_a_save_that_breaks_off_or_is_damaged_leaves_the_one_before(job, monkeypatch):
    (job.out / "a").write_text("first")
    job.storage(1).save_checkpoint(job.out, ["."], {"step": 1})
    (job.out / "a").write_text("second")
    put = Store.put

    def fail_at_the_list(store, path, pieces, size):
        put(store, path, [b"{"] if path.endswith(".json") else pieces, size)
        if path.endswith(".json"):
            raise Unreachable("gone")

    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(Store, "put", fail_at_the_list)
        job.storage(2).save_checkpoint(job.out, ["."])
    assert job.restored() == ["first"]
    [path] = [path for path in job.folder.glob("store/**/1/*") if path.read_text() == "first"]
    path.write_text("worst")
    assert job.restored() == []


def test_patterns_name_the_same_files_as_elsewhere(tmp_path):
    names = ["a.pt", ".hidden", "b/a.pt", "b/c/a.pt", "b/c/d.png", "bb/a.png", "x[1].pt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    part = st.sampled_from(["*", "**", "b", "b*", "c", "*.pt", "?.png", "a.pt", ".", "x[1].pt", "b**"])

    @settings(max_examples=40)
    @given(st.lists(part, min_size=1, max_size=3).map("/".join))
    def check(pattern):
        found = OutputFolder(tmp_path).find([pattern], 100)
        assert sorted(found.files) == sorted(name for name in names if matches(name, [pattern]))

    check()
    found = OutputFolder(tmp_path).find(["."], 2)
    assert len(found.files) == 2 and "the limit is 2 files" in found.left_out[0]


@pytest.mark.parametrize("name", ["../a", "/a", "a/../../b", "", "a\0"])
def test_a_recorded_name_cannot_leave_its_folder(name):
    with pytest.raises(ValueError, match="not a path inside"):
        Artifact(name=name, digest="0" * 64, bytes=0)


# The first attempt asks for another after two steps. The lowest loss is among those two.
RETRIED = """
done=$(cat state/last.ckpt 2>/dev/null || echo 0); mkdir -p state
for step in $(seq $((done + 1)) 4); do
    echo $step > state/last.ckpt
    echo "{\\"step\\": $step, \\"score\\": $((10 - step))}"
    [ $step = 2 ] && exit 75
done
echo "started after $done" > model.pt
"""


@pytest.mark.parametrize("isolation", ["process", "bubblewrap", "podman"])
def test_the_next_attempt_starts_from_the_checkpoint_in_every_sandbox(desk, isolation):
    keys = {"checkpoint": ["state"], "artifacts": ["model.pt"], "isolation": isolation}
    if isolation == "podman":
        keys["image"], desk.env["CONTAINERS_CONF"] = base_image(), os.environ["CONTAINERS_CONF"]
    metrics = {"score": {"goal": "max", "reduce": "max"}}
    summary = desk.run(**training(desk, RETRIED, levels=1, evaluator=keys, metrics=metrics))
    assert summary["best"]["metrics"] == {"score": 9}
    assert [step["step"] for step in desk.export("small")[0]["steps"]] == [1, 2, 3, 4]
    assert stored(desk.folder / ".trialfleet/artifacts") == ["started after 2\n"]


def test_an_attempt_that_resumes_after_the_last_step_has_that_step_s_result(desk):
    script = """[ -e last.ckpt ] && exit; touch last.ckpt; echo '{"step": 1, "score": 7}'; exit 75"""
    summary = desk.run(**training(desk, script, levels=1, evaluator={"checkpoint": "last.ckpt"}))
    assert summary["best"]["metrics"] == {"score": 7}


def test_after_a_worker_is_killed_another_goes_on_from_the_checkpoint(fleet):
    fleet.write("train.py", GENERATOR)
    tables = training(fleet, levels=1)
    tables["evaluator"] = {"kind": "python", "function": "train:train"}
    tables["evaluator"] |= {"checkpoint": "last.ckpt", "artifacts": "model.pt"}
    store, first = fleet.folder / ".trialfleet/artifacts", fleet.worker(slots=1)
    run = fleet.start("run", fleet.study(**tables), "--json")
    wait_for(lambda: list(store.glob("*/*/checkpoints/*/*/*.json")), "a checkpoint")
    follower = fleet.start("logs", "small", "--follow")
    wait_for(lambda: "waiting in epoch 3" in follower.paths[0].read_text(), "a running program's output")
    assert "step 2: score = 2" in follower.paths[0].read_text()
    first.signal(signal.SIGKILL, group=True)
    fleet.worker(slots=1)

    assert run.finish().json["state"] == "finished"
    steps = fleet.export("small")[0]["steps"]
    assert steps == [{"step": epoch, "score": epoch} for epoch in (1, 2, 3, 4)]
    assert stored(store) == ["started after 2"]
    followed = follower.finish().out
    assert "gave no result" in followed and followed.endswith("is finished.\n")
    with fleet.history("small") as history:
        assert history.ledger.live_records(history.row.id) == []
