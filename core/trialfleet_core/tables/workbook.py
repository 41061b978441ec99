"""Reading the rows of an xlsx workbook, as the text that a CSV file would hold."""

import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from datetime import datetime, time
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import fold
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.limits import MAX_ROWS, check_unpacked

_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]')
"""The parts of a number format in which a percent sign does not multiply by 100."""


def workbook_rows(
    path: Path, spec: TableFile, place: str, percentages: dict[int, list[int]]
) -> Generator[list[str]]:
    """Every row of the sheet, empty ones too. A formula gives the value that was saved with it.

    The number of each row that shows a percentage is added to `percentages`, under the column's index.
    """
    try:
        with path.open("rb") as stream, warnings.catch_warnings():
            # openpyxl warns of styles and extensions that it would lose on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            check_unpacked(str(spec.file), sum(part.file_size for part in ZipFile(stream).infolist()))
            with closing(load_workbook(stream, read_only=True, data_only=True, keep_links=False)) as book:
                for number, row in enumerate(_rows(_sheet(book.worksheets, spec, place)), 1):
                    cells = [_text(cell.value, spec.decimal or ".") for cell in row]
                    for index, cell in enumerate(row):
                        if (
                            type(cell.value) in (int, float)
                            and cell.value
                            and _is_percent(cell.number_format)
                        ):
                            percentages.setdefault(index, []).append(number)
                    while cells and not cells[-1]:
                        cells.pop()
                    yield cells
    except BadInput:
        raise
    except Exception as error:  # a damaged workbook can fail anywhere in zipfile, the XML parser or openpyxl
        raise BadInput(
            f"{spec.file}: cannot be read as an xlsx workbook ({error!s:.100}); save it again as xlsx or CSV"
        ) from None


def _sheet(sheets: list[Any], spec: TableFile, place: str) -> Any:
    if spec.sheet is not None:
        for sheet in sheets:
            if fold(sheet.title) == fold(spec.sheet):
                return sheet
        hint = suggestion(spec.sheet, (sheet.title for sheet in sheets))
        raise BadInput(f'{spec.file}: has no sheet "{spec.sheet}" for [{place}] sheet{hint}')
    shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    filled = [sheet for sheet in shown if len(shown) == 1 or _has_cells(sheet)]
    if len(filled) > 1:
        titles = ", ".join(f'"{sheet.title}"' for sheet in filled[:20])
        raise BadInput(f'{spec.file}: has the sheets {titles}; choose one with sheet = "..." in [{place}]')
    return (filled or sheets)[0]


def _has_cells(sheet: Any) -> bool:
    return any(cell.value is not None for row in islice(_rows(sheet), MAX_ROWS) for cell in row)


@lru_cache(maxsize=256)
def _is_percent(number_format: str) -> bool:
    return "%" in _LITERALS.sub("", number_format)


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs declare a size that leaves cells out
    rows: Iterator[tuple[Any, ...]] = sheet.iter_rows()
    return rows


def _text(value: object, decimal: str) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value).replace("_x000D_", "\r")  # how Excel stores a carriage return
