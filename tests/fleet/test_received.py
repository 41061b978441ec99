"""What a worker's memory of its messages proves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet.ledger.records import Attempt
from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet_broker import received
from trialfleet_broker.interface import Claim, Generation
from trialfleet_broker.received import Look, ReceivedLog, never_received
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.protocol.messages import AttemptMessage
from trialfleet_core.protocol.usage import Usage

BEFORE, AFTER = Generation("before", 5), Generation("after", 0)
MESSAGE = AttemptMessage("0" * 32, "run", 1, "job", "evaluate", None, 600, [])


def proves(log, attempt, look_age=5, workers=("worker",)):
    look = Look(Generation("before", look_age), set(workers))
    return never_received(f"a.run.{attempt}.ledger", look, AFTER, {"worker": log.update(AFTER)})


@given(st.lists(st.integers(1, 9)))
def test_a_message_that_was_received_is_never_denied_even_once_forgotten(attempts):
    log = ReceivedLog("worker")
    log.update(BEFORE)
    for attempt in attempts:
        log.add(f"a.run.{attempt}.ledger")
    assert [proves(log, one) for one in range(1, 10)] == [one not in attempts for one in range(1, 10)]
    for _ in range(received._MOST_IDS):
        log.add("another program's")
    assert not any(proves(log, one) for one in attempts) and proves(log, 10)


def test_a_missing_or_restarted_worker_proves_nothing():
    log = ReceivedLog("worker")
    log.update(BEFORE)
    assert (
        proves(log, 1) and not proves(log, 1, look_age=4) and not proves(log, 1, workers=("worker", "other"))
    )


def test_only_an_account_of_the_present_generation_proves_anything_and_only_about_earlier_ones():
    log = ReceivedLog("worker")
    log.update(BEFORE)
    published, message = {"worker": log.update(AFTER)}, "a.run.1.ledger"
    assert never_received(message, Look(BEFORE, {"worker"}), AFTER, published)
    assert not never_received(message, Look(BEFORE, {"worker"}), Generation("later", 0), published)
    assert not never_received(message, Look(AFTER, {"worker"}), AFTER, published)


def watching(broker):
    """One attempt that is on offer, and that only "worker" may claim."""
    in_flight = InFlightAttempts(broker, MESSAGE.ledger, MESSAGE.run, lease_seconds=1)
    in_flight.admit(1, ["worker"], broker.generation())
    in_flight.add(Attempt(MESSAGE.attempt, "evaluate", None, "evaluate", [], 1, 0, 0, Usage()))
    broker.send([("evaluate", MESSAGE)])
    in_flight.unsent.clear()
    return in_flight


def last_claims(in_flight, generation):
    """Of the attempts that are given up. Only `OFFERED` is refunded."""
    in_flight.lost(10, generation)
    return [claim for _, claim in in_flight.lost(20, generation)]


@pytest.mark.parametrize(
    ("claimed", "joined", "claim"),
    [(False, [], Claim.OFFERED), (True, [], Claim.UNKNOWN), (False, ["new"], Claim.UNKNOWN)],
)
def test_an_emptied_broker_gives_no_refund_after_a_claim_or_if_a_later_worker_is_silent(
    redis_server, claimed, joined, claim
):
    broker, log = RedisBroker(redis_server.url), ReceivedLog("worker")
    log.update(broker.generation())
    in_flight = watching(broker)
    if claimed:
        assert broker.claim(MESSAGE, "token", "worker")
    before = broker.generation()
    assert in_flight.lost(0, before) == []
    in_flight.admit(1, ["worker", *joined], before)
    redis_server.client.flushall()
    broker.publish_received(log.update(after := broker.generation()))
    in_flight.admit(1, ["worker"], after)
    assert last_claims(in_flight, after) == [claim]


@pytest.mark.parametrize(("withdrawable", "claims"), [(True, [Claim.OFFERED]), (False, [])])
def test_an_offer_that_left_its_queue_is_refunded_only_once_it_is_withdrawn(
    redis_server, withdrawable, claims
):
    class ClaimedJustBefore(RedisBroker):
        def withdraw(self, scope, attempt):
            assert self.claim(MESSAGE, "token", "worker")
            return super().withdraw(scope, attempt)

    in_flight = watching(broker := (RedisBroker if withdrawable else ClaimedJustBefore)(redis_server.url))
    assert redis_server.client.rpop("evaluate")
    assert last_claims(in_flight, broker.generation()) == claims
