"""`resume --accept-failed`, embedded. test_faults.py has the option that kills a fleet's worker."""

import signal
from collections import Counter

import pytest

import trialfleet

GRID = {"grid": {"x": [0, 1, 2, 3], "y": [0]}}


def outcomes(desk, run):
    return {line["params"]["x"]: line["status"] for line in desk.export(run)}


def test_one_pause_names_every_option_that_is_always_killed_and_they_can_be_accepted_as_failed(desk):
    desk.set(lease_seconds=0.5)
    evaluator = desk.program("""
        if x < 2: os.kill(os.getpid(), 9)
        print(json.dumps({"score": x}))
    """)
    paused = desk.run("--workers", 2, options=GRID, evaluator=evaluator, code=3)
    run, reason = paused["run"], paused["reason"]
    assert "(x = 0, y = 0)" in reason and "(x = 1, y = 0)" in reason and "SIGKILL" in reason
    assert f"`trialfleet resume {run} --accept-failed`" in reason
    assert len(desk.starts()) == 2 + 2 * 5

    assert "Accepting 2 evaluations as failed" in desk.call("resume", run, "--accept-failed").err
    assert outcomes(desk, run) == {0: "failed", 1: "failed", 2: "ok", 3: "ok"}
    assert len(desk.starts()) == 2 + 2 * 5
    reasons = [line["reason"] for line in desk.export(run) if line["status"] == "failed"]
    assert all(reason.startswith("accepted as failed by the user") for reason in reasons)
    desk.call("verify", run, "--recompute")


def test_an_option_that_kills_the_embedded_process_is_blamed_and_its_neighbour_is_not(desk):
    # The neighbour never ends beside the other option, so it dies with it whenever they run together.
    evaluator = desk.program("""
        wait = lambda name: [time.sleep(0.02) for _ in iter(lambda: os.path.exists(f"{folder}/{name}"), True)]
        wait("pid")
        life = open(folder + "/pid").read().split()
        together = int(life[1]) < 3
        if x == 0:
            together and wait(f"neighbour-{life[1]}")
            os.kill(int(life[0]), 9)
        open(f"{folder}/neighbour-{life[1]}", "w")
        if together or x == 0: time.sleep(600)
        print(json.dumps({"score": x}))
    """)
    study = desk.study(options={"grid": {"x": [0, 1], "y": [0]}}, evaluator=evaluator, design={"sample": 2})
    for life in range(5):
        (desk.folder / "pid").unlink(missing_ok=True)
        process = desk.start("run", study, "--workers", 2)
        desk.write("next-pid", f"{process.pid} {life}").rename(desk.folder / "pid")
        process.finish(-signal.SIGKILL)
    desk.write("pid", "nobody 5")
    paused = desk.call("run", study, "--json", code=3).json
    assert paused["reason"].startswith(
        "the option (x = 0, y = 0) gave no result in 5 attempts: the trialfleet"
    )
    assert sorted(Counter(seed for seed, _ in desk.starts()).values()) == [4, 5]

    run = trialfleet.open_run(paused["run"], ledger=desk.env["TRIALFLEET_LEDGER"], broker="")
    assert run.resume(accept_failed=True).state == "finished"
    assert outcomes(desk, run.id) == {0: "failed", 1: "ok"}
    desk.call("verify", run.id, "--recompute")


KILLED_FORECASTER = {"kind": "command", "command": ["sh", "-c", "kill -9 $$"]}


@pytest.mark.parametrize(
    "tables",
    [
        {"evaluator": {"kind": "command", "command": ["no-such-program"]}},
        {"evaluator": {"kind": "command", "command": ["sh", "-c", "echo ended from outside >&2; exit 75"]}},
        {"forecaster": KILLED_FORECASTER},
    ],
    ids=["no such program", "a lasting outage", "a killed forecaster"],
)
def test_a_pause_that_is_not_an_options_doing_cannot_be_accepted(desk, tables):
    desk.set(lease_seconds=0.5)
    paused = desk.run(design={"sample": 1, "batch": 1, "rounds": 1, "arms": ["memory"]}, code=3, **tables)
    assert "--accept-failed" not in paused["reason"]
    refusal = desk.call("resume", paused["run"], "--accept-failed", code=2).err
    assert "nothing to accept as failed" in refusal and paused["reason"] in refusal
    assert desk.row(paused["run"]).state == "paused"
