"""Each row of the table in docs/lab-reference.md, in the async design."""

import json
import random
import re
import subprocess

import openpyxl
import pytest

from lab.conftest import GRID
from trialfleet.lab.measurements import ManualRun
from trialfleet.lab.sheets import read_sheet
from trialfleet.lab.telling import submit, tell
from trialfleet.ledger import schema
from trialfleet.ledger.store import Ledger
from trialfleet_core.designs.asynchronous.comparisons import Comparisons
from trialfleet_core.digests import digest, encode
from trialfleet_core.errors import TrialfleetError
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.receipts import Entry, chain

OWN = {"id": "", "ligand": "XPhos", "base": "KOAc", "celsius": 75}


def ids(rows):
    return {row["id"] for row in rows}


def conditions(row):
    return {name: int(row[name]) if name == "celsius" else row[name] for name in GRID}


def last_evidence(lab):
    """The yields that the last forecast was given."""
    tasks = []
    with lab.desk.history("small") as run:
        Protocol(
            run.design.steps(run.payload), run.results.values(), run.receipts, run.payloads, tasks.append
        )
    task = [task for task in tasks if task.job.action == "forecast"][-1]
    blocks = json.loads(task.derived[task.args["view"]])["evidence"]
    return sorted(one["metrics"]["yield"] for name in blocks for one in json.loads(task.derived[name]))


def test_one_sheet_can_hold_every_kind_of_row_and_be_told_twice(lab):
    lab.run(metrics={"yield": "max", "ee": "max"}, forecaster="gp")
    a, b, c, d = first = lab.ask()
    sheet = [
        a | {"yield": 71, "ee": 90},
        a | {"yield": 68, "ee": 91},
        b | {"yield": 88, "ee": 50, "ligand": "RuPhos", "celsius": 95.5},
        c | {"status": "Skipped"},
        d | {"yield": 0},
        OWN | {"yield": 40, "ee": 1},
    ]
    told = lab.tell(sheet)
    assert "Took 5 new results; 1 row skipped." in told.out
    assert "A row outside [options] has yield = 88" in told.out
    for notice in ("row 3: is a second row", "row 4: was edited", "ee unknown", "row 7: has no id"):
        assert notice in told.err
    assert [(line["params"], line["metrics"], line.get("amended")) for line in lab.lines] == [
        (conditions(a), {"yield": 71, "ee": 90}, None),
        (conditions(a), {"yield": 68, "ee": 91}, "added"),
        (conditions(b) | {"ligand": "RuPhos", "celsius": 95.5}, {"yield": 88, "ee": 50}, "edited"),
        (conditions(d), {"yield": 0}, None),
        (conditions(OWN), {"yield": 40, "ee": 1}, "added"),
    ]
    assert lab.best == 71 and last_evidence(lab) == [0, 40, 68, 71, 88]
    assert len(ids(lab.ask()) - ids(first)) == len(lab.ask()) == 4

    head = lab.status["head"]
    for again in (sheet, sheet[::-1], lab.ask(told=True), [row | {"id": ""} for row in sheet[:3]]):
        assert f"Took 0 new results; {len(again)} rows told before." in lab.tell(again).out
    assert lab.status["head"] == head
    lab.desk.call("ask", "small", "--told", "-o", "told.xlsx")
    assert "6 rows told before" in lab.desk.call("tell", "small", "told.xlsx", "--correct").out
    lab.tell([sheet[4] | {"ee": 5}], "--correct")
    assert lab.lines[3]["metrics"] == {"yield": 0, "ee": 5}
    lab.audit()
    lab.desk.call("report", "small")
    assert "corrected" in lab.desk.call("logs", "small").out


def test_skipped_and_edited_options_are_asked_for_again_and_use_up_no_evaluation(lab):
    lab.run(grid={"ligand": ["XPhos"], "base": ["KOAc"], "celsius": [60, 90, 120]}, evaluations=4)
    a, b, c = first = lab.ask()
    sheet = [a | {"status": "skipped"}, b | {"yield": 1, "celsius": 61}, c | {"yield": 2}]
    lab.tell(sheet)
    again = lab.ask()
    assert {row["celsius"] for row in again} == {a["celsius"], b["celsius"]} and not ids(again) & ids(first)
    assert "3 rows told before" in lab.tell(sheet).out
    lab.measure(3, 4)
    assert (lab.status["state"], lab.yields) == ("finished", [1, 2, 3, 4])
    lab.audit()


