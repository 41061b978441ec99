"""A model of the Redis broker. tests/fleet/test_brokers.py runs the same tests on it and on Redis."""

from collections import defaultdict
from itertools import count

from trialfleet_broker.interface import Broker, Claim, Generation


class SimulatedLease:
    def __init__(self, broker, scope, owner, seconds):
        self.broker, self.scope, self.owner, self.seconds = broker, scope, owner, seconds

    def hold(self):
        holder, expiry = self.broker.leases.get(self.scope, (None, 0))
        if holder != self.owner and expiry > self.broker.clock():
            return None
        self.broker.leases[self.scope] = self.owner, self.broker.clock() + self.seconds
        return "simulated"

    def release(self):
        if self.broker.leases.get(self.scope, [None])[0] == self.owner:
            del self.broker.leases[self.scope]


class SimulatedBroker(Broker):
    """It serves one run, so it ignores scopes."""

    def __init__(self, clock):
        self.clock = clock
        self._numbers = count()
        self.empty()

    def empty(self):
        self.id, self.born = str(next(self._numbers)), None
        self.queues = defaultdict(list)
        self.leases, self.listed, self.blobs, self.states, self.reports = {}, {}, {}, {}, {}
        self.stopped, self.answers, self.admitted, self.accounts = 0, {}, None, {}

    def generation(self):
        self.born = self.born or self.clock()  # as in Redis, its age counts from the first request
        return Generation(self.id, self.clock() - self.born)

    def members(self):
        return [member for member, expiry in self.listed.values() if expiry > self.clock()]

    def announce(self, member, seconds):
        self.listed[member.name] = member, self.clock() + seconds

    def problems(self):
        return []

    def announce_problem(self, problem, seconds):
        """Simulated workers have no machine that could fail."""

    def lease(self, scope, owner, seconds):
        return SimulatedLease(self, scope, owner, seconds)

    def put(self, scope, blobs):
        self.blobs |= blobs

    def send(self, messages):
        self.admitted = self.admitted or (0, ())
        for queue, message in messages:
            self.states.setdefault(message.attempt, Claim.OFFERED)
            self.queues[queue].append(message)

    def admit(self, scope, epoch, workers):
        latest = self.admitted[0] if self.admitted else 0
        if epoch == latest or (epoch > latest and workers is not None):
            self.admitted = epoch, workers if workers is None else set(workers)

    def received(self):
        return dict(self.accounts)

    def publish_received(self, received):
        self.accounts[received.worker] = received

    def queued(self, queue):
        return {message.id for message in self.queues[queue]}

    def claims(self, scope, attempts):
        states = (self.states.get(attempt, Claim.UNKNOWN) for attempt in attempts)
        return [
            state if isinstance(state, Claim) else Claim.HELD if state[1] > self.clock() else Claim.LAPSED
            for state in states
        ]

    def withdraw(self, scope, attempt):
        return self.states.get(attempt) is Claim.OFFERED and bool(self.states.pop(attempt))

    def stop(self, scope, last):
        self.stopped = max(self.stopped, last)

    def receive(self, scope, wait_seconds):
        return dict(self.reports)

    def answer(self, scope, answers):
        self.answers |= answers

    def forget(self, scope, entries, attempts, blobs):
        for store, keys in (
            (self.reports, entries),
            (self.states, attempts),
            (self.answers, attempts),
            (self.blobs, blobs),
        ):
            for key in keys:
                store.pop(key, None)

    def clear(self, scope):
        self.blobs, self.states, self.answers, self.stopped, self.admitted = {}, {}, {}, 0, None

    def claim(self, message, token, worker=None):
        state, admitted = self.states.get(message.attempt), self.admitted and self.admitted[1]
        on_offer = state is Claim.OFFERED and message.attempt > self.stopped
        if on_offer and worker and admitted is not None and worker not in admitted:
            return None
        mine = state is Claim.OFFERED or (isinstance(state, tuple) and state[0] == token)
        return mine and message.attempt > self.stopped and self.renew(message, token)

    def renew(self, message, token):
        if self.states.get(message.attempt) is not Claim.DONE:
            self.states[message.attempt] = token, self.clock() + message.lease_seconds
        return message.attempt > self.stopped

    def fetch(self, scope, digest):
        return self.blobs.get(digest)

    def publish(self, message, report):
        self.reports[str(next(self._numbers))] = report
        self.states[message.attempt] = Claim.DONE

    def publish_update(self, message, update):
        self.reports[str(next(self._numbers))] = update

    def answer_to(self, message):
        return self.answers.get(message.attempt)
