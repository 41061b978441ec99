"""Workers that come and go, and parts that start before their servers."""

import signal
from contextlib import suppress

import psutil
import pytest

from support.servers import free_port, wait_for
from support.trainings import training
from trialfleet.fleet.waiting import await_broker, await_ledger
from trialfleet.ledger.records import AttemptState
from trialfleet.ledger.store import Ledger
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.errors import BadInput, FaultKind, Unreachable
from trialfleet_core.protocol.messages import Report, TaskError, scope_of
from trialfleet_workers.runtime.leaving import SlotSignals

# Its second checkpoint is followed by no step, so only a worker that is leaving saves that one.
TRAIN = """
if [ -f last.ckpt ]; then echo "{\\"score\\": $(cat last.ckpt)}"; exit; fi
echo 1 > last.ckpt; echo '{"step": 1, "score": 0}'
until [ -f FOLDER/go ]; do sleep 0.05; done
echo 2 > last.ckpt; touch FOLDER/written
exec sleep 600
"""


def errors(attempts):
    return [error.kind for attempt in attempts for error in attempt.task_errors]


@pytest.mark.parametrize(
    ("flags", "number"),
    [((), signal.SIGUSR1), pytest.param(("--stop-timeout", 0.2), signal.SIGTERM, marks=pytest.mark.slow)],
)
def test_a_worker_that_must_leave_saves_the_checkpoint_and_hands_its_task_back(fleet, flags, number):
    fleet.set(lease_seconds=30)
    keys = {"artifacts": None, "checkpoint": ["last.ckpt"]}
    script, design = (
        TRAIN.replace("FOLDER", str(fleet.folder)),
        {"kind": "async", "evaluations": 1, "sample": 1},
    )
    fleet.call("submit", fleet.study(**training(fleet, script, 2, design, keys)))
    fleet.start("coordinator")
    worker = fleet.start("worker", "--concurrency", 2, "--status-file", "status", *flags)
    wait_for(lambda: list(fleet.folder.rglob("1.json")), "the first checkpoint to be saved")
    assert (fleet.folder / "status").read_text() == "ready\n"
    fleet.write("go", "")
    wait_for((fleet.folder / "written").exists)
    worker.signal(number, group=True)
    worker.finish()

    successor = fleet.start("worker", "--concurrency", 1, "--exit-when-idle", 1)
    assert "without a task" in successor.finish().err
    assert fleet.call("wait", "small", "--json", "--timeout", 60).json["best"]["metrics"] == {"score": 2}
    with fleet.history("small") as history:
        assert errors(history.attempts) == [FaultKind.STOPPED]


def test_sigterm_to_every_process_of_a_job_costs_no_retry_and_no_outcome(scene, fleet):
    fleet.set(lease_seconds=30)
    scene.begin()
    worker = psutil.Process(scene.worker.pid)
    for process in (worker, *worker.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    scene.worker.finish()
    fleet.start("worker", "--concurrency", 2)
    scene.finish(repeated=2)
    assert set(errors(scene.attempts())) == {FaultKind.STOPPED} and not scene.attempts(AttemptState.LOST)


def test_only_what_a_signal_may_have_caused_is_excused():
    def report():
        results = {"ok": '{"status": "ok"}', "failed": '{"status": "failed", "blobs": {"calls": "digest"}}'}
        return Report(1, "host", 0, 0, results, [TaskError("fatal", FaultKind.FATAL, "no such command")])

    signals = SlotSignals()
    signals.note(signal.SIGTERM, None)
    signals.excuse(later := report(), began=float("inf"))
    assert later == report()
    signals.excuse(during := report(), began=0)
    assert list(during.results) == ["ok"]
    assert [(one.kind, one.blobs) for one in during.task_errors] == [
        (FaultKind.FATAL, {}),
        (FaultKind.STOPPED, {"calls": "digest"}),
    ]


def test_a_coordinator_waits_for_its_ledger_but_not_for_one_that_refuses_it(fleet, postgres):
    postgres.kill()
    try:
        coordinator = fleet.start("coordinator")
        wait_for(lambda: "Waiting: cannot use the ledger" in coordinator.err, "the coordinator to wait")
    finally:
        postgres.start()
    wait_for(lambda: "Coordinator ready" in coordinator.err, "the coordinator to start")
    misspelt = fleet.env["TRIALFLEET_LEDGER"] + "x"
    assert "does not exist" in fleet.start("coordinator", "--ledger", misspelt).finish(code=1).err


def test_nothing_waits_for_a_wrong_password_or_a_broken_file_or_beyond_its_patience(redis_server, tmp_path):
    with pytest.raises(BadInput, match="password"):
        await_broker(f"redis://nobody:made-up@127.0.0.1:{redis_server.port}/0", pytest.fail)
    (tmp_path / "no-folder").touch()
    with pytest.raises(Unreachable):
        await_ledger(str(tmp_path / "no-folder/ledger.db"), pytest.fail)
    with pytest.raises(Unreachable):
        await_broker(f"redis://127.0.0.1:{free_port()}/0", pytest.fail, seconds=-1)


@pytest.mark.parametrize(("command", "number"), [("worker", signal.SIGUSR1), ("coordinator", signal.SIGTERM)])
def test_being_told_to_leave_while_waiting_for_the_broker_is_no_failure(desk, command, number):
    process = desk.start(command, "--broker", f"redis://127.0.0.1:{free_port()}/0")
    wait_for(lambda: "Waiting: cannot use the broker" in process.err)
    process.signal(number)
    process.finish()


def test_workers_are_admitted_although_redis_remembers_later_owners_than_a_restored_ledger(fleet):
    run = fleet.call("submit", fleet.study(design={"sample": 2, "rounds": 0})).out.strip()
    with Ledger(fleet.env["TRIALFLEET_LEDGER"]) as ledger:
        RedisBroker(fleet.env["TRIALFLEET_BROKER"]).admit(scope_of(ledger.uuid, run), 9, ["a former worker"])
    fleet.start("coordinator")
    fleet.start("worker", "--concurrency", 1)
    fleet.call("wait", run, "--timeout", 60)
