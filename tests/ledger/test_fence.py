import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from support.proxy import LedgerProxy
from support.servers import wait_for
from trialfleet.ledger.fence import Fenced, FencedWriter
from trialfleet.ledger.records import Attempt, AttemptState, LedgerWrite
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler import running
from trialfleet_broker.local import LocalBroker
from trialfleet_core.digests import digest
from trialfleet_core.errors import FaultKind, Unreachable
from trialfleet_core.protocol.messages import TaskError
from trialfleet_core.protocol.receipts import Entry, chain
from trialfleet_core.protocol.tasks import Result
from trialfleet_core.protocol.usage import Usage


def take(ledger, run, domain="here", seconds=3600):
    return FencedWriter.take(ledger, run, "a test", domain, seconds)


def everything(ledger, run, number=1):
    """Changes to every table."""
    body = f"\0\xff{number}".encode("latin-1")
    entry = Entry("sample", 0, 0, digest(body), digest(body))
    return LedgerWrite(
        payloads={digest(body): body},
        results=[Result.of(f"task {number}", body, number)],
        receipts=[chain(entry, ledger.receipts(run)[-1], 1, "2030-01-01T00:00:00.000Z")],
        opened=[Attempt(number, "evaluate", None, "evaluate", ["task"], 1, 0, 0.5, Usage(evaluations=1))],
        run={"evaluations": number},
    )


def recorded(ledger, run):
    return ledger.receipts(run)[1:], [result for result, _ in ledger.results(run)], ledger.attempts(run)


def test_a_write_is_read_back_as_it_was(ledger, run):
    writer = take(ledger, run)
    writer.write(changes := everything(ledger, run), 0)
    assert recorded(ledger, run) == (changes.receipts, changes.results, changes.opened)
    assert ledger.payloads(changes.payloads) == changes.payloads
    assert ledger.run(run).head == changes.receipts[0].hash

    attempt = changes.opened[0]
    attempt.state, attempt.spent = AttemptState.REPORTED, Usage()
    attempt.task_errors = [TaskError("task", FaultKind.TRANSIENT, "a \0 and a \udc80")]
    writer.write(LedgerWrite(closed=[attempt]), 1)
    assert ledger.attempts(run) == [attempt]


def test_a_former_owner_can_write_nothing(ledger, run):
    former, present = take(ledger, run), take(ledger, run)
    before = ledger.run(run)
    with pytest.raises(Fenced):
        former.write(changes := everything(ledger, run), 0)
    assert not former.renew("elsewhere", 1)
    former.release()
    assert (ledger.run(run), recorded(ledger, run)) == (before, ([], [], []))
    assert not ledger.payloads(changes.payloads)
    present.write(changes, 0)


def test_a_former_owner_does_not_mistake_its_successors_write_for_its_own(ledger, run):
    former = take(ledger, run)
    take(ledger, run).write(LedgerWrite(run={"evaluations": 1}), 0)
    with pytest.raises(Fenced):
        former.write(LedgerWrite(run={"evaluations": 1}), 0)


def test_a_write_that_fails_halfway_leaves_nothing(ledger, run):
    changes = everything(ledger, run)
    changes.opened *= 2
    with pytest.raises(Unreachable):
        take(ledger, run).write(changes, 0)
    assert recorded(ledger, run) == ([], [], [])
    assert ledger.run(run).writes == 0


def test_of_rivals_that_take_and_write_at_once_no_write_is_lost_or_from_an_older_epoch(ledger, run):
    def rival(name):
        landed = []
        for turn in range(10):
            writer, key = take(ledger, run), f"{name} {turn}"
            with suppress(Fenced):
                writer.write(
                    LedgerWrite(results=[Result.of(key, b"{}", writer.row.epoch)]), writer.row.writes
                )
                landed.append(key)
        return landed

    with ThreadPoolExecutor(4) as pool:
        landed = [key for keys in pool.map(rival, "abcd") for key in keys]
    rows = sorted(ledger.results(run), key=lambda row: row[1])
    assert landed and sorted(landed) == sorted(result.key for result, _ in rows)
    assert [writes for _, writes in rows] == list(range(len(rows)))
    assert (epochs := [result.attempt for result, _ in rows]) == sorted(set(epochs))


def test_an_owner_with_another_kind_of_lease_keeps_the_run_until_it_goes_silent(ledger, run):
    embedded = take(ledger, run, "file")
    assert take(ledger, run, "redis") is None
    embedded.renew("file", -1)
    fleet = take(ledger, run, "redis")
    assert take(ledger, run, "file") is None
    fleet.release()
    assert take(ledger, run, "file").row.epoch == 3


