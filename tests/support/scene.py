"""A run of real programs that stands still halfway, so that a test can disturb it there."""

import re
from collections import Counter
from contextlib import suppress

import psutil

from support.servers import wait_for
from trialfleet.ledger.records import AttemptState
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History

DESIGN = {"sample": 6, "batch": 1, "rounds": 1}
EVALUATIONS = 9
_BEFORE_THE_GATE = 2


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def slot_of(worker, program):
    """The worker's child under which a program runs."""
    return next(parent for parent in psutil.Process(program).parents() if parent.ppid() == worker.pid)


def broker_keys(server):
    """The keys that belong to runs."""
    return [key for key in server.client.keys("*") if re.match(rb"trialfleet:[0-9a-f]{32}:", key)]


class Scene:
    def __init__(self, desk, undisturbed):
        self.desk, self.undisturbed = desk, undisturbed
        self.ledger = Ledger(desk.env["TRIALFLEET_LEDGER"])
        self.kept = {}
        desk.shut_gate(after=_BEFORE_THE_GATE)

    def submit(self, budget=None, **keys):
        study = self.desk.study(design=DESIGN, evaluator=self.desk.program(**keys), budget=budget)
        self.run = self.desk.call("submit", study).out.strip()

    def begin(self, *coordinator_flags, **keys):
        """Start a coordinator and a worker, and wait until two results are in and two programs running."""
        self.submit(**keys)
        self.coordinator = self.desk.start("coordinator", *coordinator_flags)
        self.worker = self.desk.start("worker", "--concurrency", 2)
        self.halfway()

    def halfway(self, running=2):
        wait_for(lambda: len(self.desk.starts()) >= _BEFORE_THE_GATE + running, "programs to start")
        wait_for(lambda: len(self.results()) == _BEFORE_THE_GATE, "the first results")
        self.kept = self.results()

    @property
    def row(self):
        return self.ledger.run(self.run)

    def results(self):
        return {result.key: result for result, _ in self.ledger.results(self.run)}

    def attempts(self, state=None):
        return [attempt for attempt in self.ledger.attempts(self.run) if state in (None, attempt.state)]

    def programs(self):
        """The process ids of those that stand at the gate."""
        return [pid for _, pid in self.desk.starts()[_BEFORE_THE_GATE:] if alive(pid)]

    def await_owner(self, process):
        wait_for(lambda: f"process {process.pid} " in (self.row.owner or ""), "a coordinator to take the run")

    def await_losses(self, count):
        wait_for(lambda: len(self.attempts(AttemptState.LOST)) >= count, "attempts to be given up")

    def finish(self, repeated=None):
        """Let the run end, and check that it ends as if nothing had happened.

        `repeated` is how many evaluations were started again, if the test is about that.
        """
        (self.desk.folder / "gate").unlink(missing_ok=True)
        summary = self.desk.call("wait", self.run, "--json", "--timeout", 150).json
        assert (summary["result_digest"], summary["evaluations"]) == (self.undisturbed, EVALUATIONS)
        self.desk.call("verify", self.run, "--head", summary["head"])
        assert self.kept.items() <= self.results().items()
        started = Counter(seed for seed, _ in self.desk.starts())
        tasks = History(self.ledger, self.row).tasks("evaluate")
        assert [started[t.args["seed"]] for _, t in tasks if t.key in self.kept] == [1] * len(self.kept)
        assert len(started) == EVALUATIONS
        assert repeated is None or started.total() == EVALUATIONS + repeated
        return summary
