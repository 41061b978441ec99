"""Writing tables so that a spreadsheet never runs a cell's text as a formula."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import BinaryIO, Literal

from trialfleet_core.errors import BadInput

Cell = str | int | float | bool | None
XLSX_ROWS = 1_048_576
XLSX_CELL_LENGTH = 32_767

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_table(
    rows: Iterable[Mapping[str, object]],
    names: Sequence[str],
    format: Literal["csv", "tsv", "xlsx", "parquet"],
    out: BinaryIO,
) -> None:
    """Write the columns `names`, and leave `out` open. A name that a row lacks is an empty cell."""
    cells = ([_cell(row.get(name)) for name in names] for row in rows)
    if format == "parquet":
        _write_parquet(cells, names, out)
    elif format == "xlsx":
        _write_workbook(cells, names, out)
    else:
        writer = csv.writer(_Utf8(out), delimiter="\t" if format == "tsv" else ",")
        for row in chain([names], cells):
            writer.writerow([escape_formula(cell) if isinstance(cell, str) else _text(cell) for cell in row])


def cell_text(value: object) -> str:
    """A value as the text of a cell, which is empty for `None` and for NaN."""
    return _text(_cell(value))


def escape_formula(text: str) -> str:
    """`text`, with an apostrophe before it if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


class _Utf8:
    def __init__(self, out: BinaryIO) -> None:
        self._out = out

    def write(self, text: str) -> None:
        self._out.write(text.encode(errors="replace"))


def _cell(value: object) -> Cell:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, dict | list | tuple)
        else str(value)
    )


def _text(cell: Cell) -> str:
    return "" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def _write_workbook(rows: Iterator[list[Cell]], names: Sequence[str], out: BinaryIO) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("trialfleet")
    sheet.freeze_panes = "A2"

    def stored(value: Cell) -> object:
        if value is None or isinstance(value, bool):
            return value
        # Pass text with an explicit type, because openpyxl would round a float and treat "=..." as a formula.
        cell = WriteOnlyCell(sheet, _NOT_XML.sub("\ufffd", str(value)))
        exact = isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15)
        cell.data_type = "n" if exact else "s"
        if not exact:
            cell.quotePrefix = True  # so that it stays text when it is edited
        return cell

    try:
        for number, row in enumerate(chain([names], rows), 1):
            if number > XLSX_ROWS or any(
                isinstance(cell, str) and len(cell) > XLSX_CELL_LENGTH for cell in row
            ):
                raise BadInput(
                    f"row {number} does not fit in xlsx, which holds {XLSX_ROWS:,} rows and "
                    f"{XLSX_CELL_LENGTH:,} characters in a cell; write CSV or Parquet instead"
                )
            sheet.append(list(map(stored, row)))
    except BaseException:
        sheet.close()
        raise
    book.save(out)


def _write_parquet(rows: Iterator[list[Cell]], names: Sequence[str], out: BinaryIO) -> None:
    import polars as pl

    def series(name: str, cells: Sequence[Cell]) -> pl.Series:
        kinds = set(map(type, cells)) - {type(None)}
        largest = max((abs(cell) for cell in cells if type(cell) is int), default=0)
        if kinds == {bool}:
            return pl.Series(name, cells, pl.Boolean)
        if kinds == {int} and largest < 2**63:
            return pl.Series(name, cells, pl.Int64)
        if kinds and kinds <= {int, float} and largest <= 2**53:
            return pl.Series(name, [None if cell is None else float(cell) for cell in cells], pl.Float64)
        texts = [None if cell is None else _text(cell).encode(errors="replace").decode() for cell in cells]
        return pl.Series(name, texts, pl.String)

    columns = list(zip(*rows, strict=True)) or [()] * len(names)
    pl.DataFrame([series(name, cells) for name, cells in zip(names, columns, strict=True)]).write_parquet(out)
