"""Copying a folder that an agent is changing, and noticing that it makes no progress."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from trialfleet_workers.proposers.agents.mirror import Mirror
from trialfleet_workers.proposers.agents.repetition import Repetition
from trialfleet_workers.sandboxes.output import Mask
from trialfleet_workers.sandboxes.workspace import Workspace

NAMES = st.sampled_from(["a", "b", "a/x", "a/x/y", "c/z"])
MOVES = st.lists(
    st.tuples(st.sampled_from(["write", "delete", "link", "chmod"]), NAMES, st.binary(max_size=2))
)


def tree(root):
    (root / "work/c").mkdir(parents=True)
    for name in ("a", "c/z"):
        (root / "work" / name).write_text(name)
    return Workspace(root)


def make(move, path, data, work):
    if move == "chmod":
        return path.is_file() and not path.is_symlink() and path.chmod(0o755)
    for one in reversed([path, *(parent for parent in path.parents if work in parent.parents)]):
        if one.is_symlink() or one.is_file():
            one.unlink()
    shutil.rmtree(path, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.write_bytes(data) if move == "write" else move == "link" and path.symlink_to("c")


@settings(max_examples=30)
@given(MOVES)
def test_a_restored_folder_equals_the_one_that_was_mirrored(moves):
    with tempfile.TemporaryDirectory() as folder:
        first, second, copy = tree(Path(folder, "1")), tree(Path(folder, "2")), Path(folder, "copy")
        start, mirror = first.read_back().files, Mirror(first.work, copy)
        for move, name, data in moves:
            make(move, first.work / name, data, first.work)
            mirror.update()
        assert mirror.applied_to(start) == first.read_back()
        Mirror(second.work, Path(folder, "unused")).restore(copy, mirror.state())
        assert second.read_back() == first.read_back()


def test_a_mirror_follows_no_link_and_copies_no_secret(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "canary").write_text("made up")
    work = tree(tmp_path).work
    mirror = Mirror(work, tmp_path / "copy", Mask(["made-up-key"]))
    (work / "folder").symlink_to(outside)
    (work / "file").symlink_to(outside / "canary")
    (work / "auth.json").write_text("made-up-key")
    (work / "notes").write_text("kept")
    mirror.update()
    assert [path.name for path in (tmp_path / "copy").rglob("*")] == ["notes"]


def stops_at(calls):
    repetition = Repetition(3)
    return next((number for number, call in enumerate(calls, 1) if repetition.add(*call)), None)


def test_only_a_call_that_makes_no_progress_counts_as_repeated():
    assert stops_at([("ls", "same", "tree")] * 50) == 3
    assert stops_at([(str(n % 2), "same", "tree") for n in range(50)]) == 5
    assert stops_at([("bench", f"{n} s", "tree") for n in range(50)]) == 12
    assert stops_at([("test", "failed", f"tree {n}") for n in range(50)]) is None
    assert stops_at([(f"read {n}", "same", "tree") for n in range(50)]) is None
