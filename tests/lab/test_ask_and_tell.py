import csv
import io
import os
import pty
import sys
from itertools import pairwise

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.desk import Desk
from trialfleet.cli.export import destination
from trialfleet.lab import matching, measurements, telling
from trialfleet.lab.sheets import Columns, read_sheet
from trialfleet.ledger.store import Ledger
from trialfleet_core.errors import TrialfleetError
from trialfleet_core.protocol.outcomes import Outcome

MANUAL = {"evaluator": {"kind": "manual"}}


def score(row):
    x, y = int(row["x"]), int(row["y"])
    return -((x - 3) ** 2) - (y - 2) ** 2 + x * y / 100


def ask(desk):
    return list(csv.DictReader(io.StringIO(desk.call("ask", "small").out)))


def filled(rows, measure=score):
    return [row | {"score": measure(row)} for row in rows]


def save(desk, rows, encoding="utf-8", **dialect):
    with (desk.folder / "results.csv").open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return "results.csv"


def tell(desk, rows, *flags, code=0):
    return desk.call("tell", "small", save(desk, rows), *flags, code=code)


def begin(desk, **tables):
    summary = desk.run(code=3, **MANUAL | tables)
    assert "trialfleet ask" in summary["reason"]
    return ask(desk)


def finish(desk):
    while rows := ask(desk):
        tell(desk, filled(rows))
    return desk.call("status", "small", "--json").json


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    """A run of two metrics that waits for its sample, and that sample. No test may record anything in it."""
    desk = Desk(tmp_path_factory.mktemp("waiting"))
    return desk, begin(desk, metrics={"score": "max", "cost": "min"})


def test_a_run_by_hand_with_a_baseline_finds_what_a_table_of_the_same_values_does(desk):
    grid = {"x": list(range(8)), "y": list(range(6))}
    tables = {
        "options": {"grid": grid, "baseline": {"x": 0, "y": 0}},
        "design": {"rounds": 1, "confirm": {"top": 2, "repeats": 2}},
    }
    begin(desk, **tables)
    by_hand, looked_up = finish(desk), desk.run(name="table", **tables)
    assert by_hand["state"] == "finished" and by_hand["best"]["versus_baseline"]["better"]
    assert by_hand["result_digest"] == looked_up["result_digest"]
    desk.call("verify", "small", "--recompute")
    assert "Nothing to measure" in desk.call("ask", "small").err
    assert 'for [evaluator] kind = "manual"' in desk.call("ask", "table", code=2).err


def test_a_sheet_is_shuffled_across_arms_and_names_none(desk):
    tell(desk, filled(begin(desk, design={"batch": 6})))
    rows = ask(desk)
    assert list(rows[0]) == ["id", "x", "y", "score", "status", "notes"] and ask(desk) == rows
    assert all(row["id"][0] == "t" for row in rows)
    tell(desk, filled(rows, rows.index))
    picks = sorted((line["metrics"]["score"], line["arm"]) for line in desk.export("small") if line["arm"])
    arms = [arm for _, arm in picks]
    assert len(arms) == 18 and sum(a != b for a, b in pairwise(arms)) > 6


def test_results_come_in_parts_and_telling_again_is_harmless_even_rounded_or_late(desk):
    rows = filled(begin(desk), lambda row: (int(row["x"]) + 0.1) / 3)
    told = tell(desk, [rows[0], rows[1] | {"score": ""}])
    assert "Took 1 new result; 1 row not filled in." in told.out and "waiting for 3 measurements" in told.out
    assert [row["id"] for row in ask(desk)] == [row["id"] for row in rows[1:]]
    assert "Took 3 new results; 2 rows told before." in tell(desk, [*rows, rows[2]]).out
    before = desk.row("small")
    again = tell(desk, [row | {"score": f"{row['score']:.15g}", "notes": "late"} for row in rows])
    assert "Took 0 new results; 4 rows told before." in again.out and "notes were not recorded" in again.err
    assert desk.row("small") == before
    clash = tell(desk, [*filled(ask(desk)), rows[0] | {"score": rows[0]["score"] + 1e-9}], code=2)
    assert f"row 8: {rows[0]['id']} has score" in clash.err and "told before as" in clash.err
    assert desk.row("small") == before


