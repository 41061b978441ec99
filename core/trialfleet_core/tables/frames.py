"""Reading columns of Python values, as the text that a CSV file would hold."""

import json
from collections.abc import Iterable, Sequence
from enum import Enum

import numpy as np

from trialfleet_core.errors import BadInput
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.layout import Layout
from trialfleet_core.tables.limits import check_shape
from trialfleet_core.tables.reader import named_columns
from trialfleet_core.tables.table import Table

_MISSING = ("nan", "<NA>", "NaT", "None")
"""How NumPy, pandas and Python print a missing value."""


def table_of(title: str, place: str, columns: Sequence[tuple[str, Iterable[object]]]) -> Table:
    """`title` stands for the file's name in messages, in which row 1 is the first record."""
    cells = [Cells.of(list(map(cell_text, column))) for _, column in columns]
    if not cells or not (length := len(cells[0].codes)):
        raise BadInput(f"{title}: has no rows")
    check_shape(title, length, len(cells))
    layout = Layout([name for name, _ in columns], cells, np.arange(1, length + 1, dtype=np.uint32))
    return Table.of(title, place, named_columns(layout, title, place, []), layout.rows, None, ".")


def cell_text(value: object) -> str:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple | np.ndarray):
        return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value, default=str)
    if (text := str(value)) in _MISSING:
        return ""
    if isinstance(value, bool | np.bool_):
        return text.lower()
    return text.removesuffix(".0") if isinstance(value, float | np.floating) else text
