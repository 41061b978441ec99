import signal
from collections import Counter

import psutil
import pytest

from support.servers import wait_for


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def held_at(desk, done):
    """Start a run with two slots, and wait until `done` results are recorded and both slots are busy."""
    desk.shut_gate(after=done)
    process = desk.start("run", "study.toml", "--workers", 2, "--json")
    wait_for(lambda: len(desk.starts()) == done + 2 and len(desk.export("small")) == done)
    return process


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)]
)
def test_an_interrupted_run_continues_and_repeats_only_what_was_in_flight(desk, number, code):
    calm = desk.run(name="calm", evaluator=desk.program())
    (desk.folder / "starts").unlink()
    desk.study(evaluator=desk.program())
    process = held_at(desk, 6)
    process.signal(number, group=True)
    assert "Traceback" not in process.finish(code).err
    in_flight = desk.starts()[6:]
    wait_for(lambda: all(gone(pid) for _, pid in in_flight))
    desk.call("verify", "small")
    desk.open_gate()
    assert desk.call("run", "study.toml", "--json").json["result_digest"] == calm["result_digest"]
    repeated = Counter(seed for seed, _ in desk.starts()) - Counter({seed for seed, _ in desk.starts()})
    assert repeated == Counter(seed for seed, _ in in_flight)
    desk.call("verify", "small")


def test_a_run_killed_again_and_again_at_any_point_ends_the_same(desk):
    design = {"replicates": 10, "rounds": 8}
    calm = desk.run(name="calm", design=design)
    run = desk.call("submit", desk.study(design=design)).out.strip()
    for _ in range(4):
        head, process = desk.row(run).head, desk.start("run", "study.toml")
        wait_for(lambda head=head: desk.row(run).head != head or desk.row(run).state == "finished")
        process.kill()
    assert desk.call("run", "study.toml", "--json").json["result_digest"] == calm["result_digest"]
    assert len({receipt["epoch"] for receipt in desk.export(run, "--receipts")}) > 2
    desk.call("verify", run)


def test_a_second_run_of_a_live_study_says_who_owns_it_and_follows(desk):
    desk.study(evaluator=desk.program())
    first = held_at(desk, 2)
    second = desk.start("run", "study.toml", "--json")
    wait_for(lambda: f"owned by process {first.pid}" in second.err)
    desk.open_gate()
    assert first.finish().json == second.finish().json and len(desk.starts()) == 16


def test_raising_rounds_pays_only_for_the_new_ones(desk):
    first = desk.run(evaluator=desk.program(), design={"rounds": 1})
    done = desk.call("run", desk.study(evaluator=desk.program(), design={"rounds": 2}), "--json")
    assert f"changed since {first['run']}: design.rounds (1 to 2)" in done.err
    assert len(desk.starts()) == 16 and done.json["spent"]["evaluations"] == 6
    assert list(done.json["reused"]) == [first["run"]]
    assert done.json["result_digest"] == desk.run(name="fresh", evaluator=desk.program())["result_digest"]
    desk.call("verify", done.json["run"])


def test_an_edited_program_is_a_new_run_that_reuses_no_outcome(desk):
    design = {"rounds": 0}
    first = desk.run(evaluator=desk.program(), design=design)
    study = desk.study(evaluator=desk.program('print(json.dumps({"score": 7}))'), design=design)
    done = desk.call("run", study, "--json")
    assert "the file bench.py" in done.err and done.json["run"] != first["run"]
    assert done.json["best"]["metrics"] == {"score": 7} and done.json["reused"] == {}


def test_a_verdict_on_outcomes_that_already_gave_one_is_exploratory(desk):
    looks = [desk.run(design={"replicates": replicates}) for replicates in (2, 5, 6)]
    assert [summary["verdict"]["exploratory"] for summary in looks] == [False, False, True]
    assert "second look" in " ".join(desk.call("status", "small").out.split())
    assert not desk.run(seed=2, design={"replicates": 5})["verdict"]["exploratory"]


def test_a_budget_pauses_with_the_best_so_far_and_raising_it_continues_the_same_run(desk):
    design = {"replicates": 5}
    done = desk.call("run", desk.study(budget={"evaluations": 57}, design=design), "--json", code=3)
    paused = done.json
    assert (
        "needs evaluations = 80, but the budget is 57" in done.err and "evaluations = 57" in paused["reason"]
    )
    assert paused["evaluations"] == paused["spent"]["evaluations"] == len(desk.export("small")) == 57
    assert paused["best"] and paused["verdict"]["exploratory"] and paused["result_digest"] is None
    assert desk.run(code=3, budget={"evaluations": 57}, design=design)["evaluations"] == 57
    finished = desk.run(budget={"evaluations": 80}, design=design)
    assert finished["run"] == paused["run"]
    assert finished["result_digest"] == desk.run(name="free", design=design)["result_digest"]


def test_a_budget_of_minutes_counts_across_sittings(desk):
    assert "minutes = 0.0 is used up" in desk.run(code=3, budget={"minutes": 0})["reason"]
    before = desk.row("small").seconds
    assert desk.run(budget={"minutes": 10})["state"] == "finished" and desk.row("small").seconds > before > 0


def test_concurrency_and_defaults_spelled_out_are_not_part_of_the_id(desk):
    table = {"kind": "table", "file": "table.csv", "concurrency": 1, "queue": "gpu"}
    spelled = {
        "evaluator": table,
        "seed": 1,
        "design": {"reuse": "per-arm", "arms": ["memory", "placebo", "neutral"]},
    }
    assert desk.run(**spelled)["run"] == desk.run()["run"]


def test_resume_takes_over_from_a_killed_embedded_run(desk):
    desk.study(evaluator=desk.program())
    held_at(desk, 2).kill()
    desk.open_gate()
    assert "is finished" in desk.call("resume", "small").out


def test_cancelling_a_submitted_run_does_not_make_it_resume_on_the_client(desk):
    desk.call("submit", desk.study(evaluator=desk.program()))
    desk.call("cancel", "small")
    assert "is queued" in desk.call("resume", "small").out and desk.starts() == []


def test_a_pattern_follows_linked_folders_and_leaves_the_study_file_out(desk):
    desk.write("real/a.txt", "7")
    (folder := desk.folder / "project").mkdir()
    (folder / "linked").symlink_to("../real")
    (folder / "loop").symlink_to(".")
    evaluator = {
        "kind": "command",
        "command": ["cat", "linked/a.txt"],
        "files": ["."],
        "patterns": {"score": "(.)"},
    }
    study = {"file": "project/study.toml", "evaluator": evaluator, "design": {"rounds": 0}}
    paused, finished = desk.run(code=3, budget={"evaluations": 1}, **study), desk.run(**study)
    assert paused["run"] == finished["run"] and finished["best"]["metrics"] == {"score": 7}


def test_a_model_added_to_a_study_repeats_no_evaluation(desk):
    study = {"evaluator": desk.program(), "design": {"rounds": 0}}
    desk.run(**study)
    desk.run(**study, forecaster={"kind": "llm", "model": "unused", "base_url": "http://127.0.0.1:1/v1"})
    assert len(desk.starts()) == 4