def test_a_correction_replaces_a_result_everywhere_and_keeps_the_record(lab):
    lab.run()
    day = lab.measure(35, 150, 72)
    head, fixed = lab.status["head"], [day[0], day[1] | {"yield": 15}, day[2]]
    assert "use `tell --correct`" in lab.tell(fixed, code=2).err and lab.best == 150
    assert "corrected from yield = 150 to yield = 15" in lab.tell(fixed, "--correct").err
    assert (lab.best, lab.yields, len(lab.ask())) == (72, [35, 15, 72], 4)
    assert "has since been corrected" in lab.tell(day).err and lab.best == 72
    for _ in range(2):
        lab.tell([day[2] | {"status": "skipped"}], "--correct")
    assert "3 rows told before" in lab.tell(day).out
    lab.measure(1)
    assert (lab.best, last_evidence(lab)) == (35, [1, 15, 35])
    lab.tell([day[2], day[0] | {"celsius": 65}], "--correct")
    assert [(line["params"]["celsius"], line["metrics"]["yield"]) for line in lab.lines][-1] == (65, 35)
    assert (lab.best, sorted(lab.yields)) == (72, [1, 15, 35, 72])
    lab.desk.call("verify", "small", "--head", head)
    lab.audit()


def test_a_further_measurement_is_corrected_by_its_place_or_its_own_id(lab):
    lab.run()
    row = lab.ask()[0]
    lab.tell([row | {"yield": 71}, row | {"yield": 86}, OWN | {"yield": 9}])
    lab.tell([row | {"yield": 71}, row | {"yield": 68}], "--correct")
    own = lab.ask(told=True)[2]
    assert f"give it the id {own['id']}" in lab.tell([OWN | {"yield": 90}], "--correct", code=2).err
    lab.tell([own | {"yield": 90}], "--correct")
    assert lab.yields == [71, 68, 90]


def test_a_row_that_was_told_without_its_id_and_then_with_it_counts_once(lab):
    lab.run()
    row = lab.ask()[0] | {"yield": 5}
    assert f"{row['id']} has the same conditions, and stays open" in lab.tell([row | {"id": ""}]).err
    lab.tell([row])
    lab.tell([row | {"id": ""}])
    assert lab.yields == [5] and row["id"] not in ids(lab.ask())


def test_a_finished_run_takes_corrections_and_late_rows_and_concludes_again(lab):
    lab.run()
    first = lab.ask()
    day = lab.measure(150, 72)
    lab.desk.call("finish", "small")
    before = lab.status
    lab.tell([day[0] | {"yield": 15}, first[2] | {"yield": 3}], "--correct")
    after = lab.status
    assert (after["state"], after["run"], lab.best, after["evaluations"]) == (
        "finished",
        before["run"],
        72,
        3,
    )
    assert after["result_digest"] != before["result_digest"] and lab.ask() == []
    lab.desk.call("verify", "small", "--head", before["head"])
    lab.audit()
    lab.desk.set(ledger=f"sqlite:///{lab.desk.folder}/colleague.db")
    lab.desk.call("import", "run.zip")
    assert lab.best == 72 and "was imported" in lab.tell(day, "--correct", code=2).err


@pytest.mark.parametrize("confirming", [{}, {"confirm": {"top": 1, "repeats": 2}}])
def test_a_search_that_a_typo_ended_goes_on_once_that_is_corrected(lab, confirming):
    lab.run(stop_at=95, evaluations=5, **confirming)
    first = lab.ask()
    [typo] = lab.measure(150)
    assert not ids(lab.ask()) & ids(first)
    lab.tell([typo | {"yield": 15}], "--correct")
    assert len(lab.ask()) == 4 and ids(lab.ask()) > ids(first[1:])
    lab.audit()
    while lab.ask():
        lab.measure(20, 21, 22, 23)
    assert (lab.status["stopped_by"], len(lab.lines)) == ("evaluations", 9 if confirming else 5)
    lab.audit()


