"""Each fault happens with two results recorded and two programs running. `scene.finish` checks the end."""

import signal
import subprocess
import sys
import time

import kombu

from support.network import HUB_ADDRESS, Network
from support.proxy import LedgerProxy
from support.scene import EVALUATIONS, alive, broker_keys, slot_of
from support.servers import wait_for
from trialfleet.ledger.records import AttemptState
from trialfleet_broker import redis


def test_a_killed_worker_leaves_no_program_and_its_tasks_run_elsewhere(scene, fleet, redis_server):
    scene.begin()
    programs = scene.programs()
    scene.worker.signal(signal.SIGKILL)
    fleet.start("worker", "--concurrency", 2)
    wait_for(lambda: not any(map(alive, programs)), "the dead worker's programs to end")
    scene.finish(repeated=2)
    wait_for(lambda: all(key.endswith(b":stop") for key in broker_keys(redis_server)), "a clean broker")


def test_a_killed_slot_costs_its_own_task_alone_and_is_replaced(scene):
    scene.begin()
    victim, sibling = scene.programs()
    slot_of(scene.worker, victim).kill()
    wait_for(lambda: not alive(victim) and len(scene.programs()) == 2, "a new slot to take a task")
    scene.await_losses(1)
    assert alive(sibling)
    scene.finish(repeated=1)


def test_a_killed_coordinators_run_is_taken_over_with_its_programs_still_running(scene, fleet):
    scene.begin()
    scene.coordinator.signal(signal.SIGKILL)
    scene.await_owner(fleet.start("coordinator"))
    assert len(scene.programs()) == 2
    scene.finish(repeated=0)


def _thaw_after_takeover(scene, thaw):
    scene.await_owner(scene.desk.start("coordinator"))
    epoch, sent = scene.row.epoch, len(scene.attempts())
    scene.desk.open_gate()
    thaw()
    wait_for(lambda: f"has taken over {scene.run}" in scene.coordinator.err, "the former owner to notice")
    scene.finish(repeated=0)
    assert {receipt.epoch for receipt in scene.ledger.receipts(scene.run)[2:]} == {epoch}
    assert {attempt.epoch for attempt in scene.attempts()[sent:]} == {epoch}
    assert scene.coordinator.popen.poll() is None


def test_a_coordinator_frozen_past_its_lease_cannot_write_when_thawed(scene):
    scene.begin()
    scene.coordinator.signal(signal.SIGSTOP)
    _thaw_after_takeover(scene, lambda: scene.coordinator.signal(signal.SIGCONT))


def test_a_coordinator_frozen_inside_a_transaction_blocks_nobody_and_cannot_commit(scene, fleet):
    with LedgerProxy(fleet.env["TRIALFLEET_LEDGER"]) as proxy:
        scene.begin("--ledger", proxy.url)
        proxy.hold_commits = True
        wait_for(proxy.held.is_set, "a transaction to reach its commit")
        scene.coordinator.signal(signal.SIGSTOP)
        _thaw_after_takeover(scene, lambda: (proxy.release(), scene.coordinator.signal(signal.SIGCONT)))


def test_a_worker_frozen_past_its_lease_reports_late_and_one_result_is_recorded(scene, fleet):
    scene.begin()
    scene.worker.signal(signal.SIGSTOP, group=True)
    other = fleet.start("worker", "--concurrency", 6)
    scene.await_losses(2)
    late = {attempt.number for attempt in scene.attempts(AttemptState.LOST)}
    wait_for(lambda: len(scene.programs()) == 6, "the other worker to run them too")
    other.signal(signal.SIGSTOP, group=True)  # so that the run cannot end before the late reports
    fleet.open_gate()
    scene.worker.signal(signal.SIGCONT, group=True)
    wait_for(
        lambda: late <= {attempt.number for attempt in scene.attempts(AttemptState.REPORTED)}, "late reports"
    )
    other.signal(signal.SIGCONT, group=True)
    scene.finish()
    assert late <= {result.attempt for result in scene.results().values()}
    assert scene.worker.popen.poll() is None


