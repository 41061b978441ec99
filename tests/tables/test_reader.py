import csv
import io
import subprocess
import sys
from datetime import date, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialfleet_core.errors import BadInput
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.reader import read_table

PLAIN = "base,conc,temp,y\nKOAc,0.057,90,5.47\nCsOPiv,0.1,1050,0\nKOAc,1.125,90,78.95\n"
HEADER, *ROWS = PLAIN.splitlines(keepends=True)
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
FORMS = {
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "bars": PLAIN.replace(",", "|"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "quoted decimal commas": "".join('"' + row.replace(";", '","') + '"\n' for row in GERMAN.splitlines()),
    "thousands points": GERMAN.replace("1050", "1.050"),
    "thousands commas": PLAIN.replace("1050", '"1,050"'),
    "exponents": PLAIN.replace("1050", "1.05E+03").replace("0.057", "5.7e-2"),
    "whole numbers with a point": PLAIN.replace("90", "90.0"),
    "byte-order mark": "\ufeff" + PLAIN,
    "byte-order mark before a quoted name": '\ufeff"base"' + PLAIN[4:],
    "Windows line ends": PLAIN.replace("\n", "\r\n"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "no last line end": PLAIN.rstrip(),
    "another row order": HEADER + "".join(reversed(ROWS)),
    "padding": PLAIN.replace(",", " ,  "),
    "empty rows": "\n,,,\n" + PLAIN.replace("\n", "\n\n , ,,\n"),
    "empty columns": "".join(f",{row},,\n" for row in PLAIN.splitlines()),
    "title": "Screen of 3 May\n" + PLAIN,
    "padded titles": "Screen,,,\nExported by,the lab,,\n,,,\n" + PLAIN,
    "title with a comma over semicolons": "Screen, second plate\n" + GERMAN,
    "comment with commas": "# a, b, c, d, e\n" + PLAIN,
    "group names": "inputs,,,output\n" + PLAIN,
    "Excel's separator line": "sep=;\n" + GERMAN,
    "row labels": "," + HEADER + "".join(f"{n},{row}" for n, row in enumerate(ROWS)),
    "joined files": HEADER + ROWS[0] + "\ufeff" + HEADER + ROWS[1] + ROWS[2],
    "units": HEADER + ",M,°C,%\n" + "".join(ROWS),
    "dashes for units": HEADER + ",-,-,-\n" + "".join(ROWS),
    "totals": PLAIN + "Total,,1230,84.42\n",
    "footnote": PLAIN + "\nMeasured by HPLC\n",
    "code fence": f"```csv\n{PLAIN}```\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_changes_nothing(desk, form):
    assert desk.read(FORMS[form]).encode() == desk.read(PLAIN).encode()


def test_a_name_that_starts_like_a_comment_is_still_a_name(desk):
    assert [column.name for column in desk.read("# threads,mode,y\n1,a,\n2,b,\n").columns] == [
        "# threads",
        "mode",
    ]


def test_header_case_changes_no_id(desk):
    assert desk.read(HEADER.upper() + "".join(ROWS)).ids.tolist() == desk.read(PLAIN).ids.tolist()


@pytest.mark.parametrize("form", ["title", "row labels", "units", "totals", "footnote"])
def test_what_is_left_out_by_judgement_is_reported(desk, form):
    desk.read(FORMS[form])
    assert desk.warned("left out")


@pytest.mark.parametrize(
    "rows",
    [
        "max,1,2\nmin,2,3\nmean,3,4\n",
        "auto,auto,auto\n1,2,3\n4,5,6\n",
        "a b,1,2\nc d,3,4\nbaseline,,\n",
        "-,-,-\n+,-,+\n-,+,+\n",
    ],
)
def test_options_that_resemble_totals_units_or_notes_are_kept(desk, rows):
    assert len(desk.read(f"a,b,c\n{rows}")) == 3


CELLS = [
    st.integers(-(10**9), 10**9),
    st.floats(-1e6, 1e6).map(lambda value: round(value, 4)),
    st.sampled_from([1.0, 2.0, 2.5, 1e-7, None]),
    st.sampled_from([True, False, None]),
    st.sampled_from(["007", "12", "NA", "None", "a;b", 'say "x", then', "two\nlines", "Toluène", None]),
]


@settings(max_examples=25)
@given(st.lists(st.tuples(*CELLS), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_every_format_and_row_order_gives_the_same_levels_types_and_ids(new_desk, rows, random):
    desk, names = new_desk(), list("abcde")

    def shuffled():
        return random.sample(rows, len(rows))

    def delimited(separator, mark):
        out = io.StringIO()
        spelled = ([str(v).replace(".", mark) if isinstance(v, float) else v for v in r] for r in shuffled())
        csv.writer(out, delimiter=separator).writerows([names, *spelled])
        return desk.read(out.getvalue(), decimal=mark if separator == ";" else None)

    catalogues = [
        delimited(",", "."),
        delimited(";", ","),
        desk.options(desk.workbook(data=[names, *shuffled()])),
        desk.options(desk.parquet(dict(zip(names, zip(*shuffled(), strict=True), strict=True)))),
    ]
    assert len({catalogue.encode() for catalogue in catalogues}) == 1


@given(st.text('ab1.,;"\n\r\t -#\0', max_size=40))
def test_any_text_is_read_or_refused_with_the_name_of_the_file(new_desk, text):
    try:
        assert len(new_desk().read(text)) >= 1
    except BadInput as error:
        assert str(error).startswith("t.csv: ")


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        (["007", "12", "7"], ("007", "12", "7")),
        (["NA", "None", "EU"], ("EU", "NA", "None")),
        (["NA", "None"], ("NA", "None")),
        (["True", "FALSE", "", "true"], (None, False, True)),
        (["10", "9", "n/a", "", "#DIV/0!"], (None, 9, 10)),
        (["1", "2.0", "-0.0"], (0, 1, 2)),
        (["1", "2.5"], (1.0, 2.5)),
        (["sqrt", "0.5", "1.0", "1", "TRUE"], (True, 0.5, 1, "sqrt")),
        (["1.1", "1.10", "2E3", "beta"], (1.1, "1.10", "2E3", "beta")),
        (["9007199254740993", "9007199254740992"], (9007199254740992, 9007199254740993)),
        (["1" * 30, "1" * 29 + "2"], ("1" * 30, "1" * 29 + "2")),
        (["1_000", "inf", "1e999"], ("1_000", "1e999", "inf")),
        (["\N{MINUS SIGN}5", "+5", ".5"], (-5.0, 0.5, 5.0)),
    ],
)
def test_values_stay_what_they_are(desk, cells, levels):
    assert desk.levels(*cells) == repr(levels)


def test_a_late_decimal_makes_the_whole_column_decimal(desk):
    assert desk.levels(*[1, 2] * 5000, 2.5) == "(1.0, 2.0, 2.5)"


def test_dates_and_narrow_floats_read_alike_in_every_format(desk):
    times = [datetime(2024, 2, 1), datetime(2024, 2, 1, 9, 30)]
    days = [date(2024, 2, 1), date(2024, 3, 1)]
    parquet = desk.parquet({"t": times, "d": days, "x": pl.Series([0.1, 2], dtype=pl.Float32)})
    workbook = desk.workbook(data=[["t", "d", "x"], *zip(times, days, [0.1, 2], strict=True)])
    text = desk.read("t,d,x\n2024-02-01,2024-02-01,0.1\n2024-02-01 09:30:00,2024-03-01,2\n")
    assert desk.options(parquet).encode() == desk.options(workbook).encode() == text.encode()


@pytest.mark.parametrize(
    ("content", "message", "keys", "levels"),
    [
        ("x,y\né,1\n".encode("cp1252"), "not UTF-8.*encoding", {"encoding": "cp1252"}, ("é",)),
        ("x\ty\né\t1\n".encode("utf-16"), "not UTF-8.*encoding", {"encoding": "utf-16"}, ("é",)),
        ("x,y\na,1\n".encode("utf-16-le"), "not UTF-8.*encoding", {"encoding": "utf-16-le"}, ("a",)),
        ("x;y\n1.250;1\n", 'row 2: "x" is "1.250".*decimal', {"decimal": ","}, (1250,)),
        ("x;y\n1,250;1\n", 'row 2: "x" is "1,250".*decimal', {"decimal": ","}, (1.25,)),
        ('x,y\n"64,32",0.5\n', 'both "0.5" and "64,32".*decimal', {"decimal": "."}, ("64,32",)),
        ('x,y\n"0,5",1.500\n', 'both "1.500" and "0,5".*decimal', {"decimal": ","}, (0.5,)),
        ("1,2\n3,4\n", "row 1 has numbers.*header_row", {"header_row": 1}, (3,)),
        ("x\n0,5\n1,5\n", "row 2 has numbers.*separator", {"separator": ";"}, (0.5, 1.5)),
    ],
)
def test_an_ambiguous_file_names_the_key_that_settles_it(desk, content, message, keys, levels):
    with pytest.raises(BadInput, match=rf"t\.csv: .*{message}"):
        desk.read(content)
    assert desk.read(content, **keys).columns[0].levels == levels


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "has no rows"),
        ("a,b, A\n1,2,3\n", 'two columns are named "A"'),
        ("a,b\nx,1\n\n1,4-dioxane,2\nz,3\n", 'row 4: "2" is in column 3, which has no name'),
        ("a,,c,d\nk,l,m,n\no,p,q,r\n", 'row 2: "l" is in column 2, which has no name'),
        ('a,b\nx,1\n"open,2\nz,3\n', 'row 3: a cell that opens with "'),
        ("KOAc,XPhos,DMAc,0.1\nKOAc,SPhos,BuCN,0.2\n", "row 1 has numbers where column names"),
        (b"PK\3\4 cut short", "cannot be read as an xlsx"),
        (b"PAR1 cut short", "cannot be read as Parquet"),
        (b"PAR1\x19\x19\x19\x19\4\0\0\0PAR1", "cannot be read as Parquet"),
        (b"\xd0\xcf\x11\xe0", "is an old xls"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(desk, content, message):
    with pytest.raises(BadInput, match=rf"^t\.csv: {message}"):
        desk.read(content)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"file": "reaction.csv"}, 'no such file.*did you mean "reactions.csv"'),
        ({"file": "data\\x.csv"}, "with / between folders"),
        ({"file": "data\reactions.csv"}, "control character"),
        ({"file": "."}, "is a folder"),
        ({"file": "reactions.csv", "encoding": "ansii"}, r'\[memory\] encoding "ansii" is not known'),
        ({"file": "reactions.csv", "separator": '"'}, r"\[memory\] separator cannot be"),
        ({"file": "reactions.csv", "header_row": 9}, "is empty from .* header_row 9"),
        ({}, r'\[memory\] needs the key "file"'),
    ],
)
def test_a_wrong_key_is_refused(desk, keys, message):
    desk.write(PLAIN, "reactions.csv")
    with pytest.raises(BadInput, match=message):
        read_table(TableFile(**keys), desk.folder, "memory")