def test_rows_that_confirm_can_be_skipped_edited_and_corrected(lab):
    lab.run(evaluations=2, metrics={"yield": "max", "ee": "max"}, confirm={"top": 2, "repeats": 2})
    search = lab.measure(10, 20)
    a, b, c, d = lab.ask()
    lab.tell([a | {"status": "skipped"}, b | {"yield": 5, "celsius": 61}, c | {"ee": 1}, d | {"yield": 18}])
    final = lab.measure(190, 21)
    lab.tell([final[0] | {"yield": 19}, search[0] | {"status": "skipped"}], "--correct")
    status = lab.status
    assert (status["state"], lab.best, status["best"]["confirmed"]) == ("finished", 20, True)
    assert status["best"]["params"] == conditions(d)
    lab.audit()


def test_a_changed_study_keeps_results_and_rows_and_can_correct_them(lab):
    old = lab.run()["run"]
    day = lab.measure(150, 72, 5)
    lab.tell([day[2] | {"status": "skipped"}, OWN | {"yield": 80}], "--correct")
    gone, *bench = lab.ask()
    grid = GRID | {"celsius": [60, 75, 90, 120], "hours": {"values": [1, 2], "default": 2}}
    lab.run(grid=grid, exclude=[conditions(gone)], metrics={"yield": "max", "ee": "max"})
    assert lab.yields == [150, 72, 80] and ids(bench) < ids(lab.ask()) and len(lab.ask()) == 4
    assert "4 rows told before" in lab.tell([*day, OWN | {"yield": 80}]).out

    told = lab.tell([day[0] | {"yield": 15}, bench[0] | {"yield": 30}], "--correct", run=old)
    assert f"has taken over the rows of {old}" in told.err and "ee unknown" in told.err
    assert (lab.best, last_evidence(lab)) == (80, [15, 30, 72, 80])
    assert f"was asked for by {old}" in lab.tell([gone | {"yield": 99, "hours": 2}]).err
    assert "1 row told before" in lab.tell([gone | {"yield": 99}]).out
    lab.tell([day[1] | {"status": "skipped"}], "--correct")
    assert (lab.best, lab.status["evaluations_inherited"]) == (80, 2)
    lab.audit()
    lab.run(grid=grid)
    assert (lab.best, lab.yields) == (99, [15, 80, 30, 99])


def test_a_changed_study_in_rounds_says_how_to_keep_every_result_and_that_works(lab):
    def run(grid):
        keys = {"metrics": {"yield": "max"}, "evaluator": {"kind": "manual"}, "design": {"arms": ["memory"]}}
        return lab.desk.call("run", lab.desk.study(options={"grid": grid}, **keys), code=3).err

    run(GRID)
    lab.measure(10, 20, 30)
    grid = GRID | {"ligand": [*GRID["ligand"], "RuPhos"]}
    advice = re.search(r"remove it with `trialfleet (delete) (\S+)`", run(grid))
    lab.desk.call(*advice.groups(), "--yes")
    last = lab.run(grid=grid)["run"]
    assert sorted(lab.yields) == [10, 20, 30]
    assert f"the study has changed, and goes on as {last}" in lab.desk.call("status").out


