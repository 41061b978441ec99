import openpyxl
import polars as pl
import pytest

from trialfleet_core.study.spec import Metric, Options
from trialfleet_core.tables.options import read_options


class Desk:
    """A folder to write tables in, and the warnings from the last one that was read."""

    def __init__(self, folder):
        self.folder = folder
        self.warnings = []

    def write(self, content, name="t.csv"):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def workbook(self, name="t.xlsx", **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(self.folder / name)
        return name

    def parquet(self, columns, name="t.parquet"):
        pl.DataFrame(columns).write_parquet(self.folder / name)
        return name

    def options(self, file, **keys):
        self.warnings = []
        return read_options(
            Options(file=file, **keys), [Metric(name="y", goal="max")], self.folder, self.warnings
        )

    def read(self, content, **keys):
        return self.options(self.write(content), **keys)

    def levels(self, *cells, **keys):
        """The levels of a column with these cells, spelled so that their types show."""
        rows = "".join(f'"{cell}",1\n' for cell in cells)
        return repr(self.read(f"x,y\n{rows}", **keys).columns[0].levels)

    def warned(self, *words):
        return any(all(word in warning for word in words) for warning in self.warnings)


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture(scope="session")
def new_desk(tmp_path_factory):
    """For property tests, which need a folder for each example."""
    return lambda: Desk(tmp_path_factory.mktemp("desk"))
