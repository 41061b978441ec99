"""Artifacts from the evaluation to the user's folder: retention, verifying, inheritance and bundles."""

import json
import shutil
import zipfile
from hashlib import sha256

import pytest

from support.desk import Desk
from support.trainings import ASYNC, TRAIN, files_of, stored, training
from trialfleet_core.protocol.artifacts import Artifact


def store_of(desk):
    return desk.folder / ".trialfleet/artifacts"


def path_of(desk, contents):
    [path] = store_of(desk).rglob(sha256(contents.encode()).hexdigest())
    return path


def test_the_best_are_kept_listed_and_fetched(desk):
    summary = desk.run(**training(desk, artifacts={"keep": 2}))
    assert stored(store_of(desk)) == files_of(3, 4)
    [line] = [line for line in desk.export("small") if line["params"] == {"x": 4}]
    model = {"name": "model.pt", "digest": sha256(b"model 4").hexdigest(), "bytes": 7}
    assert line["artifacts"][0] == model and line["artifacts"][1]["name"] == "plots/loss.png"

    listed = desk.call("artifacts", "small", "--json").json["evaluations"]
    states = [(one["params"]["x"], one["state"]) for one in listed]
    assert states == [(4, "kept"), (3, "kept"), (2, "removed"), (1, "removed")]
    assert "The files of 2 evaluations were removed" in desk.call("artifacts", "small").out

    desk.call("artifacts", summary["run"], "--best", "-o", "best")
    assert (desk.folder / "best/model.pt").read_text() == "model 4"
    assert (desk.folder / "best/plots/loss.png").read_text() == "plot 4"
    desk.call("artifacts", "small", "--top", "5", "--name", "*.pt", "-o", "top")
    assert [path.read_text() for path in sorted(desk.folder.glob("top/*/*"))] == ["model 4", "model 3"]
    desk.call("artifacts", "small", "--option", listed[1]["option"][:6], "-o", "one")
    assert stored(desk.folder / "one") == files_of(3)
    assert (
        "removed by"
        in desk.call("artifacts", "small", "--option", listed[3]["option"], "-o", "x", code=2).err
    )

    again = desk.call("run", desk.study(**training(desk, artifacts={"keep": 1})))
    assert summary["run"] in again.out and "Removed the files of 1 evaluation" in again.err
    assert stored(store_of(desk)) == files_of(4)

    moved = Desk(shutil.move(desk.folder, desk.folder.with_name("moved")))
    assert "2 files (13 bytes) kept and unaltered; 6 files removed" in moved.call("verify", "small").out


def test_verify_tells_a_removed_file_from_an_altered_or_lost_one(desk):
    desk.run(**training(desk, artifacts={"keep": 1}))
    assert "6 files removed by retention" in desk.call("verify", "small", "--recompute").out
    (path := path_of(desk, "model 4")).write_text("model 5")
    for command in (["verify", "small"], ["artifacts", "small", "--best", "-o", "best"]):
        error = desk.call(*command, code=1).err
        assert '"model.pt"' in error and "has been altered" in error
    assert stored(desk.folder / "best") == []
    path.unlink()
    assert "is missing from the store" in desk.call("verify", "small", code=1).err
    desk.call("verify", "small", "--skip-artifacts")


def test_a_changed_study_inherits_files_and_each_run_keeps_its_own_best(desk):
    first = desk.run(**training(desk, artifacts={"keep": 1}))
    wider = training(desk, levels=6, design=ASYNC | {"evaluations": 6}, artifacts={"keep": 1})
    wider["evaluator"]["artifacts"] = ["model.pt"]
    second = desk.run(**wider)
    assert second["evaluations_inherited"] == 4
    assert all(line["artifacts"] for line in desk.export("small"))
    assert stored(store_of(desk)) == sorted([*files_of(4), "model 6"])
    desk.call("artifacts", first["run"], "--best", "-o", "first")
    assert stored(desk.folder / "first") == files_of(4)
    desk.call("delete", first["run"], "--yes")
    assert stored(store_of(desk)) == ["model 6"]