def test_a_workbook_with_several_filled_sheets_needs_the_sheet_key(desk):
    name = desk.workbook(Notes=[["Read this"]], Data=[["x"], [1]], Empty=[])
    with pytest.raises(BadInput, match='"Notes", "Data"; choose one with sheet'):
        desk.options(name)
    with pytest.raises(BadInput, match='did you mean "Data"'):
        desk.options(name, sheet="Date")
    assert len(desk.options(name, sheet="data")) == 1
    assert len(desk.options(desk.workbook(Empty=[], Data=[["x"], [1]]))) == 1


def test_cells_are_there_as_text_and_as_numbers_with_their_rows(desk):
    text = desk.write("Plate 3\n\nID;y\n0012;1 200,5\n\n12e4; \n")
    workbook = desk.workbook(data=[["Plate 3"], [], ["ID", "y"], ["0012", 1200.5], [], ["12e4"]])
    for name in text, workbook:
        table = read_table(TableFile(file=name), desk.folder, "results")
        found = [
            (table.rows[row], table.text(row, "id"), table.number(row, "Y")) for row in range(len(table))
        ]
        assert found == [(4, "0012", 1200.5), (6, "12e4", None)]


def test_an_edited_file_is_read_again(desk):
    assert (desk.levels(1), desk.levels(2)) == ("(1,)", "(2,)")


def test_a_csv_file_needs_neither_polars_nor_openpyxl(desk):
    script = """
import pathlib, sys
from trialfleet_workers.evaluators.table import TableFile, read_table
read_table(TableFile(file="t.csv"), pathlib.Path(), "options")
print({"polars", "openpyxl"} & set(sys.modules))
"""
    desk.write(PLAIN)
    assert subprocess.check_output([sys.executable, "-c", script], cwd=desk.folder, text=True) == "set()\n"
