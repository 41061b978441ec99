"""`SIMULATION_SEEDS=100000` simulates that many seeds, and `SIMULATION_SEED=n` repeats one."""

import os
from collections import Counter
from dataclasses import replace

import pytest

from support.simulation.processes import ObservedWriter
from support.simulation.simulation import FAULTS
from support.simulation.simulator import ASYNC_STUDIES, Simulator
from trialfleet.ledger.fence import Fenced, FencedWriter
from trialfleet.ledger.records import LedgerWrite
from trialfleet.scheduler.dispatch import Dispatch
from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet.scheduler.live import LiveAttempts
from trialfleet.scheduler.run_loop import Components
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.usage import Usage

_ONE = os.environ.get("SIMULATION_SEED")
SEEDS = range(int(_ONE), int(_ONE) + 1) if _ONE else range(int(os.environ.get("SIMULATION_SEEDS") or 56))
BLOCKS = [SEEDS[start : start + 56] for start in range(0, len(SEEDS), 56)]
SERIAL_PRUNING, PARALLEL_PRUNING = ASYNC_STUDIES[-2:]


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    with Simulator(tmp_path_factory.mktemp("simulation")) as simulator:
        yield simulator


@pytest.mark.parametrize("seeds", BLOCKS, ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")
def test_every_guarantee_holds_under_faults(simulator, seeds):
    injected = {fault for seed in seeds for fault in simulator.simulate(seed).injected}
    assert len(seeds) < 56 or len(injected) >= len(FAULTS) - 1


@pytest.mark.parametrize(("study", "stride"), [(5, 1), (ASYNC_STUDIES[1], 7)], ids=["rounds", "async"])
def test_a_crash_before_or_after_a_commit_repeats_no_task(simulator, study, stride):
    """Both studies pause at their budget and are resumed, so those commits are among them."""
    for point in range(1, simulator.simulate(1, study, ()).commit_points + 1, stride):
        sim = simulator.simulate(1, study, (), crash_at=point)
        assert sim.injected == ["crash"]
        assert set(sim.checks.starts.values()) == {1}, f"after a crash at point {point}"


def test_a_crash_between_a_decision_to_prune_and_the_stop_changes_nothing(simulator):
    """`simulate` compares the result with that of the run without faults."""
    whole = simulator.simulate(1, SERIAL_PRUNING, ())
    assert len(whole.checks.pruned) >= 3
    for point in whole.prune_points[:3]:
        for crash_at in (point - 1, point):
            sim = simulator.simulate(1, SERIAL_PRUNING, (), crash_at=crash_at)
            assert sim.checks.pruned == whole.checks.pruned and set(sim.checks.starts.values()) == {1}


def test_no_task_starts_again_when_only_coordinators_and_the_broker_die(simulator):
    injected = Counter()
    for seed in range(14):
        sim = simulator.simulate(
            seed, faults=["crash", "empty", "outage", "repeat", "reorder", "unacknowledged"]
        )
        assert set(sim.checks.starts.values()) == {1}, f"seed {seed}"
        injected.update(sim.injected)
    assert injected["crash"] and injected["empty"]


def test_a_seed_gives_the_same_run_every_time(simulator):
    def trace(sim):
        attempts = [(a.tasks, a.state, a.epoch, a.host) for a in simulator.ledger.attempts(sim.run)]
        return sim.now, sim.injected, attempts

    first = trace(simulator.simulate(7, faults=FAULTS))
    assert (
        first == trace(simulator.simulate(7, faults=FAULTS)) != trace(simulator.simulate(13, faults=FAULTS))
    )


class ProtocolThatDoesNotWaitForCommits(Protocol):
    def take(self):
        due = super().take()
        while not self.idle:
            self.committed()
            more = super().take()
            due.tasks += more.tasks
            due.entries += more.entries
            due.payloads |= more.payloads
        return due


class WriterThatReturnsBeforeCommitting(ObservedWriter):
    def write(self, changes, after_seq):
        if not changes.receipts:
            super().write(changes, after_seq)


class WriterWithoutFence(ObservedWriter):
    def commit(self, changes, after_seq):
        try:
            super().commit(changes, after_seq)
        except Fenced:  # only the run's own row, because other rows would clash with the new owner's keys
            FencedWriter(self.ledger, self.ledger.run(self.row.id)).write(LedgerWrite(run=changes.run), 0)


class DispatchThatRefundsLostAttempts(Dispatch):
    def give_up(self, attempt, *arguments):
        super().give_up(attempt, *arguments)
        self.committed -= attempt.reserved if attempt.spent is None else Usage()


class AttemptsThatAreFoundLostLate(InFlightAttempts):
    def __init__(self, broker, ledger, run, lease_seconds):
        super().__init__(broker, ledger, run, 6 * lease_seconds)


class DispatchThatIgnoresParallel(Dispatch):
    def start(self, *arguments):
        self.most_evaluations = None
        return super().start(*arguments)


class ProtocolThatPicksAhead(Protocol):
    def schedule(self, schedule):
        super().schedule(replace(schedule, open_picks=3, window=2))


class ProtocolThatForgetsToDecide(Protocol):
    def schedule(self, schedule):
        super().schedule(replace(schedule, open_picks=0))


@pytest.mark.parametrize(
    ("components", "study", "message"),
    [
        (Components(dispatch=DispatchThatIgnoresParallel), 4, "parallel: "),
        (Components(protocol=ProtocolThatPicksAhead), 0, "digest: "),
        (Components(protocol=ProtocolThatForgetsToDecide), 3, "stands still"),
    ],
)
def test_the_simulation_notices_a_missing_guard_of_an_async_search(simulator, components, study, message):
    with pytest.raises((AssertionError, Corrupt), match=message):
        for seed in range(10):
            simulator.simulate(seed, ASYNC_STUDIES[study], faults=[], components=components)


class AttemptsThatAreRetriedAfterPruning(LiveAttempts):
    def without_attempt(self, now):
        return []


class AttemptsThatEscapeByFinishing(LiveAttempts):
    def judge_first(self, report):
        return False


@pytest.mark.parametrize(
    ("live", "study", "faults", "message"),
    [
        (AttemptsThatAreRetriedAfterPruning, PARALLEL_PRUNING, ["kill", "cancel"], "sent again"),
        (AttemptsThatEscapeByFinishing, SERIAL_PRUNING, [], "digest: "),
    ],
)
def test_the_simulation_notices_a_missing_guard_of_pruning(simulator, live, study, faults, message):
    with pytest.raises(AssertionError, match=message):
        for seed in range(50):
            simulator.simulate(seed, study, faults, components=Components(live=live))


@pytest.mark.parametrize(
    ("without_guard", "faults", "message"),
    [
        ({"components": Components(protocol=ProtocolThatDoesNotWaitForCommits)}, [], "was sent.* before"),
        ({"writer_class": WriterThatReturnsBeforeCommitting}, [], "order: "),
        ({"writer_class": WriterWithoutFence}, ["expire"], "fence: "),
        ({"components": Components(dispatch=DispatchThatRefundsLostAttempts)}, ["kill"], "budget: "),
        ({"components": Components(in_flight=AttemptsThatAreFoundLostLate)}, ["kill"], "recovery: "),
    ],
)
def test_the_simulation_notices_a_missing_guard(simulator, without_guard, faults, message):
    with pytest.raises((AssertionError, Corrupt), match=message):
        for seed in range(50):
            simulator.simulate(seed, study=4, faults=faults, **without_guard)
