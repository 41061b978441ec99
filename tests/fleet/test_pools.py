"""Which worker gets which task, how many at once, and what `status` says about it."""

import re

import pytest

from support.scene import broker_keys
from support.servers import wait_for
from trialfleet.ledger.records import AttemptState
from trialfleet_core.digests import digest


@pytest.fixture(autouse=True)
def _no_lease_runs_out(fleet):
    fleet.set(lease_seconds=30)


def test_status_says_why_a_run_waits_and_workers_that_join_mid_run_get_work(scene, fleet):
    def waiting(reason):
        wait_for(lambda: fleet.call("status", scene.run, "--json").json["waiting"] == reason, reason)

    scene.submit()
    coordinator = fleet.start("coordinator")
    waiting("no worker serves the evaluate pool")
    unserved = {"depth": 4, "slots": 0, "wanted": 6}
    wait_for(lambda: fleet.call("status", "--json").json["queues"]["evaluate"] == unserved)
    assert re.search(rf"{scene.run} +running +0/9 .* no worker serves the evaluate", fleet.call("status").out)

    first = fleet.worker("--pool", "evaluate", slots=1)
    scene.halfway(running=1)
    second = fleet.worker("--pool", "evaluate", slots=2)
    wait_for(lambda: len(scene.programs()) == 3, "the new worker's slots to fill")
    status = fleet.call("status", "--json").json
    assert status["coordinators"] == [scene.row.owner] and f" {coordinator.pid} " in scene.row.owner
    assert status["queues"]["evaluate"] == {"depth": 1, "slots": 3, "wanted": 4}
    assert {(w["name"].partition("@")[0], w["slots"]) for w in status["workers"]} == {
        (f"evaluate-{first.pid}", 1),
        (f"evaluate-{second.pid}", 2),
    }
    assert "1 coordinator, 2 workers" in fleet.call("status").out

    fleet.open_gate()
    waiting("no worker serves the forecast pool")
    fleet.start("worker", "--pool", "forecast", "--pool", "allocate", "--concurrency", 1)
    scene.finish(repeated=0)


def test_evaluations_go_to_their_named_queue_and_follow_a_corrected_name(scene, fleet):
    fleet.start("coordinator")
    special = fleet.start("worker", "--pool", "evaluate", "--queue", "gpu", "--concurrency", 2)
    fleet.worker()
    scene.submit(queue="gup")
    wait_for(lambda: 'queue "gup" (start one with --queue gup)' in (scene.row.waiting or ""))
    assert not fleet.starts()
    scene.submit(queue="gpu")
    scene.halfway()
    scene.finish(repeated=0)
    hosts = {one.host for one in scene.attempts(AttemptState.REPORTED) if one.phase == "evaluate"}
    assert [host.partition("@")[0] for host in hosts] == [f"evaluate.gpu-{special.pid}"]


def test_concurrency_caps_a_runs_evaluations_though_slots_are_free(scene, fleet):
    fleet.start("coordinator")
    fleet.worker(slots=4)
    scene.submit(concurrency=2)
    scene.halfway()
    assert len(scene.attempts(AttemptState.OPEN)) == 2
    scene.finish(repeated=0)
    spans = [(one.started_at, one.ended_at) for one in scene.attempts() if one.phase == "evaluate"]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 2


def test_each_slot_has_a_gpu_of_its_own(fleet):
    fleet.shut_gate(after=0)
    fleet.start("worker", "--gpus", "3,5")
    evaluator = fleet.program('print(json.dumps({"score": int(os.environ["CUDA_VISIBLE_DEVICES"])}))')
    run = fleet.start("run", fleet.study(design={"sample": 2, "rounds": 0}, evaluator=evaluator))
    wait_for(lambda: len(fleet.starts()) == 2)
    fleet.open_gate()
    run.finish()
    assert sorted(line["metrics"]["score"] for line in fleet.export("small")) == [3, 5]


def test_a_worker_runs_no_program_in_an_isolation_that_it_does_not_allow(fleet):
    fleet.start("worker", "--allow", "bubblewrap", "--concurrency", 1)
    paused = fleet.run(evaluator=fleet.program(), code=3)
    assert "process" in paused["reason"] and "bubblewrap" in paused["reason"]
    assert not fleet.starts()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--allow", "podmen"], 'did you mean "podman"'),
        (["--pool", "forecast", "--queue", "gpu"], "needs --pool evaluate"),
        (["--queue", "two words"], "queue"),
    ],
)
def test_a_worker_refuses_wrong_flags(fleet, flags, message):
    assert message in fleet.call("worker", *flags, code=2).err


def test_a_small_run_is_not_held_up_until_a_large_one_ends(scene, fleet):
    def submit(name, sample):
        study = fleet.study(name=name, design={"sample": sample, "rounds": 0}, evaluator=fleet.program())
        run = fleet.call("submit", study).out.strip()
        wait_for(lambda: scene.ledger.attempts(run), "its first tasks to be sent")
        return run

    fleet.shut_gate(after=0)
    fleet.start("coordinator")
    fleet.start("worker", "--concurrency", 1)
    large, small = submit("large", 20), submit("little", 2)
    wait_for(
        lambda: fleet.call("status", "--json").json["queues"]["evaluate"]["depth"] == 5 and fleet.starts()
    )
    fleet.open_gate()
    for run in (small, large):
        fleet.call("wait", run)
    done = max(attempt.ended_at for attempt in scene.ledger.attempts(small))
    assert sum(attempt.started_at < done for attempt in scene.ledger.attempts(large)) == 4


def test_two_ledgers_run_one_study_on_one_redis_without_mixing(scene, fleet, desk, redis_server):
    desk.set(broker=redis_server.url, lease_seconds=30)
    scene.begin()
    other = desk.start("run", fleet.folder / "study.toml", "--json")
    wait_for(lambda: len({key.split(b":")[1] for key in broker_keys(redis_server)}) == 2, "both to send")
    fleet.open_gate()
    summaries = other.finish().json, fleet.call("wait", scene.run, "--json").json
    for place, summary in zip((desk, fleet), summaries, strict=True):
        assert (summary["run"], summary["result_digest"]) == (scene.run, scene.undisturbed)
        assert summary["spent"]["evaluations"] == 9
        place.call("verify", scene.run)
    assert len(fleet.starts()) == 18
    wait_for(lambda: not broker_keys(redis_server), "a clean broker")


def test_each_worker_fetches_a_pinned_file_once_for_all_its_slots_and_tasks(scene, fleet, redis_server):
    name = digest(fleet.write("data.txt", "corpus\n" * 10_000).read_bytes())
    redis_server.client.config_set("slowlog-log-slower-than", 0)  # so it lists every command
    redis_server.client.config_set("slowlog-max-len", 1_000_000)
    fleet.start("coordinator")
    for _ in range(2):
        fleet.start("worker", "--concurrency", 2)
    scene.submit(files=["bench.py", "data.txt"])
    scene.halfway(running=4)
    scene.finish(repeated=0)
    commands = [entry["command"] for entry in redis_server.client.slowlog_get(1_000_000)]
    assert sum(command.startswith(b"HGET ") and name.encode() in command for command in commands) == 2