def test_failures_and_notes_are_recorded_and_a_failed_sample_can_be_taken_again(desk):
    first = begin(desk)
    first = [first[0] | {"status": "Timeout", "notes": "=power cut"}, *filled(first[1:], lambda _: "FAILED")]
    assert "nothing succeeded" in tell(desk, first).out
    lines = sorted((line["status"], line.get("notes", "")) for line in desk.export("small"))
    assert lines == [("failed", "")] * 3 + [("timeout", "=power cut")]
    desk.call("resume", "small", code=3)
    assert len({row["id"] for row in first + ask(desk)}) == 8
    assert "4 rows told before" in tell(desk, first).out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "t123"}, 'has not asked for "t123"'),
        ({"id": ""}, "has a result, but has no id"),
        ({"score": "45%"}, "is not a number"),
        ({"score": "tbd", "cost": ""}, '"score" is "tbd"'),
        ({"cost": ""}, '"cost" is empty'),
        ({"score": "", "cost": "", "status": "ok"}, "is marked ok, but has no number"),
        ({"status": "failed"}, "is marked failed, yet has a number"),
        ({"status": "done?"}, "write ok, failed, timeout or skipped"),
        (lambda rows: rows[0] | {"score": 2}, "but row 2 has score = 1"),
        (lambda rows: {"id": rows[3]["id"]}, "sorted without the others"),
    ],
)
def test_a_doubtful_row_is_refused_by_its_number_and_nothing_is_recorded(change, message, waiting):
    desk, rows = waiting
    rows = [row | {"score": 1, "cost": 1} for row in rows]
    error = tell(desk, [*rows[:2], rows[2] | (change(rows) if callable(change) else change)], code=2).err
    assert "results.csv: row 4" in error and message in error and "Nothing was recorded" in error
    assert desk.row("small").state == "paused" and len(ask(desk)) == 4


def test_what_a_file_leaves_open_names_the_flag_that_settles_it(waiting):
    desk, rows = waiting
    row = rows[0] | {"score": "1,250", "cost": "", "notes": "trübe"}
    file = save(desk, [row], "cp1252", delimiter=";")
    assert '--encoding "cp1252"' in desk.call("tell", "small", file, code=2).err
    assert '--decimal ","' in desk.call("tell", "small", file, "--encoding", "cp1252", code=2).err
    assert (
        '"cost" is empty' in desk.call("tell", "small", file, "--encoding=cp1252", "--decimal=,", code=2).err
    )
    assert "--decimal is 'x'" in desk.call("tell", "small", file, "--decimal=x", code=2).err
    assert 'needs [design] kind = "async"' in desk.call("tell", "small", "table.csv", code=2).err
    assert "must end in .csv" in desk.call("ask", "small", "-o", "sheet.pdf", code=2).err


def test_asking_again_never_overwrites_results_that_were_not_told(waiting):
    desk, rows = waiting
    text = (desk.folder / save(desk, [rows[0] | {"score": 1, "cost": 2}])).read_text()
    assert "kept as results-untold-1.csv" in desk.call("ask", "small", "-o", "results.csv").err
    assert "kept as" not in desk.call("ask", "small", "-o", "results.csv").err
    assert (desk.folder / "results-untold-1.csv").read_text() == text
    save(desk, [rows[0] | {"notes": "in the oven since noon"}])
    assert "kept as results-untold-2.csv" in desk.call("ask", "small", "-o", "results.csv").err


def test_a_sheet_of_another_study_is_refused(waiting):
    desk, rows = waiting
    desk.run(code=3, name="other", metrics={"score": "max", "cost": "min"}, **MANUAL)
    file = save(desk, [rows[0] | {"score": 1, "cost": 1}])
    assert "has not asked for" in desk.call("tell", "other", file, code=2).err
    desk.call("cancel", "other")
    theirs = next(csv.DictReader(io.StringIO(desk.call("ask", "other").out))) | {"score": 1, "cost": 1}
    assert "is cancelled" in desk.call("tell", "other", save(desk, [theirs]), code=2).err