@pytest.mark.parametrize("state", ["paused", "cancelled", "failed", "finished"])
def test_a_halted_run_cannot_be_taken(ledger, run, state):
    take(ledger, run).write(LedgerWrite(run={"state": state}), 0)
    assert take(ledger, run) is None


def test_a_transaction_that_runs_again_after_its_commit_records_nothing_twice(ledger, planned, monkeypatch):
    once = ledger.db.write
    monkeypatch.setattr(ledger.db, "write", lambda work: (once(work), once(work))[1])
    run = running.submit(ledger, planned).id
    take(ledger, run).write(changes := everything(ledger, run), 0)
    assert recorded(ledger, run) == (changes.receipts, changes.results, changes.opened)


def test_a_commit_whose_answer_is_lost_on_the_wire_is_recorded_once(postgres, planned):
    with LedgerProxy(postgres.new_database()) as proxy, Ledger(proxy.url) as ledger:
        writer = take(ledger, run := running.submit(ledger, planned).id)
        proxy.lose_answers = 2
        writer.write(changes := everything(ledger, run), 0)
        assert proxy.lost == 2
        assert recorded(ledger, run) == (changes.receipts, changes.results, changes.opened)
        writer.write(everything(ledger, run, 2), 1)
        assert ledger.run(run).writes == 2


def test_an_owner_frozen_in_a_write_with_a_renewal_behind_it_does_not_block_its_successor(postgres, planned):
    url = postgres.new_database()
    waiting = sa.select(sa.text("1 FROM pg_locks WHERE NOT granted"))
    with ThreadPoolExecutor(3) as pool, Ledger(url) as ledger, LedgerProxy(url) as proxy:
        run = running.submit(ledger, planned).id
        with Ledger(proxy.url) as slow:
            frozen, changes = take(slow, run), everything(ledger, run)
            proxy.hold_commits = True
            write = pool.submit(frozen.write, changes, 0)
            wait_for(proxy.held.is_set)
            renewal = pool.submit(frozen.renew, "here", 3600)
            wait_for(lambda: ledger.db.read(waiting), "the renewal to queue for the row")
            successor = pool.submit(take, ledger, run).result(25)
            proxy.release()
            assert isinstance(write.exception(), Fenced) and not renewal.result()
        assert recorded(ledger, run) == ([], [], [])
        successor.write(changes, 0)


def test_a_request_queues_a_halted_run_and_is_refused_by_a_finished_one(ledger, run):
    take(ledger, run).write(LedgerWrite(run={"state": "paused", "reason": "why", "owner": None}), 0)
    assert ledger.ask(run, "resume", {}) and ledger.ask(run, "cancel", {})
    assert (ledger.run(run).state, ledger.run(run).reason) == ("queued", None)
    assert [(r.kind, r.body["halted"]) for r in ledger.requests(run)] == [("resume", True), ("cancel", False)]
    take(ledger, run).write(LedgerWrite(run={"state": "finished"}), 0)
    assert not ledger.ask(run, "cancel", {})
    assert (ledger.run(run).state, ledger.requests(run)) == ("finished", [])


def test_a_request_that_races_with_a_halt_is_never_stranded(ledger, run):
    together = threading.Barrier(2)

    def ask():
        together.wait()
        ledger.ask(run, "resume", {})

    with ThreadPoolExecutor(1) as pool:
        for _ in range(40):
            writer, seen = take(ledger, run), [request.id for request in ledger.requests(run)]
            asked = pool.submit(ask)
            together.wait()
            writer.write(LedgerWrite(applied=seen, run={"state": "paused", "owner": None}), 0)
            asked.result()
            assert (ledger.run(run).state, len(ledger.requests(run))) == ("queued", 1)


def test_of_many_who_submit_one_study_at_once_all_get_one_run(ledger, planned):
    with ThreadPoolExecutor(8) as pool:
        (run,) = set(pool.map(lambda _: running.submit(ledger, planned).id, range(8)))
    assert (len(ledger.runs()), len(ledger.receipts(run))) == (1, 1)


def test_a_run_that_fails_keeps_measurements_that_it_was_told_and_stays_failed(ledger, run, tmp_path):
    ledger.ask(run, "tell", {"results": {}})
    ledger.ask(run, "resume", {})
    ledger.db.write(lambda connection: connection.execute(sa.text("DELETE FROM payloads")))
    row = running.drive(ledger, LocalBroker(tmp_path), run, 10)
    assert (row.state, row.epoch) == ("failed", 1) and "lacks the payload" in row.reason
    assert [request.kind for request in ledger.requests(run)] == ["tell"]
