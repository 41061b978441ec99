"""Tables that could be misread without a word: marked rows, percentages, spellings and tools' exports."""

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.plugins import context_for, pinning_for
from trialfleet_core.errors import BadInput
from trialfleet_core.space.options import Column, Range
from trialfleet_core.study.spec import Options, TableFile
from trialfleet_core.tables.descriptors import add_descriptors
from trialfleet_core.tables.reader import read_table
from trialfleet_core.tables.results import read_results
from trialfleet_workers.evaluators.table import TableEvaluator
from trialfleet_workers.plugins.interfaces import EvaluateRequest

X = Column("x", "number", (), Range(0, 9, integer=True))


def memory(desk, file, *columns, metrics=("y",), partial=False):
    """By the first parameter's value, a row's metrics, or else its status."""
    columns, desk.warnings = columns or [X], []
    spec = TableFile(file=file if file.endswith(".xlsx") else desk.write(file))
    found = read_results(spec, desk.folder, "memory", columns, metrics, desk.warnings, partial)
    return {one.option.params[columns[0].name]: one.outcome.metrics or one.outcome.status for one in found}


MARKS = {
    "failed": [
        "crash",
        "Crashed",
        "FAIL",
        "TrialState.FAIL",
        "KILLED",
        "ERROR",
        "CUDA error",
        "OUT_OF_MEMORY",
    ],
    "timeout": ["TIMEOUT", "timed out", "failed: time-out"],
    None: ["PRUNED", "running", "WAITING", "SCHEDULED", "not measured yet", "not finished", "CANCELLED by 7"],
    "ok": [
        "",
        "-",
        "keep",
        "discard",
        "COMPLETE",
        "FINISHED",
        "TERMINATED",
        "done, no errors",
        "ok (not pruned)",
    ],
}


@pytest.mark.parametrize("heading", ["status", "State", "Sample status (lab)", "train/state"])
def test_a_rows_status_comes_before_its_number(desk, heading):
    for expected, words in MARKS.items():
        for word in words:
            found = memory(desk, f'x,y,{heading}\n1,5,ok\n2,0,"{word}"\n')
            assert found.get(2) == ({"y": 0} if expected == "ok" else expected), word
            assert desk.warned("row 3", word, "1 of 2") if expected != "ok" else not desk.warnings


def test_an_unknown_status_is_warned_of_and_other_states_are_not_statuses(desk):
    assert memory(desk, "x,y,status\n1,5,ok\n2,0,spilled\n")[2] == {"y": 0}
    assert desk.warned('"spilled", which is not a known status')
    assert len(memory(desk, "x,y,state,random_state\n1,5,solid,1\n2,0,liquid,2\n")) == 2 and not desk.warnings
    desk.read("x,state,y\n1,running,5\n2,stopped,0\n")
    assert not desk.warnings
    state = Column("state", "category", ("killed", "running"))
    assert memory(desk, "state,y\nrunning,5\nkilled,0\n", state) == {"running": {"y": 5}, "killed": {"y": 0}}


@pytest.mark.parametrize("cell", ["not measured yet", "TBD", "pending (day 2)", "n.m.", "pruned"])
def test_a_cell_that_is_not_measured_yet_is_no_failure(desk, cell):
    assert memory(desk, f"x,y\n1,5\n2,{cell}\n") == {1: {"y": 5}} and desk.warned(cell, "left out")
    with pytest.raises(BadInput, match="no row has a result"):
        memory(desk, f"x,y\n1,{cell}\n")


def test_a_row_with_some_of_the_metrics_keeps_them_unless_it_says_that_it_failed(desk):
    rows = "x,y,z,status\n1,5,6,\n2,0,,\n3,1,tbd,\n4,,,\n5,0,crashed,\n6,0,,failed\n7,tbd,,\n"
    assert memory(desk, rows, metrics=["y", "z"], partial=True) == {
        1: {"y": 5, "z": 6},
        2: {"y": 0},
        3: {"y": 1},
        **dict.fromkeys([4, 5, 6], "failed"),
    }