def test_a_pruned_evaluation_keeps_what_it_saves_in_its_grace(desk):
    script = """
    trap 'printf "pruned $1" > model.pt; exit' TERM
    echo "{\\"step\\": 1, \\"score\\": $1}"
    while [ $1 = 1 ]; do sleep 0.05; done
    echo "{\\"step\\": 2, \\"score\\": $1}"
    """
    design = ASYNC | {"parallel": 1, "sample": 0, "first": [{"x": 2}, {"x": 1}]}
    tables = training(desk, script, levels=2, design=design, evaluator={"timeout": 60}, prune={"grace": 1})
    assert desk.run(**tables)["outcomes"]["pruned"] == 1
    assert stored(store_of(desk)) == ["pruned 1"]


def test_links_to_one_file_cannot_store_more_than_the_disk_limit(desk):
    script = "truncate -s 6M a.pt; ln -s a.pt b.pt; echo '{\"score\": 1}'"
    desk.run(**training(desk, script, levels=1, evaluator={"disk": "10MB", "artifacts": "*.pt"}))
    assert [file["name"] for file in desk.export("small")[0]["artifacts"]] == ["a.pt"]


def test_a_finalist_keeps_its_files_although_others_looked_better(desk):
    """Option 4 is the best in the search, and the worst when it is measured again."""
    seen = desk.folder / "seen"
    script = TRAIN + f'[ -e {seen}$1 ] && echo "{{\\"score\\": $((-$1))}}"; touch {seen}$1'
    design = {"sample": 4, "rounds": 0, "confirm": {"top": 2, "repeats": 2}}
    summary = desk.run(**training(desk, script, design=design, artifacts={"keep": 1}))
    assert summary["best"]["params"] == {"x": 3}
    desk.call("artifacts", "small", "--best", "-o", "best")
    assert stored(desk.folder / "best") == stored(store_of(desk)) == files_of(3)


def test_links_and_names_cannot_leave_the_output_folder(desk):
    canary = desk.write("outside/canary.png", "canary")
    script = f"""
    ln -s {canary} model.pt; ln -s {canary.parent} plots; mkfifo pipe.pt
    echo inside > real; ln -s real link.pt; echo odd > "$(printf 'odd\\377.pt')"
    echo '{{"score": 1}}'
    """
    keys = {"artifacts": ["*.pt", "plots/*.png", "plots"]}
    desk.run(**training(desk, script, levels=1, evaluator=keys))
    assert stored(store_of(desk)) == ["inside\n"]
    assert "leads out of the output folder" in desk.call("logs", "small").out

    (desk.folder / "to").mkdir()
    (desk.folder / "to/link.pt").symlink_to(canary)
    desk.call("artifacts", "small", "--best", "-o", "to")
    assert canary.read_text() == "canary" and (desk.folder / "to/link.pt").read_text() == "inside\n"


def test_fetching_does_not_write_through_a_linked_folder(desk):
    script = "mkdir plots; echo new > plots/a.png; echo '{\"score\": 1}'"
    desk.run(**training(desk, script, levels=1, evaluator={"artifacts": ["plots"]}))
    canary = desk.write("outside/a.png", "canary")
    (desk.folder / "to").mkdir()
    (desk.folder / "to/plots").symlink_to(canary.parent)
    assert "through a link" in desk.call("artifacts", "small", "--best", "-o", "to", code=2).err
    assert canary.read_text() == "canary"


@pytest.mark.parametrize("name", ["../a", "/a", "a/../../b", "a\0"])
def test_a_worker_or_a_bundle_cannot_list_a_name_outside_its_folder(name):
    with pytest.raises(ValueError, match="not a path inside a folder"):
        Artifact(name=name, digest="0" * 64, bytes=0)