def test_redis_restarted_empty_twice_costs_no_running_evaluation(scene, fleet, redis_server):
    fleet.set(lease_seconds=5)
    scene.begin()
    for _ in range(2):
        redis_server.kill()
        wait_for(lambda: "cannot use the broker" in (scene.row.waiting or ""), "the outage to show")
        redis_server.start()
        wait_for(lambda: scene.row.waiting is None, "the outage to end")
    wait_for(lambda: len(scene.attempts(AttemptState.WITHDRAWN)) >= 2, "the queued attempts to be refunded")
    assert len(scene.programs()) == 2
    assert scene.finish(repeated=0)["unaccounted"]["evaluations"] == 0
    assert "DUMP STATE" not in scene.worker.err and "Deprecation" not in scene.worker.err


def test_a_worker_that_dies_with_redis_may_have_started_anything(scene, fleet, redis_server):
    scene.begin()
    scene.worker.signal(signal.SIGKILL)
    redis_server.client.flushall()
    fleet.start("worker", "--concurrency", 2)
    assert scene.finish(repeated=2)["unaccounted"]["evaluations"] == 4


def test_a_redis_that_stands_still_for_longer_than_a_lease_costs_no_running_evaluation(scene, redis_server):
    scene.begin()
    redis_server.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: scene.row.held_until + 1.5 < time.time(), "every claim and lease to run out")
    redis_server.process.send_signal(signal.SIGCONT)
    scene.finish(repeated=0)


def test_an_evaluation_that_outlasts_the_redelivery_time_runs_once(scene, fleet, redis_server):
    scene.begin(concurrency=2)
    with kombu.Connection(redis_server.url, transport_options={"visibility_timeout": 0}) as connection:
        connection.default_channel.qos.restore_visible(interval=1)
    assert not redis_server.client.llen("evaluate")
    fleet.start("worker", "--concurrency", 1)
    scene.finish(repeated=0)


def test_reports_that_nobody_had_read_survive_an_emptied_redis(scene, fleet, redis_server):
    def unread():
        return sum(redis_server.client.xlen(key) for key in broker_keys(redis_server) if b":reports" in key)

    fleet.set(lease_seconds=1.5)
    scene.begin()
    scene.coordinator.signal(signal.SIGKILL)
    fleet.open_gate()
    wait_for(lambda: unread() >= 4, "the rest of the sample to be reported")
    wait_for(lambda: scene.row.held_until + 2 * 1.5 < time.time(), "the reports to lie unread for long")
    redis_server.kill()
    redis_server.start()
    wait_for(lambda: unread() >= 4, "the reports to be published again")
    fleet.start("coordinator", "--lease-seconds", 5)
    scene.finish(repeated=0)


def test_a_restart_of_postgresql_loses_nothing(scene, fleet, postgres):
    scene.begin()
    postgres.kill()
    try:
        fleet.open_gate()
        wait_for(lambda: len(fleet.starts()) == 6 and not scene.programs(), "work to go on without a ledger")
    finally:
        postgres.start()
    scene.finish(repeated=0)


def test_commits_whose_acknowledgements_are_lost_are_recorded_once(scene, fleet):
    with LedgerProxy(fleet.env["TRIALFLEET_LEDGER"]) as proxy:
        scene.begin("--ledger", proxy.url)
        proxy.lose_answers = 20
        scene.finish(repeated=0)
        assert proxy.lost == 20