def test_a_marked_row_without_a_number_is_pinned_as_it_always_was(desk):
    spec = TableFile(file=desk.write("x,y,status\n1,5,\n2,,failed\n"))
    reasons = {one.outcome.reason for one in read_results(spec, desk.folder, "memory", [X], ["y"], [])}
    assert reasons == {None, 'the metric "y" is missing'}


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.permutations(["1,5,", "1,0,crash", "1,0,timeout", "1,,", "2,0,pruned", "2,3,ok"]))
def test_the_order_of_marked_rows_does_not_matter(new_desk, rows):
    def read(lines):
        spec = TableFile(file=(desk := new_desk()).write("\n".join(["x,y,status", *lines])))
        return read_results(spec, desk.folder, "memory", [X], ["y"], [])

    assert read(rows) == read(sorted(rows))


@pytest.mark.parametrize("ignore", [["state"], []])
def test_the_table_evaluator_heeds_marks_and_leaves_out_options_without_a_result(desk, ignore):
    file = desk.write("x,y,state\n1,5,done\n2,0,crashed\n3,0,timeout\n4,0,pruned\n5,tbd,done\n")
    listed = desk.options(file, ignore=ignore)
    assert desk.warned('"state" looks like the status') != bool(ignore)
    pinning = pinning_for(desk.folder, listed, options={"file": file, "ignore": ignore}, metrics={"y": "min"})
    context = context_for(desk.folder, pinning, (evaluator := TableEvaluator(file=file)).bind(pinning))
    statuses = {
        one.params["x"]: evaluator.evaluate(EvaluateRequest(one, ["y"], 0), context).status
        for one in pinning.listed
    }
    assert statuses == {1: "ok", 2: "failed", 3: "timeout"}
    assert any("no result for 2 of the 5 options" in warning for warning in pinning.warnings)


def percent_sheet(desk, *cells):
    book = openpyxl.Workbook()
    book.active.append(["x", "y"])
    for x, (value, shown) in enumerate(cells, 1):
        book.active.append([x, value])
        book.active.cell(x + 1, 2).number_format = shown
    book.save(desk.folder / "t.xlsx")
    return "t.xlsx"


@pytest.mark.parametrize("shown", ["0%", "0.00%", "[Red]0.0 %"])
def test_a_percentage_beside_plain_numbers_is_refused(desk, shown):
    with pytest.raises(BadInput, match=r'row 3: "y" is "57%", which is not a number; write 57 if'):
        memory(desk, percent_sheet(desk, (40, "General"), (0.57, shown), (12, "0")))


def test_a_column_of_percentages_is_fractions_with_a_warning_but_not_in_a_lab_sheet(desk):
    file = percent_sheet(desk, (0.85, "0%"), (0, "General"), (1, "0%"))
    assert memory(desk, file) == {1: {"y": 0.85}, 2: {"y": 0}, 3: {"y": 1}}
    assert desk.warned("85% is read as 0.85")
    with pytest.raises(BadInput, match='row 2: "y" is "85%"'):
        read_table(TableFile(file=file), desk.folder, "tell").number(0, "y")


def test_a_percent_sign_that_is_only_a_suffix_changes_nothing(desk):
    file = percent_sheet(desk, (85, '0"%"'), (40, r"0\%"), (12, "General"))
    assert memory(desk, file) == {1: {"y": 85}, 2: {"y": 40}, 3: {"y": 12}} and not desk.warnings


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("<5", "write 0, or a value below the limit of 5"),
        ("< 0.1 %", "below the limit of 0.1"),
        (">99", "above"),
    ],
)
def test_the_advice_for_a_bound_does_not_turn_it_into_its_limit(desk, cell, advice):
    with pytest.raises(BadInput, match=advice):
        memory(desk, f"x,y\n1,5\n2,{cell}\n")


def test_not_detected_gets_advice(desk):
    assert memory(desk, "x,y\n1,5\n2,n.d.\n")[2] == "failed" and desk.warned(
        "n.d.", "write 0 or a value below"
    )


def test_each_name_that_is_not_a_level_is_warned_of_with_the_nearest_level(desk):
    ligand = Column("ligand", "category", ("SPhos", "XPhos"))
    memory(desk, "ligand,y\nXphos,1\nX-Phos,2\nXPhos,3\ndppf,4\n", ligand)
    assert desk.warned('row 2: "ligand" is "Xphos"', 'means "XPhos"') and desk.warned(
        "X-Phos", 'means "XPhos"'
    )
    assert desk.warned('"dppf", which is not one of') and len(desk.warnings) == 3


