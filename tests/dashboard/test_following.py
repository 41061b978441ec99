"""Reading only what is new, and serving a value while the next is computed."""

import threading
from unittest import mock

import pytest

from trialfleet.dashboard.calls import read_calls
from trialfleet.dashboard.latest import Latest
from trialfleet.ledger.store import Ledger
from trialfleet.results.exports import evaluation_lines
from trialfleet.results.following import Follower
from trialfleet.results.history import History


@pytest.mark.parametrize(
    "design",
    [{"kind": "async", "parallel": 1, "sample": 4, "evaluations": 40}, {"replicates": 2, "rounds": 4}],
)
def test_a_follower_agrees_with_a_fresh_reading_and_reads_only_what_is_new(desk, ledger_url, design):
    desk.set(ledger=ledger_url)
    run = desk.run(design=design, budget={"evaluations": 34}, code=3)["run"]
    with Ledger(ledger_url) as ledger:
        rows, read = [], ledger.db.read

        def counted(query, **values):
            rows.extend(found := read(query, **values))
            return found

        def rows_read():
            rows.clear()
            with mock.patch.object(ledger.db, "read", counted):
                history = follower.history()
                found = history.summary(), evaluation_lines(history), len(list(history.forecasts()))
            fresh = History(ledger, ledger.run(run))
            assert found == (fresh.summary(), evaluation_lines(fresh), len(list(fresh.forecasts())))
            return len(rows)

        follower = Follower(ledger, run)
        at_first = rows_read()
        assert rows_read() == 1  # the run's own row
        desk.run(design=design, budget={"evaluations": 35}, code=3)
        assert 1 < rows_read() < at_first / 3
        desk.run(design=design)
        rows_read()


def test_the_last_value_is_served_while_the_next_is_computed_and_an_error_is_not_kept():
    latest, release = Latest(), threading.Event()
    assert latest.get(1, lambda: "one", 60) == "one" == latest.get(1, lambda: "again", 60)
    assert latest.get(2, lambda: release.wait() and "two", 0) == "one"
    release.set()
    assert latest.get(2, lambda: "again", 60) == "two"
    with pytest.raises(ZeroDivisionError):
        latest.get(3, lambda: 1 / 0, 60)
    assert latest.get(3, lambda: "three", 60) == "three"


def test_calls_of_any_form_can_be_read():
    reply = {"choices": [{"message": {"role": "assistant", "content": "hello"}}]}
    records = [
        {"request": {"messages": [{"role": "user", "content": "hi"}, 7]}, "reply": reply},
        {"request": {"tool": "search"}, "reply": {"choices": []}},
        {"model": "private"},
    ]
    calls, total = read_calls(records)
    assert calls[0].messages == [("user", "hi"), ("message", "7"), ("reply", "hello")]
    assert [role for role, _ in calls[1].messages] == ["request", "reply"]
    assert (calls[2].messages, total) == ([], 3)