def test_every_message_and_report_delivered_twice_runs_and_counts_once(
    scene, fleet, redis_server, monkeypatch
):
    enqueue, receive, repeated = redis.enqueue, redis.RedisBroker.receive, set()

    def receive_and_repeat(broker, scope, wait):
        for report in (reports := receive(broker, scope, wait)).values():
            if report.attempt not in repeated:
                repeated.add(report.attempt)
                redis_server.client.xadd(f"trialfleet:{scope}:reports", report.encode())
        return reports

    monkeypatch.setattr(redis, "enqueue", lambda app, messages: enqueue(app, [*messages, *messages]))
    monkeypatch.setattr(redis.RedisBroker, "receive", receive_and_repeat)
    fleet.start("worker", "--concurrency", 2)
    fleet.open_gate()
    scene.submit()
    fleet.call("run", "study.toml")
    assert scene.finish(repeated=0)["spent"]["evaluations"] == EVALUATIONS
    assert redis_server.client.info("commandstats")["cmdstat_lpush"]["calls"] >= 2 * len(repeated) > 0


def test_a_worker_cut_off_from_the_network_delivers_and_works_again_once_reconnected(scene, fleet, postgres):
    scene.submit()
    database = fleet.env["TRIALFLEET_LEDGER"].rpartition("/")[2]
    ledger = f"postgresql://test@/{database}?host={postgres.folder}&port={postgres.port}"
    broker = ("--broker", f"redis://{HUB_ADDRESS}:6379/0")
    options = ["--bind", HUB_ADDRESS, "--protected-mode", "no", "--save", ""]
    with Network() as network, subprocess.Popen([*network.hub, "redis-server", *options]) as server:
        try:
            fleet.start("coordinator", *broker, "--ledger", ledger, prefix=network.hub)
            fleet.start("worker", *broker, "--concurrency", 2, prefix=network.outpost)
            scene.halfway()
            network.cut()
            fleet.open_gate()
            scene.await_losses(2)
            late = {attempt.number for attempt in scene.attempts(AttemptState.LOST)}
            wait_for(lambda: not scene.programs(), "the programs to end")
            fleet.shut_gate(after=0)  # so that one slot cannot end the run before the other has reported
            network.mend()
            wait_for(
                lambda: late <= {one.number for one in scene.attempts(AttemptState.REPORTED)}, "late reports"
            )
            scene.finish()
        finally:
            server.kill()


KILL_THE_SLOT = """
import os, psutil, time
worker = int(open(os.environ["WORKER_PID_FILE"]).read())
next(parent for parent in psutil.Process().parents() if parent.ppid() == worker).kill()
time.sleep(600)
"""


def test_a_task_that_kills_whatever_takes_it_pauses_its_run_and_no_other(scene, fleet):
    fleet.set(lease_seconds=1.5)
    fleet.open_gate()
    worker = fleet.start("worker", "--concurrency", 2, env={"WORKER_PID_FILE": str(fleet.folder / "pid")})
    fleet.write("pid", str(worker.pid))
    fleet.start("coordinator")
    evaluator = {"kind": "command", "command": [sys.executable, "-c", KILL_THE_SLOT]}
    study = fleet.study("poison.toml", name="poison", design={"sample": 1, "rounds": 0}, evaluator=evaluator)
    poison = fleet.call("submit", study).out.strip()
    wait_for(
        lambda: any(one.state is AttemptState.LOST for one in scene.ledger.attempts(poison)), "a first death"
    )
    scene.submit()
    scene.finish()
    paused = fleet.call("wait", poison, "--json", code=3).json
    assert "no result in 5 attempts: its worker died" in paused["reason"]
    assert paused["evaluations"] == 0
    assert sum(attempt.state is AttemptState.LOST for attempt in scene.ledger.attempts(poison)) == 5
    assert f"`trialfleet resume {poison} --accept-failed`" in paused["reason"]
    fleet.call("resume", poison, "--accept-failed")
    assert "nothing succeeded" in fleet.call("wait", poison, "--json", "--timeout", 60, code=3).json["reason"]
    (line,) = fleet.export(poison)
    assert line["status"] == "failed" and "killed in 5 attempts: its worker died" in line["reason"]
    fleet.call("verify", poison, "--recompute")
