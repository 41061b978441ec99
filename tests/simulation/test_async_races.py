"""Orders of events in an async search that are too rare for the simulation's usual number of seeds."""

import json

from support.playing import ok, planned, run_task
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import encode
from trialfleet_core.protocol.lane import Schedule
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Result
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.runner import Runner

FINISH = Schedule(stop="finish")


class Stepped:
    """A protocol that the test steps as the run loop does, and the record that it leaves."""

    def __init__(self, **design):
        study = planned(design={"kind": "async", **design})
        self.plan, self.blobs, self.receipts, self.results = study.plan, dict(study.blobs), [], []
        self.restart()

    def restart(self):
        steps = design_of(self.plan).steps(self.blobs.__getitem__)
        self.protocol = Protocol(steps, self.results, self.receipts, lambda names: map(self.blobs.get, names))

    def step(self, schedule):
        self.protocol.schedule(schedule)
        due = self.protocol.take()
        self.blobs |= due.payloads
        for entry in due.entries:
            self.receipts.append(Receipt(len(self.receipts), None, **vars(entry), epoch=1, at="", hash=""))
        self.protocol.committed()
        return due.tasks

    def settle(self, schedule):
        tasks = self.step(schedule)
        while not self.protocol.idle:
            tasks += self.step(schedule)
        return tasks

    def report(self, task, score=None):
        runner = Runner("test", BlobCache(None), limit_blas=False)
        body = run_task(runner, task, self.blobs) if score is None else encode(ok(score))
        if self.protocol.record(result := Result.of(task.key, body)):
            self.results.append(result)

    def assert_every_result_is_bound(self):
        assert self.receipts[-1].phase == "verdict"
        outputs = (json.loads(self.blobs[receipt.output]) for receipt in self.receipts[1:])
        assert sum(len(output["results"]) for output in outputs) == len(self.results)


def test_a_late_result_is_either_bound_or_refused_whenever_it_comes():
    recorded = set()
    for steps in range(5):
        run = Stepped(sample=2)
        lost, _ = run.settle(Schedule(2, window=2))
        run.protocol.schedule(FINISH)
        for _ in range(steps):
            run.step(FINISH)
        run.report(lost, 1)
        run.settle(FINISH)
        run.assert_every_result_is_bound()
        recorded.add(len(run.results))
    assert recorded == {0, 1}


def test_a_restart_that_ends_the_search_sooner_still_binds_the_results_of_its_last_decision():
    run, schedule = Stepped(sample=3, controls=0, patience=2), Schedule(4, window=4)
    best, worse, worst, forecast = sorted(run.settle(schedule), key=lambda task: task.phase)
    for task, score in ((worst, 1), (worse, 2), (best, 3), (forecast, None)):
        run.report(task, score)
    [allocate] = run.settle(schedule)
    run.report(allocate)
    # No receipt holds the order of these results, so they are now taken in the order of their picks.
    run.restart()
    run.settle(schedule)
    run.assert_every_result_is_bound()