def test_sealed_evaluations_keep_nothing(desk):
    desk.write("secret.txt", "sealed canary")
    script = "cat secret.txt > model.pt || echo plain > model.pt; echo '{\"score\": 1}'"
    keys = {"isolation": "bubblewrap", "sealed": ["secret.txt"], "checkpoint": ["model.pt"]}
    design = {"sample": 1, "rounds": 0, "confirm": {"top": 1, "repeats": 2}}
    summary = desk.run(**training(desk, script, levels=1, design=design, evaluator=keys))
    assert summary["best"]["cases"] == "sealed"
    assert stored(store_of(desk)) == ["plain\n"] * 3

    desk.call("export", "small", "--bundle", "-o", "run.zip")
    desk.call("import", "run.zip", "--ledger", "other.db")
    assert "1 sealed file by digest only" in desk.call("verify", "small", "--ledger", "other.db").out


def test_a_bundle_holds_digests_or_the_files_too(desk, tmp_path):
    desk.run(**training(desk, artifacts={"keep": 1}))
    desk.call("export", "small", "--bundle", "-o", tmp_path / "digests.zip")
    desk.call("export", "small", "--bundle", "--artifacts", "-o", tmp_path / "files.zip")
    colleague = Desk(tmp_path / "colleague")
    assert "8 files by digest only" in colleague.call("verify", tmp_path / "digests.zip").out
    assert "2 files (13 bytes) kept" in colleague.call("verify", tmp_path / "files.zip").out

    colleague.call("import", tmp_path / "digests.zip")
    assert "not in the bundle" in colleague.call("artifacts", "small", "--best", "-o", "best", code=2).err
    colleague.call("import", tmp_path / "files.zip")
    colleague.call("artifacts", "small", "--best", "-o", "best")
    assert stored(colleague.folder / "best") == files_of(4)
    colleague.call("delete", "small", "--yes")
    assert stored(store_of(colleague)) == [] and stored(store_of(desk)) == files_of(4)

    with zipfile.ZipFile(tmp_path / "files.zip") as good, zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name).replace(b"model 4", b"model 5"))
    for command in ("verify", "import"):
        assert "has been altered" in colleague.call(command, tmp_path / "bad.zip", code=1).err


def test_a_store_that_cannot_be_used_pauses_the_run_before_anything_is_paid_for(desk):
    desk.write("file", "")
    summary = desk.run(code=3, **training(desk, artifacts={"store": "file/store"}))
    assert "file/store is not a folder that this worker shares" in summary["reason"]
    assert summary["spent"]["evaluations"] == 0
    fixed = desk.run(**training(desk, artifacts={"store": "models"}))
    assert fixed["run"] == summary["run"] and stored(desk.folder / "models") == files_of(1, 2, 3, 4)


def test_a_file_that_was_never_written_is_explained(desk):
    desk.run(**training(desk, levels=1, evaluator={"artifacts": ["modle.pt"]}))
    assert 'no file matches "modle.pt"' in desk.call("artifacts", "small", "--best", "-o", "x", code=2).err


def test_the_store_s_credentials_are_masked_in_what_a_program_prints(desk):
    desk.env["AWS_SECRET_ACCESS_KEY"] = "made-up-secret-key"
    desk.run(**training(desk, 'echo "key $AWS_SECRET_ACCESS_KEY"' + TRAIN, levels=1))
    assert "key ******************" in desk.call("logs", "small").out


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"evaluator": {"artifacts": ["../model.pt"]}}, "stay inside"),
        ({"evaluator": {"checkpoint": "/etc/hostname"}}, "stay inside"),
        ({"evaluator": {"artifacts": None}, "artifacts": {"keep": 1}}, "needs files to keep"),
        ({"artifacts": {"store": "s3://key:made/up-secret@bucket"}}, "has a password"),
        ({"artifacts": {"store": "s3://bucket?secret=up-secret"}}, "has a password"),
        ({"artifacts": {"store": "s4://bucket"}}, 'unknown protocol "s4"'),
        ({"artifacts": {"store": "train.sh"}}, "is a file"),
        ({"artifacts": {"keep": 0}}, "[artifacts] keep is 0"),
    ],
    ids=json.dumps,
)
def test_bad_keys_are_refused(desk, tables, message):
    error = desk.call("check", desk.study(**training(desk, **tables)), code=2).err
    assert message in error and "up-secret" not in error
