import pytest

from support.plugins import context_for, pinning_for
from trialfleet_core.errors import BadInput, Fault
from trialfleet_core.space.options import Column, Option, Range
from trialfleet_core.study.spec import Metric, Options, TableFile
from trialfleet_core.tables.options import read_options
from trialfleet_core.tables.results import read_results
from trialfleet_workers.evaluators.table import TableEvaluator
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.registry import find

X = Column("x", "number", (1, 2))


def results(desk, content, *columns, metrics=("y",)):
    spec = TableFile(file=desk.write(content))
    return read_results(spec, desk.folder, "memory", columns or [X], metrics, desk.warnings)


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        (X, "2.0", 2),
        (X, "7", 7),
        (Column("x", "number", (None, 1)), "NA", None),
        (Column("x", "number", (0.5, 1.0)), "3", 3.0),
        (Column("x", "number", (), Range(0, 9)), "3", 3.0),
        (Column("x", "number", (), Range(0, 9, integer=True)), "3.0", 3),
        (Column("x", "category", ("1", "2")), "2", "2"),
        (Column("x", "category", ("1", "2")), "3", "3"),
        (Column("x", "category", ("007", "b")), "7", "007"),
        (Column("x", "category", ("true", "maybe")), "TRUE", "true"),
        (Column("x", "category", ("EU", "US")), "NA", "NA"),
        (Column("x", "category", (False, True)), "TRUE", True),
        (Column("x", "category", (0.5, "auto")), "0.50", 0.5),
        (Column("x", "category", ("", "-O2")), "", ""),
        (Column("x", "category", ("", "-O2")), "'-O2", "-O2"),
        (Column("x", "category", ("é", "b")), "e\u0301", "é"),
        (Column("x", "text", ("a", "b")), "1.50", "1.50"),
    ],
)
def test_values_are_typed_to_match_the_parameter(desk, column, cell, value):
    (found,) = results(desk, f"X,y\n{cell},1\n", column)
    assert repr(found.option) == repr(Option.of({"x": value}))


def test_the_order_of_results_is_not_the_files(desk):
    rows = ["1,5\n", "2,\n", "1,3\n", "2,4\n", "1,failed\n"]
    assert results(desk, "x,y\n" + "".join(rows)) == results(desk, "x,y\n" + "".join(reversed(rows)))


@pytest.mark.parametrize("cell", ["", "NaN", "inf", "#DIV/0!", "crashed"])
def test_a_metric_with_no_number_is_a_failure_and_keeps_no_number(desk, cell):
    found = results(desk, f"x,y,z\n1,5,6\n2,{cell},7\n", metrics=["y", "z"])
    outcomes = {one.option.params["x"]: (one.outcome.status, one.outcome.metrics) for one in found}
    assert outcomes == {1: ("ok", {"y": 5, "z": 6}), 2: ("failed", {})}
    assert desk.warned('row 3: "y"', "count as failed")


def test_a_parameter_with_one_value_need_not_be_a_column(desk):
    (found,) = results(desk, "x,y\n1,5\n", X, Column("mode", "category", ("fast",)))
    assert found.option == Option.of({"x": 1, "mode": "fast"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,yy\n1,5\n", r'no column "y" for \[metrics\]; did you mean "yy"'),
        ("xx,y\n1,5\n", 'no column "x" .*did you mean "xx"'),
        ("x,y\n1,5\n2,45%\n", 'row 3: "y" is "45%", which is not a number'),
        ("x,y\n1,good\n2,bad\n", "no other row has a number"),
        ("x,y\n1,5\ntwo,6\n", 'row 3: "x" is "two", but that parameter is a number'),
    ],
)
def test_unusable_results_are_refused(desk, content, message):
    with pytest.raises(BadInput, match=message):
        results(desk, content)


class Bound:
    """The table evaluator, bound to the options in a file."""

    def __init__(self, folder, options, file=None, metric="y"):
        self.metric = metric
        self.listed = read_options(Options(**options), [Metric(name=metric, goal="max")], folder, [])
        self.pinning = pinning_for(folder, self.listed, options=options, metrics={metric: "max"})
        self.evaluator = find("evaluator", "table").parse({"file": file or options["file"]})
        self.traits = self.evaluator.bind(self.pinning)
        self.context = context_for(folder, self.pinning, self.traits)

    def measure(self, seed=0, **params):
        request = EvaluateRequest(Option.of(params), [self.metric], seed)
        return self.evaluator.evaluate(request, self.context).metrics.get(self.metric)


