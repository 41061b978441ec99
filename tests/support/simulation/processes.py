"""The processes of a simulated fleet. The simulation lets each take a turn, in random order."""

import json
import threading
from functools import partial
from pathlib import Path

from trialfleet.ledger.fence import Fenced, FencedWriter
from trialfleet.scheduler.run_loop import RunLoop
from trialfleet_broker.interface import Claim, Member
from trialfleet_broker.received import ReceivedLog
from trialfleet_core.errors import Unreachable
from trialfleet_core.protocol.messages import AttemptMessage, Report, Update
from trialfleet_core.protocol.tasks import POOLS
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.plugins.live import LiveChannel
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.runner import Runner

LEASE = 10.0


class Crash(BaseException):
    """Raised where a coordinator's process dies."""


class Worker:
    """A worker with one slot. It follows the same steps as `TaskConsumer`."""

    def __init__(self, sim, name):
        self.sim, self.name = sim, name
        self.restart(0)

    @property
    def up(self):
        return self.sim.now >= self.down_until

    def restart(self, seconds):
        self.down_until = self.sim.now + seconds
        self.runner = Runner(self.name, BlobCache(None), limit_blas=False)
        self.received, self.accounted_in, self.waiting = ReceivedLog(self.name), None, None
        self.message, self.report, self.unread, self.generation = None, None, [], self.sim.broker.id

    def take_turn(self):
        sim, broker = self.sim, self.sim.broker
        if not self.up or sim.now < sim.outage_until:
            return
        if self.accounted_in != (generation := broker.generation()).id:
            self.accounted_in = generation.id
            if received := self.received.update(generation):
                broker.publish_received(received)
        broker.announce(Member(self.name, POOLS, 1), LEASE)
        if self.generation != broker.generation().id:
            self.generation, self.sent = broker.id, 0
            for message, report in self.unread:
                broker.publish(message, report)
        self.unread = [one for one in self.unread if broker.claims("", [one[0].attempt]) != [Claim.UNKNOWN]]
        if self.message:
            self._report_live()
        if self.message and (not broker.renew(self.message, self.name) or sim.now >= self.done_at):
            self._publish()
        if not self.message:
            self._take()

    def _receive(self):
        sim = self.sim
        if not (queues := [queue for queue in sim.broker.queues.values() if queue]):
            return None
        queue = sim.random.choice(queues)
        message = queue.pop(sim.random.randrange(len(queue)) if sim.injects("reorder") else 0)
        if sim.injects("repeat"):
            queue.append(message)
        if sim.injects("lose"):
            return None
        self.received.add(message.id)
        return message

    def _take(self):
        sim, broker = self.sim, self.sim.broker
        message = self.waiting or self._receive()
        claimed = broker.claim(message, f"{self.name} {sim.now}", self.name) if message else False
        self.waiting = message if claimed is None else None
        if not claimed:
            return
        sim.checks.started(message)
        self.message = message = AttemptMessage.decode(message.encode())
        self.done_at = sim.now + sim.random.choices([0, 1, 3, 1.6 * LEASE], [20, 6, 3, 1])[0]
        fetch, channel = partial(broker.fetch, ""), LiveChannel()
        report = self.runner.run(message, fetch, Slot(Path("unused")), threading.Event(), channel)
        self.records, self.sent = channel.records, 0
        self.done_at += sim.random.choice([0, 4, 4]) if self.records else 0
        report.started, report.ended = sim.now, self.done_at
        self.report = Report.decode(report.encode())
        sim.checks.spent(self.report.spent)

    def _report_live(self):
        """Records are spread evenly over the attempt. A pruned program stops at once, or not at all."""
        sim, message, report = self.sim, self.message, self.report
        share = min((sim.now - report.started + 1e-9) / (self.done_at - report.started + 1e-9), 1)
        made = int(share * len(self.records))
        if made > self.sent:
            update = Update(message.attempt, self.sent, self.records[self.sent : made])
            for _ in range(1 + sim.injects("repeat") - sim.injects("lose")):
                sim.broker.publish_update(message, Update.decode(update.encode()))
            self.sent = made
        if self.records and (answer := sim.broker.answer_to(message)) and answer.pruned:
            sim.checks.stopped(message)
            if sim.random.random() < 0.5:
                value = {
                    "status": "pruned",
                    "metrics": {},
                    "steps": [one.body for one in self.records[:made]],
                }
                report.results = dict.fromkeys(report.results, json.dumps(value))
                report.ended = self.done_at = sim.now

    def _publish(self):
        sim, message, report = self.sim, self.message, self.report
        if sim.now < self.done_at:  # it was told to stop
            stop = threading.Event()
            stop.set()
            fetch = partial(sim.broker.fetch, "")
            report = self.runner.run(message, fetch, Slot(Path("unused")), stop)
            report.spent, report.started, report.ended = self.report.spent, self.report.started, sim.now
        self.message = None
        self.unread.append((message, report))
        for _ in range(1 + sim.injects("repeat")):
            sim.broker.publish(message, report)
        if sim.injects("lose"):
            sim.broker.reports.popitem()


