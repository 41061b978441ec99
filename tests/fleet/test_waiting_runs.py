"""Runs that wait for a queue which no worker serves. benchmarks/overhead measures 1,000 of them."""

import signal
from dataclasses import replace

import psutil
import pytest

from support.servers import wait_for
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet.scheduler import running
from trialfleet.scheduler.service import MAX_RUNS

ONE = {"sample": 1, "rounds": 0}
REASON = 'no worker serves the evaluate pool\'s queue "gpu" (start one with --queue gpu)'


@pytest.fixture
def ledger(fleet):
    with Ledger(fleet.env["TRIALFLEET_LEDGER"]) as ledger:
        yield ledger


def submit_waiting(fleet, ledger, number):
    study = fleet.study(evaluator={"kind": "table", "file": "table.csv", "queue": "gpu"}, design=ONE)
    planned = plan_file(fleet.folder / study)
    plans = (planned.plan.model_copy(update={"name": f"waiting{index}"}) for index in range(number))
    return [running.submit(ledger, replace(planned, plan=plan)).id for plan in plans]


def await_parking(ledger, runs, *coordinators):
    def parked():
        rows = [row for row in ledger.runs() if row.id in runs]
        owners = {f"process {one.pid} " for one in coordinators}
        return all(row.held_up == REASON and row.owner.startswith(tuple(owners)) for row in rows)

    wait_for(parked, "every run to say why it waits")
    for one in coordinators:
        wait_for(lambda pid=one.pid: psutil.Process(pid).num_threads() < 8, "the runs' threads to end")


def test_more_waiting_runs_than_a_coordinator_can_drive_hold_no_thread_and_block_no_other(fleet, ledger):
    fleet.set(lease_seconds=10)
    runs = submit_waiting(fleet, ledger, MAX_RUNS + 2)
    fleet.start("worker", "--concurrency", 1)
    await_parking(ledger, runs, fleet.start("coordinator"))
    runnable = fleet.call("submit", fleet.study(design=ONE)).out.strip()
    fleet.call("wait", runnable, "--timeout", 60)


def test_waiting_runs_outlive_their_coordinator_take_requests_and_go_on_when_a_worker_joins(fleet, ledger):
    runs = submit_waiting(fleet, ledger, 8)
    await_parking(ledger, runs, first := fleet.start("coordinator"))
    first.signal(signal.SIGKILL)
    await_parking(ledger, runs, fleet.start("coordinator"))
    since = ledger.run(runs[0]).held_until
    wait_for(lambda: ledger.run(runs[0]).held_until > since + 1, "a parked run to be renewed")

    assert fleet.call("cancel", runs[0]).out == f"{runs[0]} is cancelled.\n"
    ledger.ask(runs[1], "cancel", {})
    wait_for(lambda: ledger.run(runs[1]).state == "cancelled", "a request to wake its run")
    assert ledger.run(runs[0]).owner is None

    fleet.start("worker", "--pool", "evaluate", "--queue", "gpu", "--concurrency", 1)
    for run in runs[2:]:
        assert fleet.call("wait", run, "--json", "--timeout", 60).json["spent"]["evaluations"] == 1
