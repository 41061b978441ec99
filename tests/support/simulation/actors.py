"""The processes of a simulated fleet. Each acts when the world gives it a turn."""

import threading
from functools import partial
from pathlib import Path

from trialfleet.ledger.fence import Fenced, FencedWriter
from trialfleet.scheduler.run_loop import RunLoop
from trialfleet_broker.interface import Claim, Member
from trialfleet_core.errors import Unreachable
from trialfleet_core.protocol.messages import AttemptMessage, Report
from trialfleet_core.protocol.tasks import POOLS
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.runner import Runner

LEASE = 10.0


class Crash(BaseException):
    """The end of a coordinator's process."""


class Worker:
    """One slot, which does what an `TaskConsumer` does."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.restart(0)

    @property
    def awake(self):
        return self.world.now >= self.asleep_until

    def restart(self, seconds):
        self.asleep_until = self.world.now + seconds
        self.runner = Runner(self.name, BlobCache(None))
        self.message, self.report, self.unread, self.generation = None, None, [], self.world.broker.id

    def turn(self):
        world, broker = self.world, self.world.broker
        if not self.awake or world.now < world.outage_until:
            return
        broker.announce(Member(self.name, POOLS, 1), LEASE)
        if self.generation != broker.generation().id:
            self.generation = broker.id
            for message, report in self.unread:
                broker.publish(message, report)
        self.unread = [one for one in self.unread if broker.claims("", [one[0].attempt]) != [Claim.UNKNOWN]]
        if self.message and (not broker.renew(self.message, self.name) or world.now >= self.done_at):
            self._publish()
        if not self.message:
            self._take()

    def _take(self):
        world, broker = self.world, self.world.broker
        if not (queues := [queue for queue in broker.queues.values() if queue]):
            return
        queue = world.random.choice(queues)
        message = queue.pop(world.random.randrange(len(queue)) if world.strikes("reorder") else 0)
        if world.strikes("repeat"):
            queue.append(message)
        if world.strikes("lose") or not broker.claim(message, f"{self.name} {world.now}"):
            return
        world.checks.started(message)
        self.message = message = AttemptMessage.decode(message.encode())
        self.done_at = world.now + world.random.choices([0, 1, 3, 1.6 * LEASE], [20, 6, 3, 1])[0]
        report = self.runner.run(message, partial(broker.fetch, ""), Slot(Path("unused")), threading.Event())
        self.report = Report.decode(report.encode())
        world.checks.spent(self.report.spent)

    def _publish(self):
        world, message, report = self.world, self.message, self.report
        if world.now < self.done_at:  # it was told to stop
            stop = threading.Event()
            stop.set()
            fetch = partial(world.broker.fetch, "")
            report = self.runner.run(message, fetch, Slot(Path("unused")), stop)
            report.spent = self.report.spent
        self.message = None
        self.unread.append((message, report))
        for _ in range(1 + world.strikes("repeat")):
            world.broker.publish(message, report)
        if world.strikes("lose"):
            world.broker.reports.popitem()


class Line:
    """A coordinator's line to the broker. It can fail, or the process can stall or die, at any call."""

    def __init__(self, coordinator):
        self._coordinator, self._world = coordinator, coordinator.world

    def __getattr__(self, name):
        return partial(self._call, getattr(self._world.broker, name))

    def send(self, messages):
        for queue, message in messages:
            self._world.checks.sent(message)
            self._call(self._world.broker.send, [(queue, message)])

    def receive(self, scope, wait_seconds):
        reports = list(self._call(self._world.broker.receive, scope, wait_seconds).items())
        if reports and self._world.strikes("reorder"):
            reports = self._world.random.sample(reports, self._world.random.randint(1, len(reports)))
        return dict(reports)

    def _call(self, method, *arguments):
        world = self._world
        self._coordinator.hazard(0.03)
        if world.now < world.outage_until:
            raise Unreachable("the broker is away")
        answer = method(*arguments)
        if world.strikes("outage", 0.03):
            raise Unreachable("the answer was lost")
        return answer


class Coordinator:
    """It does what an `Owner` and the service around it do."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.loop, self.frozen, self.lives = None, False, 0

    def turn(self):
        if self.frozen:
            return
        try:
            if self.loop is None:
                self._take()
            elif self.world.now >= self.renew_at:
                self._hold()
            for _ in range(self.world.random.choice([1, 1, 2])):
                if self.loop and not self.loop.over:
                    self.loop.step()
            if self.loop and self.loop.over:
                self._leave()
        except Fenced:
            self._leave()
        except Crash:
            self.loop = None

    def hazard(self, weight=1.0):
        """A moment at which the process may die, or freeze while the world goes on without it."""
        world = self.world
        if world.strikes("crash", weight):
            raise Crash
        if world.strikes("stall", weight):
            self.frozen = True
            world.pass_time(world.random.uniform(0.3, 2.5) * LEASE)
            self.frozen, world.troubled_at = False, max(world.troubled_at, world.now)

    def _hold(self):
        self.renew_at = self.world.now + LEASE / 4
        return self.world.now >= self.world.outage_until and self.lease.hold()

    def _take(self):
        world = self.world
        self.lives += 1
        self.lease = world.broker.lease("", f"{self.name} {self.lives}", LEASE)
        if not (domain := self._hold()):
            return
        if (writer := FencedWriter.take(world.ledger, world.run, self.name, domain, LEASE)) is None:
            self.lease.release()
            return
        writer.write = partial(self._write, writer, writer.write)
        world.epoch = self.epoch = writer.row.epoch
        self.loop = RunLoop(writer, Line(self), LEASE, lambda: world.now)

    def _write(self, writer, write, changes, after_seq):
        self.world.at_commit()
        self.hazard()
        write(changes, after_seq)
        self.world.checks.written(writer, changes)
        self.world.state = changes.run.get("state", self.world.state)
        self.world.at_commit()
        self.hazard()

    def _leave(self):
        self.loop = None
        self.lease.release()