class FaultyConnection:
    """A coordinator's connection to the broker. At any call it can fail, or the process can stall or die."""

    def __init__(self, coordinator):
        self._coordinator, self._sim = coordinator, coordinator.sim

    def __getattr__(self, name):
        return partial(self._call, getattr(self._sim.broker, name))

    def send(self, messages):
        for queue, message in messages:
            self._sim.checks.sent(message)
            self._call(self._sim.broker.send, [(queue, message)])

    def receive(self, scope, wait_seconds):
        reports = list(self._call(self._sim.broker.receive, scope, wait_seconds).items())
        if reports and self._sim.injects("reorder"):
            reports = self._sim.random.sample(reports, self._sim.random.randint(1, len(reports)))
        return dict(reports)

    def _call(self, method, *arguments):
        sim = self._sim
        self._coordinator.may_crash_or_stall(0.03)
        if sim.now < sim.outage_until:
            raise Unreachable("the broker is down")
        answer = method(*arguments)
        if sim.injects("outage", 0.03):
            raise Unreachable("the answer was lost")
        return answer


class Coordinator:
    """It follows the same steps as `Owner` and the coordinator service."""

    def __init__(self, sim, name):
        self.sim, self.name = sim, name
        self.loop, self.frozen, self.takeovers = None, False, 0

    def take_turn(self):
        if self.frozen:
            return
        try:
            if self.loop is None:
                self._take()
            elif self.sim.now >= self.renew_at:
                self._hold()
            for _ in range(self.sim.random.choice([1, 1, 2])):
                if self.loop and not self.loop.over:
                    self.loop.step()
            if self.loop and self.loop.over:
                self._leave()
        except Fenced:
            self._leave()
        except Crash:
            self.loop = None

    def may_crash_or_stall(self, weight=1.0):
        """The process may die here, or freeze while the rest of the fleet goes on."""
        sim = self.sim
        if sim.injects("crash", weight):
            raise Crash
        if sim.injects("stall", weight):
            self.frozen = True
            sim.pass_time(sim.random.uniform(0.3, 2.5) * LEASE)
            self.frozen, sim.last_fault_at = False, max(sim.last_fault_at, sim.now)

    def _hold(self):
        self.renew_at = self.sim.now + LEASE / 4
        return self.sim.now >= self.sim.outage_until and self.lease.hold()

    def _take(self):
        sim = self.sim
        self.takeovers += 1
        self.lease = sim.broker.lease("", f"{self.name} {self.takeovers}", LEASE)
        if not (domain := self._hold()):
            return
        if (writer := sim.writer_class.take(sim.ledger, sim.run, self.name, domain, LEASE)) is None:
            self.lease.release()
            return
        writer.coordinator = self
        sim.epoch = self.epoch = writer.row.epoch
        self.loop = RunLoop(writer, FaultyConnection(self), LEASE, clock=sim, components=sim.components)

    def _leave(self):
        self.loop = None
        self.lease.release()


class ObservedWriter(FencedWriter):
    """Its coordinator may crash or stall before and after each write, and the checks see what it wrote."""

    def write(self, changes, after_seq):
        sim = self.coordinator.sim
        sim.at_commit()
        self.coordinator.may_crash_or_stall()
        self.commit(changes, after_seq)
        sim.checks.written(self, changes)
        sim.state = changes.run.get("state", sim.state)
        sim.at_commit()
        if any(receipt.phase == "prune" for receipt in changes.receipts):
            sim.prune_points.append(sim.commit_points)
        self.coordinator.may_crash_or_stall()

    def commit(self, changes, after_seq):
        super().write(changes, after_seq)