def test_the_rounds_design_names_the_way_and_the_way_works(lab):
    def run(grid):
        keys = {"metrics": {"yield": "max"}, "evaluator": {"kind": "manual"}, "design": {"arms": ["memory"]}}
        return lab.desk.run(code=3, options={"grid": grid}, **keys)["run"]

    run(GRID)
    [told] = lab.measure(150)
    a, b, c = lab.ask()
    assert "2 rows told before" in lab.tell([told, told | {"id": ""}]).out
    sheet = [
        [a | {"yield": 1, "celsius": 95}],
        [b | {"yield": 2}, b | {"yield": 3}],
        [c | {"status": "skipped"}],
        [OWN | {"yield": 4}],
        [told | {"yield": 15}],
    ]
    for rows in sheet:
        assert 'needs [design] kind = "async"' in lab.tell(rows, "--correct", code=2).err
    lab.run()
    lab.tell([row for rows in sheet for row in rows], "--correct")
    assert lab.yields == [15, 1, 2, 3, 4]

    bench = lab.ask()[0] | {"yield": 1}
    earlier = lab.status["run"]
    run(GRID | {"base": ["NaOH"]})
    assert f"was asked for by {earlier}" in lab.tell([bench], code=2).err


@pytest.mark.parametrize(
    "amend", [{"status": "skipped", "yield": ""}, {"celsius": 1}, {"yield": "", "ee": 1}]
)
def test_an_amended_member_of_a_comparison_counts_half_and_a_correction_changes_no_score(lab, amend):
    def scores():
        with lab.desk.history("small") as run:
            return Comparisons.among(run.plan, run.picks).test("placebo").values

    grid = GRID | {"celsius": list(range(20, 120))}
    lab.run(
        grid=grid, metrics={"yield": "max", "ee": "max"}, parallel=5, sample=5, controls=2, forecaster="gp"
    )
    lab.tell([lab.measure(1, 9, 4, 7, 3)[0] | {"yield": 2}], "--correct")
    with Ledger(lab.desk.env["TRIALFLEET_LEDGER"]) as ledger:
        arms = {one.id: one.now.arm for one in ManualRun(ledger, "small").open}
    rows = [row | {"yield": 50 if arms[row["id"]] == "memory" else 10} for row in lab.ask()]
    amended, winner, _ = (row for row in rows if row["yield"] == 50)
    amended.update(amend)
    lab.tell(rows)
    assert scores() == (5 / 6,) and not lab.status["verdict"]["exploratory"]
    assert "exploratory" in lab.tell([winner | {"yield": 0}], "--correct").err
    assert scores() == (5 / 6,) and lab.status["verdict"]["exploratory"]
    assert "Exploratory: a compared row was corrected" in lab.desk.call("status", "small").out


def moved(rows, name, order):
    return [row | {name: rows[n][name], "yield": 1} for row, n in zip(rows, order, strict=False)]


def by_grams(rows):
    return sorted(rows, key=lambda row: float(row["grams"]))


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        (lambda told, rows: moved(rows, "grams", [1, 2, 3, 0]), "sorted without the others"),
        (lambda told, rows: moved(rows, "id", [3, 2, 1, 0]), "sorted without the others"),
        (lambda told, rows: moved(by_grams(rows), "grams", [3, 2, 1]), "sorted without the others"),
        (lambda told, rows: [rows[0] | {"yield": 1, "celsius": "hot"}], "should be a number"),
        (lambda told, rows: [rows[0] | {"yield": 1, "status": "skipped"}], "yet has a number"),
        (lambda told, rows: [rows[0] | {"yield": "n.d."}], "write 0"),
        (lambda told, rows: [rows[0] | {"yield": 1, "id": "t123"}], "needs no id"),
        (lambda told, rows: [OWN | {"yield": 1}], 'needs a value for "grams"'),
        (lambda told, rows: [OWN | {"status": "skipped"}], "has no id"),
        (lambda told, rows: [told | {"status": "skipped"}], "tell --correct"),
        (lambda told, rows: [told | {"celsius": 61}], "at celsius = 61"),
    ],
)
def test_a_doubtful_sheet_is_refused_whole(untouched, sheet, message):
    lab, told, rows = untouched
    error = lab.tell([*sheet(told, rows), OWN | {"grams": 1, "yield": 2}], code=2).err
    assert message in error and "Nothing was recorded" in error and lab.yields == [50]


