"""`SIMULATION_SEEDS=100000` plays that many seeds, and `SIMULATION_SEED=n` replays one."""

import os
from collections import Counter

import pytest
import sqlalchemy as sa

from support.simulation.stage import STUDIES, Stage
from support.simulation.world import FAULTS
from trialfleet.ledger import fence
from trialfleet.ledger.schema import runs
from trialfleet.scheduler.dispatch import Dispatch
from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet.scheduler.run_loop import RunLoop
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.usage import Usage

_ONE = os.environ.get("SIMULATION_SEED")
SEEDS = range(int(_ONE), int(_ONE) + 1) if _ONE else range(int(os.environ.get("SIMULATION_SEEDS") or 200))
BLOCKS = [SEEDS[start : start + 50] for start in range(0, len(SEEDS), 50)]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("simulation")) as stage:
        yield stage


@pytest.mark.parametrize("seeds", BLOCKS, ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")
def test_every_guarantee_holds_through_storms(stage, seeds):
    struck = {fault for seed in seeds for fault in stage.play(seed).struck}
    assert len(seeds) < 50 or len(struck) >= len(FAULTS) - 1


def test_a_crash_before_or_after_any_commit_repeats_no_task(stage):
    study = len(STUDIES) - 1  # it pauses at its budget and is resumed, so those commits are among them
    for point in range(1, stage.play(1, study, ()).commit_points + 1):
        world = stage.play(1, study, (), crash_at=point)
        assert world.struck == ["crash"]
        assert set(world.checks.starts.values()) == {1}, f"after a crash at point {point}"


def test_no_task_starts_again_when_only_coordinators_and_the_broker_die(stage):
    struck = Counter()
    for seed in range(18):
        world = stage.play(seed, faults=["crash", "empty", "outage", "repeat", "reorder", "unacknowledged"])
        assert set(world.checks.starts.values()) == {1}, f"seed {seed}"
        struck.update(world.struck)
    assert struck["crash"] and struck["empty"]


def test_a_seed_replays_exactly(stage):
    def story(world):
        attempts = [(a.tasks, a.state, a.epoch, a.host) for a in stage.ledger.attempts(world.run)]
        return world.now, world.struck, attempts

    first = story(stage.play(7, faults=FAULTS))
    assert first == story(stage.play(7, faults=FAULTS)) != story(stage.play(13, faults=FAULTS))


def _lanes_do_not_wait_for_commits(patch):
    commit = Protocol._commit

    def hurry(protocol, thread, step):
        if commit(protocol, thread, step):
            protocol._finishing.pop()

    patch.setattr(Protocol, "_commit", hurry)


def _orders_leave_before_the_write(patch):
    _lanes_do_not_wait_for_commits(patch)
    start = RunLoop._start

    def start_and_send(loop, now):
        loop._broker.send([(one.attempt.queue, loop._order(one)) for one in start(loop, now)])
        return []

    patch.setattr(RunLoop, "_start", start_and_send)


def _writes_are_not_fenced(patch):
    unused = [sa.bindparam(name).is_not(None) for name in ("my_epoch", "my_head", "my_writes")]
    patch.setattr(fence, "_FENCE", sa.update(runs).where(runs.c.id == sa.bindparam("run_id"), *unused))


def _lost_attempts_are_free(patch):
    give_up = Dispatch.give_up

    def refund(dispatch, attempt, *arguments):
        give_up(dispatch, attempt, *arguments)
        dispatch.committed -= attempt.reserved if attempt.spent is None else Usage()

    patch.setattr(Dispatch, "give_up", refund)


def _losses_are_noticed_late(patch):
    init = InFlightAttempts.__init__
    patch.setattr(InFlightAttempts, "__init__", lambda *arguments: init(*arguments[:-1], 6 * arguments[-1]))


@pytest.mark.parametrize(
    ("sabotage", "faults", "complaint"),
    [
        (_lanes_do_not_wait_for_commits, [], "the firewall is broken"),
        (_orders_leave_before_the_write, [], "firewall: "),
        (_writes_are_not_fenced, ["usurp"], "fence: "),
        (_lost_attempts_are_free, ["kill"], "budget: "),
        (_losses_are_noticed_late, ["kill"], "recovery: "),
    ],
)
def test_the_simulation_notices_a_missing_guard(stage, monkeypatch, sabotage, faults, complaint):
    sabotage(monkeypatch)
    with pytest.raises((AssertionError, Corrupt), match=complaint):
        for seed in range(50):
            stage.play(seed, study=4, faults=faults)
