"""One simulated run: its clock, its faults, and a user who cancels, resumes and finishes it."""

import math
from decimal import Decimal
from random import Random

from support.simulation.broker import SimulatedBroker
from support.simulation.checks import Checks
from support.simulation.processes import LEASE, Coordinator, Crash, ObservedWriter, Worker
from trialfleet.scheduler import running
from trialfleet.scheduler.run_loop import Components
from trialfleet_core.study.spec import Budget

FAULTS = (
    "lose",  # a message to a worker, or a report
    "repeat",
    "reorder",
    "empty",  # the broker
    "outage",
    "kill",  # a worker
    "freeze",
    "crash",  # a coordinator
    "stall",
    "expire",  # the lease of a live owner
    "unacknowledged",  # a commit succeeds, and its answer is lost
    "plugin",  # a plug-in raises a `Fault`
    "cancel",
    "finish",  # of an async search
)
_MAX_SECONDS = 400 * LEASE


class Simulation:
    """Faults come in periods. Within two leases of the last fault, the fleet must have recovered."""

    def __init__(
        self, ledger, planned, seed, faults=(), crash_at=None, components=None, writer_class=ObservedWriter
    ):
        """`components` and `writer_class` let a test run the loop with one of its guards removed."""
        self.components, self.writer_class = components or Components(), writer_class
        self.ledger, self.random, self.now = ledger, Random(seed), 1000.0
        self.rates = {fault: self.random.choice([0.02, 0.05, 0.15]) for fault in faults}
        self.fault_periods, self.faults_until, self.next_faults_at = (
            3,
            0,
            self.now + self.random.uniform(0, LEASE),
        )
        self.last_fault_at, self.outage_until = -math.inf, 0
        self.injected, self.recoveries, self.prune_points = [], [], []
        self.crash_at, self.commit_points = crash_at, 0
        self.broker, self.checks = SimulatedBroker(lambda: self.now), Checks(self)
        self.broker.born = self.now - self.random.choice([0, 10 * LEASE])
        self.config, self.budget = planned.config, planned.config.budget
        self.state, self.epoch, self._recovered_from = "queued", 0, -math.inf
        self.cancelling = self.cancel_seen = False
        self.plan, self.paced = planned.plan, planned.plan.design.kind == "async"
        self.run = running.submit(ledger, planned).id
        self.workers = [Worker(self, f"worker {n}") for n in range(self.random.randint(1, 4))]
        self.coordinators = [Coordinator(self, f"coordinator {n}") for n in range(3)]

    @property
    def depends_on_timing(self):
        return self.paced and (self.config.parallel != 1 or self.config.finish)

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        """With the two methods above, this is the run loop's clock. Only `pass_time` moves it."""

    def injects(self, fault, weight=1.0):
        """Decide at random whether this fault happens now."""
        if self.now >= self.faults_until or self.random.random() >= self.rates.get(fault, 0) * weight:
            return False
        self.injected.append(fault)
        self.last_fault_at = max(self.last_fault_at, self.now)
        return True

    def at_commit(self):
        """Called before and after each commit."""
        self.commit_points += 1
        if self.commit_points == self.crash_at:
            self.injected.append("crash")
            self.last_fault_at = self.now
            raise Crash

    def simulate(self):
        """Bring the run to its end, and return its result digest."""
        deadline = self.now + _MAX_SECONDS
        while self.state != "finished":
            assert self.now < deadline, "recovery: the run makes no progress"
            self.pass_time(0)
        return self.checks.ended()

    def pass_time(self, seconds):
        until = self.now + seconds
        while self.now <= until:
            self.now += self.random.choice([0.05, 0.5, 0.75, 0.75])
            self._inject_fleet_faults()
            processes = [*self.workers, *self.coordinators]
            for process in self.random.sample(processes, len(processes)):
                process.take_turn()
            self._time_recovery()
            self.checks.moving()
            self._act_as_user()

    def _inject_fleet_faults(self):
        if self.fault_periods and self.now >= self.next_faults_at:
            self.fault_periods -= 1
            self.faults_until = self.now + self.random.uniform(0.2, 2) * LEASE
            self.next_faults_at = self.faults_until + self.random.uniform(0, 4) * LEASE
        worker, seconds = self.random.choice(self.workers), self.random.uniform(0.1, 2.5) * LEASE
        if self.injects("empty", 0.5):
            self.broker.empty()
        if self.injects("outage", 0.3):
            self.outage_until = max(self.outage_until, self.now + seconds)
            self.last_fault_at = max(self.last_fault_at, self.outage_until)
        if self.injects("kill"):
            worker.restart(seconds)
        if self.injects("freeze"):
            worker.down_until = max(worker.down_until, self.now + seconds)
        if self.injects("expire"):
            self.broker.leases.clear()

    def _time_recovery(self):
        if all(coordinator.frozen for coordinator in self.coordinators):
            self.last_fault_at = max(self.last_fault_at, self.now)
        if self._recovered_from < self.last_fault_at < self.now:
            self.recoveries.append(leases := (self.now - self.last_fault_at) / LEASE)
            assert leases <= 2, "recovery: work has not resumed two leases after the last fault"
            if self.checks.recovered():
                self._recovered_from = self.last_fault_at

    def _act_as_user(self):
        """Cancel now and then, and resume whatever halts, with a larger budget if that was the cause."""
        if self.paced and not self.config.finish and self.injects("finish", 0.3):
            self._finish()
        elif self.state in ("cancelled", "paused"):
            if "budget" in (self.ledger.run(self.run).reason or ""):
                self.budget = Budget(
                    evaluations=self.budget.evaluations + self.random.randint(1, 12),
                    usd=self.budget.usd and self.budget.usd + Decimal("0.2"),
                )
            self._resume()
        elif self.injects("cancel", 0.5):
            self.cancelling = self.ledger.ask(self.run, "cancel", {})
        elif self.cancelling and self.injects("cancel"):
            self._resume()

    def _finish(self):
        self.config = self.config.model_copy(update={"finish": True})
        if running.finish(self.ledger, self.ledger.run(self.run)):
            self.state, self.cancelling, self.cancel_seen = "queued", False, False

    def _resume(self):
        config = self.config.model_copy(update={"budget": self.budget})
        if self.ledger.ask(self.run, "resume", {"controls": config.to_json()}):
            self.state, self.cancelling, self.cancel_seen = "queued", False, False
