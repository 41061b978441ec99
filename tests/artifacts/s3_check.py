"""Artifacts and checkpoints on a real S3 server. It takes a while to start, so `make test-s3` runs this."""

import os
import signal
from hashlib import sha256
from unittest import mock

import pytest

from support.seaweedfs import BUCKET, KEY, SECRET, S3Server
from support.servers import wait_for
from support.trainings import GENERATOR, TRAIN, files_of, stored, training


@pytest.fixture(scope="module")
def s3():
    server = S3Server()
    with mock.patch.dict(os.environ, server.env), server:
        yield server


def test_files_are_kept_verified_fetched_and_deleted(s3, desk):
    script = (
        f'{TRAIN}env >&2; [ $1 = 4 ] && head -c 20000000 /dev/urandom > large.bin; echo "{{\\"score\\": $1}}"'
    )
    keys = {"artifacts": ["model.pt", "plots", "large.bin"]}
    desk.run(**training(desk, script, evaluator=keys, artifacts={"keep": 2, "store": f"s3://{BUCKET}/a"}))
    objects = s3.contents("a")
    [large] = [data for data in objects.values() if len(data) > 100]
    assert sorted(data.decode() for data in objects.values() if data is not large) == files_of(3, 4)
    assert "5 files (20 MB) kept and unaltered; 4 files removed" in desk.call("verify", "small").out
    desk.call("artifacts", "small", "--best", "-o", "best")
    assert (desk.folder / "best/large.bin").read_bytes() == large

    recorded = b"".join(path.read_bytes() for path in desk.folder.glob(".trialfleet/ledger.db*"))
    assert b"AWS_SECRET_ACCESS_KEY=" in recorded
    assert SECRET.encode() not in recorded and KEY.encode() not in recorded

    [path] = [path for path in objects if path.endswith(sha256(b"model 4").hexdigest())]
    s3.files.pipe(path, b"model 5")
    assert "has been altered" in desk.call("verify", "small", code=1).err
    s3.files.rm(path)
    assert "is missing from the store" in desk.call("verify", "small", code=1).err
    desk.call("delete", "small", "--yes")
    assert s3.contents("a") == {}


def test_a_wrong_key_pauses_the_run_before_anything_is_paid_for(s3, desk):
    study = desk.study(**training(desk, levels=1, artifacts={"store": f"s3://{BUCKET}/b"}))
    wrong = {"AWS_SECRET_ACCESS_KEY": "another-made-up-key"}
    summary = desk.start("run", study, "--json", env=wrong).finish(3).json
    assert f"cannot use the artifact store s3://{BUCKET}/b" in summary["reason"]
    assert summary["spent"]["evaluations"] == 0
    desk.call("run", study)
    assert len(s3.contents("b")) == 2


def test_after_a_worker_is_killed_another_goes_on_from_the_checkpoint(s3, fleet):
    fleet.write("train.py", GENERATOR)
    tables = training(fleet, levels=1, artifacts={"store": f"s3://{BUCKET}/c"})
    tables["evaluator"] = {"kind": "python", "function": "train:train"}
    tables["evaluator"] |= {"checkpoint": "last.ckpt", "artifacts": "model.pt"}
    first, run = fleet.worker(slots=1), fleet.start("run", fleet.study(**tables))
    wait_for(lambda: s3.files.invalidate_cache() or s3.files.glob(f"{BUCKET}/c/**/*.json"), "a checkpoint")
    first.signal(signal.SIGKILL, group=True)
    fleet.worker(slots=1)
    run.finish()
    fleet.call("artifacts", "small", "--best", "-o", "best")
    assert stored(fleet.folder / "best") == ["started after 2"]
    assert list(s3.contents("c").values()) == [b"started after 2"]
