"""Each forgery is made by an altered program, so every digest and the whole chain fit what it recorded."""

import pytest

from trialfleet.ledger import schema
from trialfleet_core import versions
from trialfleet_core.designs.rounds import design
from trialfleet_core.digests import digest, encode
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.receipts import Entry, chain
from trialfleet_core.space.space import Space
from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.evaluators.table import TableEvaluator
from trialfleet_workers.forecasters.gp import GaussianProcess

honest_judge = design.judge


@pytest.mark.parametrize(
    ("owner", "name", "forged", "message"),
    [
        (Space, "sample", lambda self, count, *_: list(self.listed)[:count], 'its output differs in "picks"'),
        (EvidenceLog, "shown_to", lambda log, *_: log, "(forecast, replicate 0"),
        (ExpectedImprovement, "allocate", lambda *_: [0, 1], "the picks of the arm memory are not those"),
        (design, "judge", lambda *all, **keys: honest_judge(*all, **keys) | {"result": "helps"}, '"verdict"'),
    ],
)
def test_a_forged_run_verifies_but_does_not_recompute(owner, name, forged, message, desk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, forged)
        desk.run(design={"rounds": 1})
    desk.call("export", "small", "--bundle", "-o", "run.zip")
    for source in ("small", "run.zip"):
        desk.call("verify", source)
        assert message in desk.call("verify", source, "--recompute", code=1).err


def test_a_receipt_that_was_added_and_hashed_into_the_chain_is_caught(desk):
    desk.run(code=3, evaluator={"kind": "manual"})
    with desk.history("small") as history, history.source.db.writing() as connection:
        last = history.receipts[-1]
        given, made = encode({"after": [last.output], "tasks": []}), encode({"results": []})
        added = chain(Entry("approved", 0, 0, digest(given), digest(made)), last, last.epoch, last.at)
        history.source.store(connection, {added.input: given, added.output: made})
        connection.execute(schema.receipts.insert(), {"run": history.row.id, **added.to_json()})
        connection.execute(schema.runs.update().values(head=added.hash))
    desk.call("verify", "small")
    assert "receipt 2 (approved" in desk.call("verify", "small", "--recompute", code=1).err


def test_no_forecaster_or_evaluator_is_run_or_needed(audited, monkeypatch):
    for plugin, method in (GaussianProcess, "forecast"), (TableEvaluator, "evaluate"):
        monkeypatch.setattr(plugin, method, None)
        monkeypatch.setattr(plugin, "version", "another")
    assert "Not derived" not in audited[0].call("verify", "run.zip", "--recompute").out


def test_it_says_what_another_version_keeps_it_from_deriving(audited, monkeypatch):
    desk, used = audited[0], ExpectedImprovement.version
    monkeypatch.setattr(ExpectedImprovement, "version", "99")
    out = desk.call("verify", "run.zip", "--recompute").out
    assert "2 samples, 0 allocations and the verdict" in out
    assert f"Not derived again: the picks of 12 allocations, because the run uses version {used} of" in out
    monkeypatch.setattr(versions, "RULES", {0: versions.RULES[1]})
    out = desk.call("verify", "run.zip", "--recompute").out
    assert "Not derived again: samples, picks and verdict" in out and "the same" not in out
