"""Text that a database would refuse: NUL, lone surrogates, and characters outside its encoding."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trialfleet.ledger.fence import FencedWriter
from trialfleet.ledger.records import LedgerWrite
from trialfleet_core.errors import BadInput

# The program asks to be tried again, so its message becomes a task error and then the reason of the pause.
FAILING = r"""
sys.stderr.buffer.write("a\0b é 漢 ".encode() + b"\xff"); sys.exit(75)
"""
ONE = {"sample": 2, "batch": 1, "rounds": 1, "arms": ["memory"]}


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [("UTF8", "b é 漢"), ("SQL_ASCII", "b é 漢"), ("LATIN1", r"b é \u6f22")],
)
def test_a_programs_error_pauses_its_run_in_any_encoding(desk, postgres, encoding, stored):
    desk.set(ledger=postgres.new_database(f"ENCODING '{encoding}' TEMPLATE template0"), lease_seconds=1)
    paused = desk.run(name="café", evaluator=desk.program(FAILING), design=ONE, code=3)
    assert stored in paused["reason"]
    assert desk.call("status", "café", "--json").json["reason"] == paused["reason"]
    desk.call("export", "café", "--bundle", "-o", "run.zip")


def test_a_name_that_the_database_cannot_store_is_refused(desk, postgres):
    desk.set(ledger=postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"))
    assert 'cannot store the name "漢"' in desk.call("submit", desk.study(name="漢"), code=2).err


def test_an_encoding_that_python_lacks_is_named(desk, postgres):
    desk.set(ledger=postgres.new_database("ENCODING 'EUC_TW' TEMPLATE template0"))
    assert "EUC_TW" in desk.call("status", code=1).err


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(text=st.lists(st.sampled_from("\0\ud800\udcff%\\é😀") | st.characters(), min_size=1).map("".join))
def test_any_text_can_be_written_and_looked_up(ledger, run, text):
    writer = FencedWriter.take(ledger, run, text, "here", 60)
    writer.write(LedgerWrite(run={"reason": text, "waiting": text, "progress": {"note": text + "."}}), 0)
    row = ledger.run(run)
    expected = text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()
    assert (row.owner, row.reason, row.waiting) == (expected,) * 3
    assert ledger.ask(run, "tell", {"note": text})
    with pytest.raises(BadInput, match="has no run"):
        ledger.run(f"?{text}")