def test_a_rounded_number_is_no_edit(lab):
    rounded = {1 / 3: "0.333333333333333", 2 / 3: "0.67", 1 / 7: "1.4E-01", 12345.6: "12346", 0.13: "0.130"}
    edited = {1 / 9: "0.12", 92.4: "92", 0.25: "0.3", 0.125: "0.13"}  # the last is another level
    cells = rounded | edited
    lab.run(grid={"x": list(cells)}, evaluations=9, parallel=9, sample=9)
    asked = {row["id"]: float(row["x"]) for row in lab.ask()}
    sheet = "id\tx\tyield\n" + "".join(f"{id}\t{cells[x]}\t1\n" for id, x in asked.items())
    with Ledger(lab.desk.env["TRIALFLEET_LEDGER"]) as ledger:
        notices = tell(ledger, "small", sheet.encode(), name="../up/load.tsv").notices
    assert notices[-1].startswith("load.tsv: row") and "rounded, and 2 other cells like it" in notices[-1]
    assert {row["id"]: float(row["x"]) for row in lab.ask(told=True)} == {
        id: float(edited.get(x, x)) for id, x in asked.items()
    }


def test_an_edit_can_change_which_parameters_are_active_and_leave_any_range(lab):
    grid = {
        "heated": [True, False],
        "celsius": {"min": 30, "max": 90, "integer": True, "when": {"heated": True}},
    }
    grid |= {"ramp": [[1], [1, 2]], "dose": {"min": 0.1, "max": 9, "log": True}}
    lab.run(grid=grid, forecaster="gp")
    cold, warm = (
        [row | {"yield": 1} for row in lab.ask() if row["heated"] == on] for on in ("false", "true")
    )
    assert 'row 2: needs a value for "celsius"' in lab.tell([cold[0] | {"heated": True}], code=2).err
    sheet = [warm[0] | {"heated": False}, warm[1] | {"celsius": 29.5, "dose": 0, "ramp": "[3]"}]
    sheet += [cold[0] | {"celsius": 20}, cold[1] | {"celsius": "n/a"}]
    assert 'row 4: "celsius" is inactive' in lab.tell(sheet).err
    lab.run(grid=grid, forecaster="gp", evaluations=9)
    assert "4 rows told before" in lab.tell(sheet).out and len(lab.ask()) == 4
    assert [line["params"].get("celsius") for line in lab.lines] == [None, 29.5, None, None]
    assert lab.lines[1]["params"] == {"heated": True, "celsius": 29.5, "dose": 0, "ramp": [3]}


def test_sheets_wait_for_a_coordinator_and_the_first_of_two_answers_stands(lab):
    lab.run()
    a, b, *_ = lab.ask()
    with Ledger(lab.desk.env["TRIALFLEET_LEDGER"]) as ledger:
        slow = ManualRun(ledger, "small")
        assert tell(ledger, "small", [{"id": a["id"], "Yield": 1}, OWN | {"yield": 2}]).recorded == 2
        rows = [a | {"yield": 9, "celsius": 61}, OWN | {"yield": 2}, b | {"yield": 3}]
        with pytest.raises(TrialfleetError, match="Another `tell`"):
            submit(ledger, slow, read_sheet(rows, slow.columns, []))
        assert tell(ledger, "small", [b | {"yield": 4}], correct=True).corrected == 1
    changed = {"evaluator": {"kind": "manual"}, "options": {"grid": GRID}, "design": {"kind": "async"}}
    assert "no coordinator has recorded" in lab.desk.call("run", lab.desk.study(**changed), code=2).err
    assert lab.lines == []
    lab.desk.call("resume", "small", code=3)
    assert lab.yields == [1, 2, 4] and len(lab.ask()) == 4
    lab.audit()


def test_a_sheet_that_comes_as_the_run_concludes_is_not_lost(lab, monkeypatch):
    lab.run()
    with Ledger(lab.desk.env["TRIALFLEET_LEDGER"]) as ledger:
        tell(ledger, "small", [OWN | {"yield": 2}])
    take, first = Protocol.tell, []

    def too_late_for_the_first_owner(protocol, sheet):
        first.append(protocol)
        return protocol is not first[0] and take(protocol, sheet)

    monkeypatch.setattr(Protocol, "tell", too_late_for_the_first_owner)
    lab.desk.call("finish", "small")
    assert (lab.status["state"], lab.yields) == ("finished", [2])