def test_awkward_names_stay_text_through_a_workbook_and_a_european_csv(desk):
    names = ["=1+1", "$(x)", "<script>", "007"]
    rows = begin(
        desk, options={"grid": {"id": names, "dose": [0.5]}}, metrics={"-logP": "min", "notes": "max"}
    )
    assert sorted(row["params.id"] for row in rows) == ["$(x)", "'=1+1", "007", "<script>"]
    desk.call("ask", "small", "-o", "sheet.xlsx")
    book = openpyxl.load_workbook(desk.folder / "sheet.xlsx")
    assert sorted((cell.value, cell.data_type) for cell in book.active["C"][1:]) == sorted(
        (n, "s") for n in names
    )
    book.active["D2"], book.active["E2"] = 0.1 + 0.2, 1
    book.save(desk.folder / "sheet.xlsx")
    assert "Took 1 new result; 3 rows not" in desk.call("tell", "small", "sheet.xlsx").out
    resaved = [
        {"Metrics.Notes": "1", " '-logP": "0,3", "dose": "0.5", "ID": row["id"].upper(), "by": "AB"}
        | {"params.id": row["params.id"].lstrip("'0")}
        for row in reversed(rows)
    ]
    told = desk.call("tell", "small", save(desk, resaved, "utf-8-sig", delimiter=";"))
    assert "Took 3 new results; 1 row told before" in told.out and "is finished" in told.out


def test_a_terminal_is_shown_control_characters_and_does_not_get_them(monkeypatch):
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        with destination(None) as out:
            out.write(b"id,\x1b[2J\r\n")
        terminal.flush()
        assert os.read(ours, 100).startswith(rb"id,\x1b[2J")
    os.close(ours)


def test_with_a_broker_results_wait_in_the_inbox_and_count_as_told(desk, redis_server):
    rows = filled(begin(desk, design={"rounds": 0}))
    assert "is queued; a coordinator will continue" in tell(desk, rows[:3], "--broker", redis_server.url).out
    assert desk.export("small") == [] and [row["id"] for row in ask(desk)] == [rows[3]["id"]]
    assert "told before as" in tell(desk, [rows[0] | {"score": 99}], "--broker", redis_server.url, code=2).err
    assert "Took 1 new result; 3 rows told before" in tell(desk, rows, "--broker", redis_server.url).out
    assert "is finished: 4 evaluations" in tell(desk, rows).out


def test_the_slower_of_two_people_who_tell_at_once_hears_of_the_conflict(desk):
    row = begin(desk)[0]
    with Ledger(desk.env["TRIALFLEET_LEDGER"]) as ledger:
        first, second = measurements.ManualRun(ledger, "small"), measurements.ManualRun(ledger, "small")

        def sheet(value):
            return read_sheet([row | {"score": value}], first.columns, [])

        telling.submit(ledger, first, sheet(1))
        with pytest.raises(TrialfleetError, match="told before as score = 1"):
            telling.submit(ledger, second, sheet(2))


@given(st.floats(-1e300, 1e300, allow_subnormal=False))
def test_any_number_is_the_same_result_after_a_spreadsheet_keeps_15_digits(tmp_path_factory, value):
    (path := tmp_path_factory.getbasetemp() / "digits.csv").write_text(f"id,m\nt1,{value!r}\nt1,{value:.14E}")
    exact, rounded = (row.outcome for row in read_sheet(path, Columns.of([], ["m"]), []).rows)
    assert exact == Outcome("ok", {"m": value}) and matching._is_close(value, rounded.metrics["m"])


def test_raising_rounds_asks_only_for_what_has_not_been_told(desk):
    sample = filled(begin(desk, design={"rounds": 0}))
    assert "is finished" in tell(desk, sample).out
    assert len(begin(desk, design={"rounds": 1})) == 6
    assert "4 rows told before" in tell(desk, sample).out