def test_an_evaluation_draws_one_repeated_row_by_its_seed(desk):
    bound = Bound(desk.folder, {"file": desk.write("x,y\n1,5\n2,9\n1,3\n1,\n")})
    draws = [bound.measure(seed, x=1) for seed in range(30)]
    assert [draws.count(value) for value in (3, 5, None)] == [10, 10, 10]
    assert draws == [bound.measure(seed, x=1) for seed in range(30)]
    assert bound.traits.cheap and bound.traits.recorded
    assert bound.pinning.answers == {desk.folder / "t.csv"}
    with pytest.raises(Fault, match="no row for x = 3"):
        bound.measure(x=3)


def test_the_one_blob_depends_on_neither_format_nor_row_order(desk):
    files = [
        desk.write("x,y\n1,5\n2,9.5\n1,3\n1,NA\n"),
        desk.write("Y;X\n;1\n3;1\n9,5;2\n5;1\n", "other.csv"),
        desk.workbook(data=[["x", "y"], [2, 9.5], [1, 3], [1, None], [1, 5]]),
        desk.parquet({"x": [1.0, 1.0, 2.0, 1.0], "y": [float("nan"), 5.0, 9.5, 3.0]}),
    ]
    assert len({name for file in files for name in Bound(desk.folder, {"file": file}).pinning.blobs}) == 1


def test_reading_keys_carry_over_from_the_options_and_the_file_is_parsed_once(desk, monkeypatch):
    options = {"file": desk.write("x;y\né;1,250\n".encode("cp1252")), "encoding": "cp1252", "decimal": ","}
    desk.options(**options)
    monkeypatch.delattr("trialfleet_core.tables.reader.find_layout")
    assert Bound(desk.folder, options).measure(x="é") == 1.25


def test_options_with_no_row_are_counted_and_one_is_shown(desk):
    options = {"file": desk.write("x\n1\n2\n3\n", "options.csv")}
    with pytest.raises(BadInput, match=r"t\.csv: has no row for 2 of the 3 options, such as x = [23]"):
        Bound(desk.folder, options, desk.write("x,y\n1,5\n"))


def test_the_baseline_needs_a_row_but_need_not_be_listed(desk):
    options = {"file": desk.write("x\n1\n2\n", "options.csv"), "baseline": {"x": 0}}
    assert Bound(desk.folder, options, desk.write("x,y\n0,4\n1,5\n2,6\n")).measure(x=0) == 4
    with pytest.raises(BadInput, match=r"no row for \[options\] baseline, x = 0"):
        Bound(desk.folder, options, desk.write("x,y\n1,5\n2,6\n"))


def test_repeats_that_differ_in_an_unmentioned_column_get_a_warning(desk):
    options = {"file": desk.write("x\n1\n", "options.csv")}
    warning, draw = Bound(desk.folder, options, desk.write("x,temp,y\n1,90,5\n1,120,6\n")).pinning.warnings
    assert '"temp" is not a parameter' in warning and "the best result is one draw" in draw


def test_a_space_that_is_not_listed_is_refused(desk):
    with pytest.raises(BadInput, match="cannot have a range"):
        TableEvaluator(file=desk.write("x,y\n1,5\n")).bind(pinning_for(desk.folder))


@pytest.mark.parametrize(
    ("file", "metric", "ignore", "count"),
    [
        ("Crossed barrel_dataset.csv", "toughness", [], 600),
        ("direct_arylation_experiment_index.csv", "yield", ["entry"], 1728),
        ("rxnpredict_data_table.csv", "yield", ["plate", "row", "col"], 4599),
    ],
)
def test_published_tables_work_as_they_are(shared, file, metric, ignore, count):
    bound = Bound(shared / "raw", {"file": file, "ignore": ignore}, metric=metric)
    assert len(bound.listed) == count
    assert bound.measure(**next(iter(bound.listed)).params) >= 0


def test_the_reason_for_a_blank_metric_is_fixed_because_run_ids_depend_on_it(desk):
    spec = TableFile(file=desk.write("x,y,z\n1,,5\n2,3,4\n"))
    found = read_results(spec, desk.folder, "memory", [Column("x", "number", (1, 2))], ["y", "z"], [])
    assert {one.outcome.reason for one in found} == {'the metric "y" is missing', None}
