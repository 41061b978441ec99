import json
import subprocess
import sys
import zipfile

import polars as pl
import pytest

from trialfleet_core.errors import BadInput
from trialfleet_core.study.file import MAX_STUDY_BYTES
from trialfleet_core.tables import limits
from trialfleet_core.tables.parquet_footer import read_footer

# The cap comes after the imports, whose address space depends on the machine.
CAPPED = """
import json, pathlib, resource, sys
import openpyxl, polars, psutil
from trialfleet_core.errors import BadInput
from trialfleet_core.study.spec import TableFile
from trialfleet_core.study.file import load_study
from trialfleet_core.tables.reader import read_table

cap = psutil.Process().memory_info().vms + 100 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
refusals = {}
for name in sys.argv[1:]:
    try:
        if name.endswith(".toml"):
            load_study(pathlib.Path(name))
        else:
            read_table(TableFile(file=name), pathlib.Path(), "options")
    except BadInput as error:
        refusals[name] = str(error)
print(json.dumps(refusals))
"""


def test_files_past_a_limit_are_refused_within_100_mb(desk):
    for name in "large.csv", "large.toml":
        with (desk.folder / name).open("wb") as stream:
            stream.truncate(2**32)
    with (
        zipfile.ZipFile(desk.folder / "packed.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        book.open("xl/sharedStrings.xml", "w") as part,
    ):
        for _ in range(1 + (limits.MAX_UNPACKED_BYTES >> 20)):
            part.write(bytes(2**20))
    wide = [f"c{n}" for n in range(limits.MAX_COLUMNS + 1)]
    expected = {
        "large.csv": "256 MB",
        "large.toml": "2 MB",
        "packed.xlsx": "256 MB once unpacked",
        desk.write(",".join(wide) + "\n1\n", "wide.csv"): "5,000 columns",
        desk.workbook("wide.xlsx", data=[wide, [1]]): "5,000 columns",
        desk.parquet({name: [1] for name in wide}, "wide.parquet"): "5,000 columns",
        desk.write("x\n" + "1\n" * limits.MAX_ROWS, "long.csv"): "2,000,000 rows",
        desk.parquet({"x": pl.zeros(limits.MAX_ROWS + 1, eager=True)}, "long.parquet"): "2,000,000 rows",
        desk.parquet(dict.fromkeys(wide[:26], pl.repeat(True, 10**6, eager=True)), "full.parquet"): "cells",
        desk.write("x\n" + "ab," * 10**7, "line.csv"): "row 2: a row is limited",
        desk.write("x\n" + '"a\n",' * 10**6, "lines.csv"): "row 2: a row is limited",
        desk.write("x\na\n" + "b" * (limits.MAX_CELL_LENGTH + 1), "cell.csv"): "row 3: a cell is limited",
        desk.write("x\na\n" + "b" * 10**6, "cell2.csv"): "row 3: a cell is limited",
        desk.write("x = " + "[" * (MAX_STUDY_BYTES - 4), "lists.toml"): "at most 32 deep",
        desk.write("x = " + "{a=" * 10**5, "tables.toml"): "at most 32 deep",
        desk.write('"a".' * 10**5 + "b = 1", "keys.toml"): "at most 32 deep",
    }
    refusals = json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, *expected], cwd=desk.folder))
    for name, limit in expected.items():
        assert refusals[name].startswith(f"{name}: ") and limit in refusals[name]


def test_parquet_is_refused_by_the_size_that_it_declares(desk, monkeypatch):
    name = desk.parquet({"x": [n / 7 for n in range(20_000)]})
    assert read_footer(desk.folder / name).unpacked_bytes >= 8 * 20_000
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 8 * 20_000 - 1)
    monkeypatch.delattr(pl, "read_parquet")
    with pytest.raises(BadInput, match="once unpacked"):
        desk.options(name)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.Series(["a", "b" * (limits.MAX_CELL_LENGTH + 1)]), "row 2: a cell is limited"),
        (pl.Series(["a" * 90_000] * 30), "once unpacked"),
        (pl.Series([[1], [2]]), '"x" holds lists'),
    ],
)
def test_parquet_cells_are_limited_too(desk, monkeypatch, column, message):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(BadInput, match=message):
        desk.options(desk.parquet({"x": column}))


def test_cells_are_counted_as_a_csv_file_is_read(desk, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    assert len(desk.read("a,b\n" + "1,2\n" * 50)) == 1
    with pytest.raises(BadInput, match="100 cells"):
        desk.read("a,b\n" + "1,2\n" * 51)