def test_only_a_lab_run_can_have_a_sheet_after_its_verdict(desk):
    desk.run(design={"rounds": 0})
    with desk.history("small") as history, history.source.db.writing() as connection:
        last = history.receipts[-1]
        given, made = encode({"after": [last.output], "tasks": []}), encode({"results": [], "rows": []})
        added = chain(Entry("tell", None, 0, digest(given), digest(made)), last, last.epoch, last.at)
        history.source.store(connection, {added.input: given, added.output: made})
        connection.execute(schema.receipts.insert(), {"run": history.row.id, **added.to_json()})
        connection.execute(schema.runs.update().values(head=added.hash, state="paused"))
    assert "which this run does not take" in desk.call("verify", "small", code=1).err


def test_any_campaign_exports_what_was_last_told_and_recomputes(lab):
    rng, standing = random.Random(0), {}
    keys = {"grid": GRID | {"celsius": list(range(20, 40))}, "controls": 12, "stop_at": 95}
    lab.run(evaluations=14, **keys)
    for step in range(6):
        sheet = []
        for row in rng.sample([*lab.ask(), *lab.ask(told=True)], 3):
            standing[row["id"]] = value = rng.choice([None, rng.uniform(0, 99), rng.uniform(0, 99)])
            edit = {"celsius": rng.uniform(0, 9)} if rng.random() < 0.3 else {}
            sheet.append(row | {"yield": value, "status": "" if value else "skipped"} | edit)
        lab.tell(sheet, "--correct")
        if step == 3:
            lab.run(code=None, evaluations=15, **keys)
        status, expected = lab.status, sorted(filter(None, standing.values()))
        assert sorted(lab.yields) == expected and status["evaluations"] == len(expected)
        assert status["state"] == ("paused" if lab.ask() else "finished")
    lab.audit()


def test_a_sheet_comes_back_from_libreoffice_as_it_was_asked(lab):
    grid = {
        "reagent": ["=1+1", "007", "1-2", "Müller, 2"],
        "heated": [True, False],
        "celsius": {"min": 30, "max": 90, "when": {"heated": True}},
        "ramp": [[64], [64, 64], [0.5, 2]],
        "share": [1 / 3, 2e-7 / 3],
    }
    lab.run(grid=grid, parallel=8, sample=8)
    folder = lab.desk.folder
    lab.desk.call("ask", "small", "-o", "sheet.xlsx")
    with lab.desk.history("small") as run:
        asked = [one.option.params for one in run.picks]
    assert {"celsius" in params for params in asked} == {True, False}
    book = openpyxl.load_workbook(folder / "sheet.xlsx")
    for row in range(2, 10):
        book.active.cell(row, 7, "=ROW()/4")
    book.save(folder / "sheet.xlsx")
    for kind in ("xlsx", "csv:Text - txt - csv (StarCalc):59,34,76"):
        profile = f"-env:UserInstallation={(folder / 'profile').as_uri()}"
        convert = ["soffice", profile, "--headless", "--convert-to", kind, "--outdir", "saved", "sheet.xlsx"]
        subprocess.run(convert, cwd=folder, check=True, capture_output=True, timeout=200)
    told = lab.desk.call("tell", "small", "saved/sheet.csv")
    assert "Took 8 new results." in told.out and "edited" not in told.err
    assert "8 rows told before" in lab.desk.call("tell", "small", "saved/sheet.xlsx").out
    assert lab.yields == [row / 4 for row in range(2, 10)]
    assert all(line["params"] in asked for line in lab.lines)


def test_a_correction_prints_no_progress_line_with_the_value_that_it_replaces(lab):
    lab.run()
    (typo,) = lab.measure(150)
    assert "best yield 150" not in lab.tell([typo | {"yield": 15}], "--correct").err


def test_answered_rows_are_numbered_before_open_ones(lab):
    lab.run()
    lab.measure(5, rows=lab.ask()[2:])
    with lab.desk.history("small") as history:
        assert [one.closed for one in history.picks] == [True] + [False] * 4