def test_descriptors_may_differ_only_in_case_and_parameters_may_not(desk):
    def described(content):
        options = Options(grid={}, descriptors={"base": desk.write(content, "d.csv")})
        return add_descriptors([Column("base", "category", ("a", "b"))], options, desk.folder, [])[
            0
        ].descriptors

    assert (
        described("base,nAB,naB\na,1,2\nb,3,4\n")
        == described("naB,base,nAB\n2,a,1\n4,b,3\n")
        == ((1, 2), (3, 4))
    )
    with pytest.raises(BadInput, match='two columns are named "nAB"'):
        described("base,nAB,nAB,c\na,1,2,3\nb,3,4,5\n")
    own = desk.read("base,nAB,naB,y\na,1,2,0\nb,3,4,0\n", descriptors={"base": ["nAB", "naB"]})
    assert own.columns[0].descriptors == ((1, 2), (3, 4))
    with pytest.raises(BadInput, match="two columns are named"):
        desk.read("base,nAB,naB,y\na,1,2,0\nb,3,4,0\n")


def test_a_mixtures_ingredients_are_not_taken_for_measurements_but_a_measurement_beside_them_is(desk):
    rows = [(n * 7 % 31 * 1.07, n * 11 % 29 * 0.93, n % 2 * 5) for n in range(28)]
    lines = [
        f"{a:.1f},{b:.1f},{c},{100 - a - b - c:.1f},{n * 13 % 37 / 7},1" for n, (a, b, c) in enumerate(rows)
    ]
    desk.read("\n".join(["a,b,c,d,seconds,y", *lines]))
    assert len(desk.warnings) == 1 and desk.warned('"seconds"', "looks like a measurement")
    desk.read("\n".join(["a,b,c,y", *(f"{n * 1.5},{60 - n * 2.25},{40 + n * 0.75},1" for n in range(20))]))
    assert not desk.warnings
    desk.read("\n".join(["a,b,y", *(f"{a},{b},1" for a, b, _ in rows)]))
    assert len(desk.warnings) == 1 and desk.warned("check that each of them is a setting")


EXPORTS = {
    "MLflow's download": "Start Time,Duration,Run ID,Name,Source Type,User,Status,x,name,y\n"
    "2026-01-02 03:04:05,1.2s,a1,red-fox,LOCAL,me,FINISHED,1,net,5\n"
    "2026-01-02 03:05:05,3ms,b2,shy-owl,LOCAL,me,KILLED,2,net,0\n"
    "2026-01-02 03:06:05,,c3,odd-elk,LOCAL,me,RUNNING,3,net,0\n",
    "MLflow's search": ",run_id,status,metrics.y,params.x,tags.mlflow.user\n"
    "0,a1,FINISHED,5.0,1,me\n1,b2,FAILED,0.0,2,me\n2,c3,SCHEDULED,,3,me\n",
    "W&B's download": '"Name","State","Notes","Tags","Runtime","x","y"\n'
    '"a-1","finished","-","","12","1","5"\n'
    '"b-2","crashed","-","","3","2","0"\n"c-3","running","-","","1","3","0"\n',
    "W&B's script": ",summary,config,name\n"
    "0,\"{'y': 5, '_wandb': {'runtime': 4}}\",\"{'x': 1, 'z': [1]}\",a-1\n"
    "1,\"{'y': nan}\",{'x': 2},b-2\n",
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_exports_are_read_as_they_are(desk, tool):
    assert memory(desk, EXPORTS[tool]) == {1: {"y": 5}, 2: "failed"}


def test_a_parameter_may_be_named_like_one_of_optunas_own_columns(desk):
    number = Column("number", "number", (7, 8))
    rows = "number,values_0,values_1,params_number,params_other\n0,1,2,7,a\n1,3,4,8,b\n"
    assert memory(desk, rows, number, metrics=["y", "z"]) == {7: {"y": 1, "z": 2}, 8: {"y": 3, "z": 4}}
    assert desk.warned('"values_1" is read as the metric "z"') and desk.warned('"params_other" varies')


def test_a_row_without_parameters_is_left_out_and_one_with_a_gap_is_warned_of(desk):
    z = Column("z", "number", (1, 2))
    assert memory(desk, "run,PARAMS_X,PARAMS_Z,VALUE\nparent,,,9\na,1,,5\nb,2,1,6\n", X, z).keys() == {1, 2}
    assert desk.warned("no value for any parameter", "1 of 3") and desk.warned('"z" has no value in 1 of 2')
