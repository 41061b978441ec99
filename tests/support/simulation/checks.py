"""What must hold at every moment of a simulated run, and at its end."""

import json
from collections import Counter

from trialfleet.audit.verification import verify
from trialfleet.ledger.records import ACTIVE, AttemptState
from trialfleet.results.history import History
from trialfleet_broker.interface import Claim
from trialfleet_core.protocol.messages import message_id
from trialfleet_core.protocol.usage import Usage


class Checks:
    def __init__(self, sim):
        self.sim = sim
        self.starts = Counter()
        """How often a worker began each task."""
        self.actually_spent = Usage()
        self._picked, self._begun = set(), set()
        self._recorded, self._open, self._opened = {}, {}, set()

    def written(self, writer, changes):
        """Called once the ledger has taken `changes`, so all that is noted here is durable."""
        assert writer.row.epoch == self.sim.epoch, "fence: a former owner wrote"
        assert not (self.sim.cancel_seen and changes.opened), "cancel: a cancelled run sent more work"
        self.sim.cancel_seen |= self.sim.cancelling and "cancelled" in (changes.run.get("waiting") or "")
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
        outputs = [r.output for r in changes.receipts if r.phase not in ("forecast", "evaluate", "confirm")]
        for output in self.sim.ledger.payloads(outputs).values():
            self._picked.update(pick["key"] for pick in json.loads(output).get("picks", ()))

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
        reported = {report.attempt for report in broker.reports.values()}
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
        assert history.results == self._recorded, "once: a recorded result was lost or changed"
        assert not [attempt for attempt in history.attempts if attempt.state is AttemptState.OPEN]
        charged = sum((attempt.cost for attempt in history.attempts), Usage())
        assert min(vars(charged - self.actually_spent).values()) >= 0, "budget: spending is not on record"
        return history.findings["result_digest"]
