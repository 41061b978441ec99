import csv
import io

import openpyxl
import polars as pl
import pytest

from trialfleet_core.errors import BadInput
from trialfleet_core.space.options import Column, Option
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.results import read_results
from trialfleet_core.tables.writer import write_table

FORMULAS = ["=1+1", "+x", "@x", "-cmd", "\t=1", " =1"]


def written(values, format, name="x"):
    out = io.BytesIO()
    write_table(({name: value} for value in values), [name], format, out)
    out.seek(0)
    return out


@pytest.mark.parametrize("format", ["csv", "tsv"])
def test_formulas_are_defused_in_text_files_and_negative_numbers_are_not(format):
    text = written([*FORMULAS, -5, -0.5, "$(x)", True, None], format, "=name").read().decode()
    cells = [cell for (cell,) in csv.reader(io.StringIO(text), delimiter="\t" if format == "tsv" else ",")]
    assert cells == ["'=name", *(f"'{formula}" for formula in FORMULAS), "-5", "-0.5", "$(x)", "true", ""]


def test_a_workbook_stores_text_as_text_and_numbers_in_full():
    texts, numbers = [*FORMULAS, "#N/A", "007"], [-5, 0.1 + 0.2]
    sheet = openpyxl.load_workbook(written([*texts, *numbers, 10**17 + 1, "a\x1bb"], "xlsx", "=name")).active
    assert [(cell.value, cell.data_type) for (cell,) in sheet] == [
        *((text, "s") for text in ["=name", *texts]),
        *((number, "n") for number in numbers),
        (str(10**17 + 1), "s"),
        ("a\ufffdb", "s"),
    ]


def test_text_too_long_for_a_workbook_is_refused_and_not_cut():
    with pytest.raises(BadInput, match="row 2 does not fit in xlsx"):
        written(["a" * 40_000], "xlsx")


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ([1, None], [1, None]),
        ([1] * 200 + [0.5], [1.0] * 200 + [0.5]),
        ([True, None], [True, None]),
        ([1, "auto", True, None], ["1", "auto", "true", None]),
        ([2**70], [str(2**70)]),
        ([{"a": 1}], ['{"a": 1}']),
        ([], []),
    ],
)
def test_a_parquet_column_takes_the_narrowest_type_that_holds_it(values, stored):
    assert repr(pl.read_parquet(written(values, "parquet"))["x"].to_list()) == repr(stored)


@pytest.mark.parametrize("format", ["csv", "tsv", "xlsx", "parquet"])
def test_what_is_written_comes_back_as_the_same_options(desk, format):
    levels = (None, True, -1, 0.1 + 0.2, "007", "=1+1", "-O2", "<script>", 'a,"b"\tc\nd', "é")
    with (desk.folder / "t").open("wb") as out:
        write_table([{"x": level, "y": -n} for n, level in enumerate(levels)], ["x", "y"], format, out)
    found = read_results(
        TableFile(file="t"), desk.folder, "memory", [Column("x", "category", levels)], ["y"], []
    )
    assert {one.option.id: one.outcome.metrics["y"] for one in found} == {
        Option.of({"x": level}).id: -n for n, level in enumerate(levels)
    }
