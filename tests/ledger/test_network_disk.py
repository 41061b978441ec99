"""A SQLite ledger on a network file system. The list of mounts is made up, since the tests mount nothing."""

import os

import pytest

from trialfleet.ledger import disk


@pytest.fixture
def mounted_as(desk, tmp_path, monkeypatch):
    def mount(kind):
        device = desk.folder.stat().st_dev
        (mounts := tmp_path / "mountinfo").write_text(
            "20 1 999:1 / /other rw - nfs server:/other rw\n"
            f"21 1 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {kind} server:/home rw\n"
        )
        monkeypatch.setattr(disk, "_MOUNTS", mounts)

    return mount


@pytest.mark.parametrize("kind", ["nfs4", "lustre"])
def test_no_ledger_is_created_there(desk, mounted_as, kind):
    mounted_as(kind)
    for command in (("submit", desk.study()), ("coordinator",)):
        refused = desk.call(*command, code=2).err
        assert f"network file system ({kind})" in refused and "PostgreSQL" in refused
    assert not (desk.folder / ".trialfleet").exists()


def test_one_that_is_there_opens_if_the_user_vouches_for_one_machine(desk, mounted_as):
    mounted_as("ext4")
    desk.call("submit", desk.study())
    mounted_as("nfs")
    assert "TRIALFLEET_LEDGER_ON_ONE_MACHINE=1" in desk.call("status", code=2).err
    desk.set(ledger_on_one_machine=1)
    assert "queued" in desk.call("status").out
