"""One simulated run: its clock, its storms, and the person who steers it."""

import math
from decimal import Decimal
from random import Random

from support.simulation.actors import LEASE, Coordinator, Crash, Worker
from support.simulation.broker import SimulatedBroker
from support.simulation.checks import Checks
from trialfleet.scheduler import running
from trialfleet_core.study.spec import Budget

FAULTS = (
    "lose",  # an order or a report
    "repeat",
    "reorder",
    "empty",  # the broker
    "outage",
    "kill",  # a worker
    "freeze",
    "crash",  # a coordinator
    "stall",
    "usurp",  # a live owner's lease runs out
    "unacknowledged",  # a commit
    "flake",  # a plug-in's passing fault
    "cancel",
)
_ENOUGH_SECONDS = 400 * LEASE


class World:
    """Storms alternate with calms, and two leases into each calm the fleet must have recovered."""

    def __init__(self, ledger, planned, seed, faults=(), storms=3, crash_at=None):
        self.ledger, self.random, self.now = ledger, Random(seed), 1000.0
        self.rates = {fault: self.random.choice([0.02, 0.05, 0.15]) for fault in faults}
        self.storms, self.storm_until, self.calm_until = storms, 0, self.now + self.random.uniform(0, LEASE)
        self.troubled_at, self.outage_until = -math.inf, 0
        self.struck, self.recoveries = [], []
        self.crash_at, self.commit_points = crash_at, 0
        self.broker, self.checks = SimulatedBroker(lambda: self.now), Checks(self)
        self.broker.born = self.now - self.random.choice([0, 10 * LEASE])
        self.config, self.budget = planned.config, planned.config.budget
        self.state, self.epoch, self._recovered_from = "queued", 0, -math.inf
        self.cancelling = self.cancel_seen = False
        self.run = running.submit(ledger, planned).id
        self.workers = [Worker(self, f"worker {n}") for n in range(self.random.randint(1, 4))]
        self.coordinators = [Coordinator(self, f"coordinator {n}") for n in range(3)]

    def strikes(self, fault, weight=1.0):
        if self.now >= self.storm_until or self.random.random() >= self.rates.get(fault, 0) * weight:
            return False
        self.struck.append(fault)
        self.troubled_at = max(self.troubled_at, self.now)
        return True

    def at_commit(self):
        """Called before and after each commit."""
        self.commit_points += 1
        if self.commit_points == self.crash_at:
            self.struck.append("crash")
            self.troubled_at = self.now
            raise Crash

    def play(self):
        """Bring the run to its end, and return its result digest."""
        deadline = self.now + _ENOUGH_SECONDS
        while self.state != "finished":
            assert self.now < deadline, "recovery: the run stands still"
            self.pass_time(0)
        return self.checks.ended()

    def pass_time(self, seconds):
        until = self.now + seconds
        while self.now <= until:
            self.now += self.random.choice([0.05, 0.5, 0.75, 0.75])
            self._weather()
            actors = [*self.workers, *self.coordinators]
            for actor in self.random.sample(actors, len(actors)):
                actor.turn()
            self._time_recovery()
            self._steer()

    def _weather(self):
        if self.storms and self.now >= self.calm_until:
            self.storms -= 1
            self.storm_until = self.now + self.random.uniform(0.2, 2) * LEASE
            self.calm_until = self.storm_until + self.random.uniform(0, 4) * LEASE
        worker, seconds = self.random.choice(self.workers), self.random.uniform(0.1, 2.5) * LEASE
        if self.strikes("empty", 0.5):
            self.broker.empty()
        if self.strikes("outage", 0.3):
            self.outage_until = max(self.outage_until, self.now + seconds)
            self.troubled_at = max(self.troubled_at, self.outage_until)
        if self.strikes("kill"):
            worker.restart(seconds)
        if self.strikes("freeze"):
            worker.asleep_until = max(worker.asleep_until, self.now + seconds)
        if self.strikes("usurp"):
            self.broker.leases.clear()

    def _time_recovery(self):
        if all(coordinator.frozen for coordinator in self.coordinators):
            self.troubled_at = max(self.troubled_at, self.now)
        if self._recovered_from < self.troubled_at < self.now:
            self.recoveries.append(leases := (self.now - self.troubled_at) / LEASE)
            assert leases <= 2, "recovery: work has not resumed two leases after the last fault"
            if self.checks.recovered():
                self._recovered_from = self.troubled_at

    def _steer(self):
        """Cancel now and then, and resume whatever halts, with a larger budget if that was the cause."""
        if self.state in ("cancelled", "paused"):
            if "budget" in (self.ledger.run(self.run).reason or ""):
                self.budget = Budget(
                    evaluations=self.budget.evaluations + self.random.randint(1, 12),
                    usd=self.budget.usd and self.budget.usd + Decimal("0.2"),
                )
            self._resume()
        elif self.strikes("cancel", 0.5):
            self.cancelling = self.ledger.ask(self.run, "cancel", {})
        elif self.cancelling and self.strikes("cancel"):
            self._resume()

    def _resume(self):
        config = self.config.model_copy(update={"budget": self.budget})
        if self.ledger.ask(self.run, "resume", {"controls": config.to_json()}):
            self.state, self.cancelling, self.cancel_seen = "queued", False, False
