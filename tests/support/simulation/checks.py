"""What must hold at every moment of a simulated run, and at its end."""

import json
from collections import Counter

from support.simulation.processes import LEASE
from trialfleet.audit.recompute import recompute
from trialfleet.audit.verification import verify
from trialfleet.ledger.records import ACTIVE, AttemptState
from trialfleet.results.history import History
from trialfleet_broker.interface import Claim
from trialfleet_core.protocol.messages import Report, message_id
from trialfleet_core.protocol.usage import Usage


class Checks:
    def __init__(self, sim):
        self.sim = sim
        self.starts = Counter()
        """How often a worker began each task."""
        self.actually_spent = Usage()
        self.pruned = {}
        """The step at which each evaluation was pruned, by key."""
        self._picked, self._begun = set(), set()
        self._recorded, self._open, self._opened = {}, {}, set()
        self._moved_at, self._closed = sim.now, False

    def written(self, writer, changes):
        """Called once the ledger has taken `changes`, so all that is noted here is durable."""
        assert writer.row.epoch == self.sim.epoch, "fence: a former owner wrote"
        assert not (self.sim.cancel_seen and changes.opened), "cancel: a cancelled run sent more work"
        self.sim.cancel_seen |= self.sim.cancelling and "cancelled" in (changes.run.get("waiting") or "")
        self._check_pruning(changes)
        for result in changes.results:
            assert self._recorded.setdefault(result.key, result) is result, (
                "once: a result was recorded twice"
            )
        for attempt in changes.opened:
            assert self._recorded.keys().isdisjoint(attempt.tasks), "once: a recorded task was sent again"
            self._open[attempt.number] = attempt
            self._opened.add(attempt.number)
        for attempt in changes.closed:
            self._open.pop(attempt.number, None)
            assert attempt.state is not AttemptState.WITHDRAWN or attempt.number not in self._begun, (
                "a withdrawn attempt had started"
            )
        if changes.results or changes.receipts or changes.opened or changes.closed or changes.applied:
            self._moved_at = self.sim.now
        if self.sim.paced:
            self._check_pacing(changes)
        outputs = [r.output for r in changes.receipts if r.phase not in ("forecast", "evaluate", "confirm")]
        for output in self.sim.ledger.payloads(outputs).values():
            self._picked.update(pick["key"] for pick in json.loads(output).get("picks", ()))

    def _check_pruning(self, changes):
        outputs = [receipt.output for receipt in changes.receipts if receipt.phase == "prune"]
        for output in map(json.loads, self.sim.ledger.payloads(outputs).values()):
            assert output["key"] not in self.pruned.keys() | self._recorded.keys(), "prune: decided too late"
            self.pruned[output["key"]] = output["step"]
        for result in changes.results:
            value = result.value
            last = value["steps"][-1]["step"] if value.get("status") == "pruned" else None
            assert last == self.pruned.get(result.key), "prune: a result is not what was decided"
        for attempt in changes.opened:
            assert self.pruned.keys().isdisjoint(attempt.tasks), "prune: a pruned evaluation was sent again"

    def stopped(self, message):
        key = message.tasks[0].key
        assert key in self.pruned or key in self._recorded, "prune: a program was stopped before the receipt"

    def _check_pacing(self, changes):
        self._closed |= any(receipt.phase == "close" for receipt in changes.receipts)
        self._closed |= changes.run.get("config", {}).get("finish", False)
        assert not self._closed or all(attempt.phase == "confirm" for attempt in changes.opened), (
            "finish: a search that was ending sent more work"
        )
        evaluating = sum(attempt.phase in ("evaluate", "confirm") for attempt in self._open.values())
        assert evaluating <= (self.sim.config.parallel or evaluating), (
            "parallel: too many evaluations at once"
        )

    def moving(self):
        """No task takes longer than 1.6 leases, and recovery takes two."""
        quiet = self.sim.now - max(self._moved_at, self.sim.last_fault_at)
        assert quiet <= 4 * LEASE, "recovery: the run stands still"

    def sent(self, message):
        if message.phase in ("evaluate", "confirm"):
            picked = self._picked.issuperset(task.key for task in message.tasks)
            assert picked, "order: an evaluation was sent before its pick was committed"
        assert message.attempt in self._opened, "an attempt was sent before it was recorded"

    def started(self, message):
        assert message.attempt not in self._begun, "once: an attempt ran twice"
        self._begun.add(message.attempt)
        self.starts.update(task.key for task in message.tasks)

    def spent(self, usage):
        self.actually_spent += usage
        assert not self.actually_spent.exceeds(self.sim.budget), "budget: workers spent more than it allows"

    def recovered(self):
        """Whether the run has a live owner, and every open attempt is queued, running or reported."""
        sim, broker = self.sim, self.sim.broker
        if not any(one.loop and not one.frozen and one.epoch == sim.epoch for one in sim.coordinators):
            return sim.ledger.run(sim.run).state != "running"
        running = {worker.message.attempt for worker in sim.workers if worker.message and worker.up}
        reported = {report.attempt for report in broker.reports.values() if isinstance(report, Report)}
        return all(
            broker.claims("", [number]) == [Claim.OFFERED]
            and message_id(sim.ledger.uuid, sim.run, number) in broker.queued(attempt.queue)
            for number, attempt in self._open.items()
            if number not in running | reported
        )

    def ended(self):
        """Return the run's result digest."""
        history = History(self.sim.ledger, self.sim.ledger.run(self.sim.run))
        assert history.row.state not in ACTIVE
        verify(history)
        recomputed = recompute(history)
        assert recomputed.verdict and not recomputed.gaps
        if self.sim.paced:
            self._check_search(history)
        assert not [row for row in self.sim.ledger.live_records(self.sim.run) if row.key in self._recorded]
        assert history.results == self._recorded, "once: a recorded result was lost or changed"
        assert not [attempt for attempt in history.attempts if attempt.state is AttemptState.OPEN]
        charged = sum((attempt.cost for attempt in history.attempts), Usage())
        assert min(vars(charged - self.actually_spent).values()) >= 0, "budget: spending is not on record"
        return history.findings["result_digest"]

    def _check_search(self, history):
        picks = [
            pick
            for receipt in history.receipts
            if receipt.phase in ("sample", "allocate")
            for pick in json.loads(history.payload(receipt.output))["picks"]
        ]
        assert len({pick["option"] for pick in picks}) == len(picks), "once: an option was picked twice"
        design, findings = self.sim.plan.design, history.findings
        assert findings["evaluations"] == len(self._picked & self._recorded.keys()), (
            "once: an outcome is hidden"
        )
        assert len(picks) <= design.evaluations
        assert findings["verdict"]["control_evaluations"] <= design.controls
        if findings["stopped_by"] in ("evaluations", "options"):
            assert self._picked <= self._recorded.keys(), "a pick was never measured"
