"""Submitting, waiting, cancelling, resuming, and stopping processes politely."""

import signal

import pytest

from support.scene import EVALUATIONS, broker_keys
from support.servers import wait_for
from trialfleet.ledger.records import AttemptState
from trialfleet.ledger.store import Ledger


def test_a_submitted_run_waits_for_a_coordinator_and_wait_gives_up_with_124(fleet):
    submitted = fleet.call("submit", fleet.study(), "--json").json
    assert submitted["state"] == "queued"
    assert fleet.call("submit", "study.toml").out == f"{submitted['run']}\n"
    waited = fleet.call("wait", submitted["run"], "--timeout", 0.2, "--json", code=124)
    assert (waited.json["state"], waited.json["waiting"]) == ("queued", "no coordinator has taken it yet")
    assert "Timed out" in waited.err


@pytest.mark.parametrize("coordinator", ["alive", "dead"])
def test_cancel_stops_programs_and_keeps_results_and_resume_goes_on(scene, fleet, redis_server, coordinator):
    scene.begin()
    if coordinator == "dead":
        scene.coordinator.signal(signal.SIGKILL)
    assert fleet.call("cancel", scene.run).out == f"{scene.run} is cancelled.\n"
    wait_for(lambda: not scene.programs(), "the programs to be stopped")
    cancelled = fleet.call("wait", scene.run, "--json", code=1).json
    assert (cancelled["state"], cancelled["evaluations"]) == ("cancelled", 2)
    assert len(fleet.starts()) == 4
    fleet.call("verify", scene.run)

    fleet.call("resume", scene.run)
    if coordinator == "dead":
        fleet.start("coordinator")
    scene.finish(repeated=2)
    assert fleet.call("cancel", scene.run).out == f"{scene.run} is finished.\n"


def test_a_cancel_outlives_the_coordinator_that_began_it_and_reaches_a_thawed_worker(scene, fleet):
    scene.begin()
    scene.worker.signal(signal.SIGSTOP, group=True)
    scene.ledger.ask(scene.run, "cancel", {})
    wait_for(lambda: "stopping" in (scene.row.waiting or "") or scene.row.state == "cancelled")
    scene.coordinator.signal(signal.SIGKILL)
    fleet.start("coordinator")
    assert fleet.call("wait", scene.run, "--json", "--timeout", 60, code=1).json["state"] == "cancelled"
    scene.worker.signal(signal.SIGCONT, group=True)
    wait_for(lambda: not scene.programs(), "the programs to be stopped")
    fleet.call("resume", scene.run)
    scene.finish(repeated=2)


def test_a_cancel_that_a_resume_overtakes_returns_and_leaves_the_run_to_others(desk, monkeypatch):
    run, ask = desk.call("submit", desk.study()).out.strip(), Ledger.ask
    monkeypatch.setattr(Ledger, "ask", lambda *asked: ask(*asked) and ask(asked[0], run, "resume", {}))
    assert desk.call("cancel", run).out == f"{run} is running.\n"
    assert desk.row(run).owner is None


@pytest.mark.parametrize("group", [False, True], ids=["process", "group"])
def test_sigterm_drains_a_worker_and_another_joins_mid_run(scene, fleet, redis_server, group):
    fleet.set(lease_seconds=10)
    scene.begin()
    scene.worker.signal(signal.SIGTERM, group)
    wait_for(lambda: not fleet.call("status", "--json").json["workers"], "the worker to leave the list")
    assert len(scene.programs()) == 2
    fleet.open_gate()
    scene.worker.finish(0)
    wait_for(lambda: len(scene.results()) == 4, "its last results")
    assert len(fleet.starts()) == 4
    last = fleet.start("worker", "--concurrency", 12)
    scene.finish(repeated=0)
    assert not scene.attempts(AttemptState.LOST)
    last.signal(signal.SIGTERM, group)  # with slots that are idle, and some that never had a task
    assert "Error" not in last.finish(0).err
    wait_for(lambda: not broker_keys(redis_server), "a clean broker")
    assert not any(queue["depth"] for queue in fleet.call("status", "--json").json["queues"].values())


def test_coordinators_share_runs_and_sigterm_hands_them_over_without_waiting_for_a_lease(scene, fleet):
    def owners():
        return sorted(int((row.owner or "nobody 0").split()[1]) for row in scene.ledger.runs())

    fleet.set(lease_seconds=600)
    first, second = fleet.start("coordinator"), fleet.start("coordinator")
    fleet.start("worker", "--concurrency", 2)
    wait_for(lambda: len(fleet.call("status", "--json").json["coordinators"]) == 2)
    scene.submit()
    scene.halfway()
    others = [fleet.call("submit", fleet.study("other.toml", name=name)).out.strip() for name in "abc"]
    wait_for(lambda: 0 not in owners(), "every run to be taken")
    assert owners() == sorted([first.pid, second.pid] * 2)

    leaving, staying = (first, second) if f" {first.pid} " in scene.row.owner else (second, first)
    leaving.signal(signal.SIGTERM)
    leaving.finish(0)
    wait_for(lambda: owners() == [staying.pid] * 4, "the runs to be handed over")
    scene.finish(repeated=0)
    assert len({fleet.call("wait", run, "--json").json["result_digest"] for run in others}) == 1


def test_an_embedded_contender_follows_a_fleets_run_and_takes_it_only_when_the_owner_is_dead(scene, fleet):
    fleet.set(lease_seconds=5)
    scene.begin()
    embedded = fleet.start("run", "study.toml", "--workers", 2, env={"TRIALFLEET_BROKER": ""})
    wait_for(lambda: f"is owned by process {scene.coordinator.pid} " in embedded.err, "it to follow")
    assert (scene.row.epoch, len(fleet.starts())) == (1, 4)
    for process in (scene.coordinator, scene.worker):
        process.signal(signal.SIGKILL)
    scene.await_owner(embedded)

    rival = fleet.start("coordinator")
    wait_for(lambda: "Coordinator ready" in rival.err)
    since = scene.row.held_until
    wait_for(lambda: scene.row.held_until > since + 1, "the embedded owner to renew its hold")
    scene.finish(repeated=2)
    embedded.finish(0)
    assert scene.row.epoch == 2


def test_a_budget_pauses_a_fleets_run_and_submitting_a_larger_one_continues_it(scene, fleet):
    fleet.set(lease_seconds=10)
    scene.begin(budget={"evaluations": 5})
    fleet.open_gate()
    assert "the budget evaluations = 5" in fleet.call("wait", scene.run, "--json", code=3).json["reason"]
    assert len(fleet.starts()) == 5
    scene.submit(budget={"evaluations": EVALUATIONS})
    scene.finish(repeated=0)


def test_a_second_ctrl_c_ends_a_draining_worker_and_its_programs(scene, fleet):
    scene.begin()
    scene.worker.signal(signal.SIGINT, group=True)
    wait_for(lambda: not fleet.call("status", "--json").json["workers"], "the worker to leave the list")
    assert len(scene.programs()) == 2
    scene.worker.signal(signal.SIGINT, group=True)
    scene.worker.finish(130)
    wait_for(lambda: not scene.programs(), "its programs to end")
