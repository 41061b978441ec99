"""Finding the header and the data among a sheet's rows, skipping titles and empty rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice, zip_longest

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.errors import BadInput
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.limits import MAX_CELL_LENGTH, MAX_COLUMNS, MAX_ROWS, cell_too_long, check_shape
from trialfleet_core.tables.values import is_number

Row = tuple[int, list[str]]
_SAMPLE_ROWS = 50
_BLOCK_CELLS = 4_000


@dataclass(frozen=True)
class Layout:
    """The header, whose names may be blank, the cells under each name, and each row's number in the file."""

    header: list[str]
    columns: list[Cells]
    rows: NDArray[np.uint32]
    title_end_row: int | None = None
    """The header's row, if there are titles above it."""
    percentages: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For a column's index in a workbook, the rows in which it shows a percentage."""


def find_layout(rows: Iterator[list[str]], spec: TableFile, place: str) -> Layout:
    filled = _filled(rows, spec)
    top = list(islice(filled, _SAMPLE_ROWS))
    if not top:
        below = f" from [{place}] header_row {spec.header_row} on" if spec.header_row else ""
        raise BadInput(f"{spec.file}: is empty{below}; it needs a row of column names, and rows below that")
    start = 0 if spec.header_row else _header_position([cells for _, cells in top])
    number, header = top[start]
    if max(map(len, header)) > MAX_CELL_LENGTH:
        raise cell_too_long(str(spec.file), number)
    if not spec.header_row and _looks_like_data(header, top[start + 1 :]):
        raise BadInput(
            f"{spec.file}: row {number} has numbers where column names are expected; add a row of names, "
            f"or set header_row or separator in [{place}]"
        )
    columns, numbers = _columns(chain(top[start + 1 :], filled), len(header), str(spec.file))
    header = header + [""] * (len(columns) - len(header))
    return Layout(header, columns, numbers, number if start else None)


def _filled(rows: Iterator[list[str]], spec: TableFile) -> Iterator[Row]:
    first = spec.header_row or 1
    for number, cells in enumerate(rows, 1):
        if number > MAX_ROWS or len(cells) > MAX_COLUMNS:
            check_shape(str(spec.file), number, len(cells))
        if number >= first and any(map(str.strip, cells)):
            yield number, cells


def _header_position(rows: Sequence[list[str]]) -> int:
    """The first row that names the columns which most rows fill. Rows above it are titles."""
    filled = [{index for index, cell in enumerate(cells) if cell.strip()} for cells in rows]
    counts = Counter(chain.from_iterable(filled))
    used = {index for index, times in counts.items() if times > 1 and 2 * times >= len(rows)}
    for position, named in enumerate(filled):
        if _is_comment(rows[position], rows[position + 1 : position + 2]):
            continue
        # One name may be missing, because pandas and R write none above their row labels.
        lacking = used - named
        if not lacking or lacking == {0} or (len(lacking) == 1 and len(named) > 2):
            return position
    return 0


def _is_comment(cells: list[str], following: Sequence[list[str]]) -> bool:
    """Whether the row is a comment. `# threads` with a number below it is a column name instead."""
    return cells[0].startswith("# ") and any(
        row[0].strip() and not is_number(row[0].strip()) for row in following
    )


def _looks_like_data(header: list[str], below: Sequence[Row]) -> bool:
    """Whether half of the names are numbers, or one is a number and some name recurs in its own column."""
    names = [cell.strip() for cell in header]
    numbers = sum(map(is_number, names))
    recurs = (name and name == cell for _, cells in below for name, cell in zip(names, cells, strict=False))
    return 2 * numbers >= sum(map(bool, names)) or (numbers > 0 and any(recurs))


def _columns(rows: Iterator[Row], width: int, file: str) -> tuple[list[Cells], NDArray[np.uint32]]:
    """Turn rows into columns a block at a time, so that each repeated text is held in RAM only once."""
    indexes: list[defaultdict[str, int]] = []
    codes: list[list[NDArray[np.uint32]]] = []
    numbers: list[int] = []
    while True:
        block = list(islice(rows, max(20, _BLOCK_CELLS // width)))
        columns = list(zip_longest(*(cells for _, cells in block), fillvalue=""))
        width = max(width, len(columns))
        check_shape(file, len(numbers) + len(block), width)
        while len(indexes) < width:
            indexes.append(defaultdict(count().__next__))
            codes.append([np.full(len(numbers), indexes[-1][""] if numbers else 0, np.uint32)])
        if not block:
            break
        columns += [("",) * len(block)] * (width - len(columns))
        for index, parts, cells in zip(indexes, codes, columns, strict=True):
            known = len(index)
            parts.append(np.fromiter(map(index.__getitem__, cells), np.uint32, len(block)))
            if len(index) > known and len(longest := max(cells, key=len)) > MAX_CELL_LENGTH:
                raise cell_too_long(file, block[cells.index(longest)][0])
        numbers += [number for number, _ in block]
    whole = [
        Cells.trimmed(list(index), np.concatenate(parts)) for index, parts in zip(indexes, codes, strict=True)
    ]
    return whole, np.array(numbers, np.uint32)
