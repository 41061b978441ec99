"""What a worker's memory of its messages proves."""

from hypothesis import given
from hypothesis import strategies as st

from trialfleet_broker import received
from trialfleet_broker.interface import Generation
from trialfleet_broker.received import Look, ReceivedLog, never_received

BEFORE, AFTER = Generation("before", 5), Generation("after", 0)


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
