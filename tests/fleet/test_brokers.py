"""One contract for Redis, the embedded broker, and the broker that the simulation stands on."""

import threading
import time
from dataclasses import replace

import pytest

from support.servers import wait_for
from support.simulation.broker import SimulatedBroker
from trialfleet_broker.interface import Claim
from trialfleet_broker.local import LocalBroker
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.errors import Fault
from trialfleet_core.protocol.messages import Answer, AttemptMessage, LiveRecord, Report, TaskMessage, Update
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.runner import Runner

FIRST, SECOND = (
    AttemptMessage("0" * 32, "run", number, "job", "evaluate", None, 600, []) for number in (9, 10)
)
SCOPE = FIRST.scope
REPORT = Report(FIRST.attempt, "host", 1.5, results={"key": "{}"}, blobs={"digest": b"\0\xff"})
lapsing = pytest.mark.parametrize("broker", ["redis", "simulated"], indirect=True)


@pytest.fixture(params=["redis", "embedded", "simulated"])
def broker(request, tmp_path):
    if request.param == "redis":
        broker = RedisBroker(request.getfixturevalue("redis_server").url)
    else:
        broker = LocalBroker(tmp_path) if request.param == "embedded" else SimulatedBroker(time.monotonic)
    broker.send([("evaluate", FIRST), ("evaluate", SECOND)])
    return broker


def claims(broker):
    return broker.claims(SCOPE, [FIRST.attempt, SECOND.attempt])


def test_an_offer_is_claimed_once_or_withdrawn_but_never_both(broker):
    assert set(broker.queued("evaluate")) == {FIRST.id, SECOND.id}
    assert claims(broker) == [Claim.OFFERED] * 2
    assert broker.claim(FIRST, "one") and broker.withdraw(SCOPE, SECOND.attempt)
    assert not (broker.claim(FIRST, "two") or broker.withdraw(SCOPE, FIRST.attempt))
    assert not broker.claim(SECOND, "two")
    assert claims(broker) == [Claim.HELD, Claim.UNKNOWN]


@lapsing
def test_only_the_workers_that_the_latest_owner_admits_may_claim(broker):
    assert broker.claim(FIRST, "token", "a") is None
    broker.admit(SCOPE, 2, ["a", "bc"])
    broker.admit(SCOPE, 1, ["b"])
    broker.admit(SCOPE, 1, None)
    assert broker.claim(FIRST, "token", "a") and broker.claim(SECOND, "token", "b") is None
    broker.admit(SCOPE, 2, None)
    assert broker.claim(SECOND, "token", "b")


def test_a_report_comes_again_until_it_is_forgotten_and_outlasts_a_halt(broker):
    broker.put(SCOPE, {"digest": b"blob"})
    broker.claim(FIRST, "one")
    broker.publish(FIRST, REPORT)
    broker.renew(FIRST, "one")
    assert (claims(broker)[0], broker.fetch(SCOPE, "digest")) == (Claim.DONE, b"blob")
    assert not broker.claim(FIRST, "one")
    broker.clear(SCOPE)
    assert (claims(broker), broker.fetch(SCOPE, "digest")) == ([Claim.UNKNOWN] * 2, None)
    assert list(broker.receive(SCOPE, 0).values()) == [REPORT]
    broker.forget(SCOPE, list(broker.receive(SCOPE, 0)), [], [])
    assert broker.receive(SCOPE, 0) == {}


def test_updates_come_before_their_report_and_an_answer_reaches_one_attempt_until_it_is_closed(broker):
    update = Update(FIRST.attempt, 3, [LiveRecord(0, "step", {"step": 4, "a\udc80": None})])
    broker.publish_update(FIRST, update)
    assert claims(broker)[0] is Claim.OFFERED
    broker.publish(FIRST, REPORT)
    assert list(broker.receive(SCOPE, 0).values()) == [update, REPORT]
    broker.answer(SCOPE, {FIRST.attempt: Answer(4, True)})
    assert (broker.answer_to(FIRST), broker.answer_to(SECOND)) == (Answer(4, True), None)
    broker.forget(SCOPE, [], [FIRST.attempt], [])
    assert broker.answer_to(FIRST) is None


def test_a_stop_reaches_attempts_up_to_its_number_even_forgotten_ones(broker):
    broker.claim(FIRST, "one")
    broker.forget(SCOPE, [], [FIRST.attempt], [])
    for last in (FIRST.attempt, 1):
        broker.stop(SCOPE, last)
    assert not broker.renew(FIRST, "one")
    assert broker.claim(SECOND, "two") and broker.renew(SECOND, "two")


def test_a_stopped_offer_cannot_be_claimed(broker):
    broker.stop(SCOPE, FIRST.attempt)
    assert not broker.claim(FIRST, "one")


@lapsing
def test_a_claim_lapses_even_when_stopped_and_a_renewal_restores_it(broker):
    assert broker.claim(FIRST, "one") and broker.claim(replace(FIRST, lease_seconds=0.01), "one")
    broker.stop(SCOPE, FIRST.attempt)
    wait_for(lambda: claims(broker)[0] is Claim.LAPSED)
    broker.clear(SCOPE)
    assert broker.renew(FIRST, "one") and claims(broker)[0] is Claim.HELD


def test_a_lease_has_one_holder(broker):
    first, second = (broker.lease(SCOPE, owner, 600) for owner in "ab")
    assert (domain := first.hold()) and first.hold() == domain
    second.release()
    assert second.hold() is None
    first.release()
    assert second.hold() == domain


@lapsing
def test_a_lease_that_is_not_renewed_runs_out(broker):
    assert broker.lease(SCOPE, "a", 0.01).hold()
    wait_for(broker.lease(SCOPE, "b", 600).hold)


def test_a_task_errors_message_is_text_that_any_ledger_can_hold():
    def fetch(_):
        raise Fault("a \0 and a \udc80")

    message = replace(FIRST, tasks=[TaskMessage("key", {}, ())])
    (task_error,) = Runner("host", BlobCache(None)).run(message, fetch, None, threading.Event()).task_errors
    assert task_error.message == r"a \x00 and a \udc80"
