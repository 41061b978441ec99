"""The async design on Redis, PostgreSQL and Celery workers."""

from collections import Counter

from support.servers import wait_for

GUIDANCE = ("--pool", "forecast", "--pool", "allocate")
RANGES = {"grid": {"x": {"min": 0.0, "max": 7.0}, "y": {"min": 0.0, "max": 5.0}}}


def study(desk, **design):
    return {"options": RANGES, "evaluator": desk.program(), "design": {"kind": "async", **design}}


def recorded(desk, run):
    with desk.history(run) as history:
        return history.results


def test_one_evaluation_at_a_time_gives_the_same_result_as_embedded(desk, fleet):
    design = {"kind": "async", "evaluations": 16, "sample": 4, "controls": 4, "parallel": 1}
    fleet.start("worker", "--concurrency", 1)
    embedded = desk.run(forecaster={"kind": "gp"}, design=design)
    remote = fleet.run(forecaster={"kind": "gp"}, design=design)
    assert remote["result_digest"] == embedded["result_digest"]
    assert remote["evaluations"] == 16 and remote["verdict"]["comparisons"][0]["n"]


def test_parallel_follows_the_slots_and_finish_lets_only_running_evaluations_end(fleet):
    fleet.shut_gate(after=0)
    fleet.start("worker", "--concurrency", 1, *GUIDANCE)
    fleet.start("worker", "--concurrency", 2, "--pool", "evaluate")
    owner = fleet.start("run", fleet.study(**study(fleet, sample=3, evaluations=50)), "--json")

    def busy(slots):
        return len(fleet.starts()) == slots and (fleet.row("small").progress or {}).get("slots") == slots

    wait_for(lambda: busy(2), "both slots to be used")
    fleet.start("worker", "--concurrency", 3, "--pool", "evaluate")
    wait_for(lambda: busy(5), "the new slots to be used, which takes picks beyond the sample")

    def attempts(state):
        with fleet.history("small") as history:
            return [one for one in history.attempts if one.phase == "evaluate" and one.state == state]

    def closed():
        with fleet.history("small") as history:
            return history.receipts[-1].phase == "close"

    fleet.call("finish", "small")
    wait_for(lambda: closed() and len(attempts("open")) == 5, "the picking to end")
    fleet.open_gate()
    summary = owner.finish().json
    assert (summary["stopped_by"], summary["outcomes"]["ok"], len(fleet.starts())) == ("finish", 5, 5)


def test_a_killed_coordinator_and_an_emptied_redis_lose_and_repeat_nothing(fleet, redis_server):
    """A forecast waits for a worker meanwhile. Its evidence is in Redis, and not in the ledger."""
    fleet.shut_gate(after=2)
    fleet.start("worker", "--concurrency", 3, "--pool", "evaluate")
    run = fleet.call("submit", fleet.study(**study(fleet, sample=4, evaluations=10, parallel=3))).out.strip()
    coordinator = fleet.start("coordinator")
    wait_for(lambda: len(fleet.starts()) == 4 and len(recorded(fleet, run)) == 2, "two to end and two to run")
    wait_for(lambda: redis_server.client.llen("forecast"), "the forecast to be sent")
    before = recorded(fleet, run)

    coordinator.kill()
    redis_server.client.flushall()
    fleet.start("coordinator")
    fleet.start("worker", "--concurrency", 1, *GUIDANCE)
    fleet.open_gate()
    summary = fleet.call("wait", run, "--json", "--timeout", 150).json

    assert summary["outcomes"]["ok"] == 10 and before.items() <= recorded(fleet, run).items()
    assert list(Counter(seed for seed, _ in fleet.starts()).values()) == [1] * 10
    fleet.call("verify", run, "--recompute")


def test_a_run_says_why_it_waits_if_redis_refuses_its_lease(fleet, redis_server):
    redis_server.client.config_set("min-replicas-to-write", 1)
    owner = fleet.start("run", fleet.study(design={"kind": "async", "evaluations": 4}))
    wait_for(lambda: "NOREPLICAS" in owner.err, "the refusal to be shown")
    redis_server.client.config_set("min-replicas-to-write", 0)
    wait_for(lambda: fleet.row("small").owner, "the run to be taken")
    assert owner.err.count("Waiting to take small-") == 1
