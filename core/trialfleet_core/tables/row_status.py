"""Which rows of a table of results failed or have no result, by its status column and its metrics' cells."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.errors import BadInput
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.marks import Mark, mark_of
from trialfleet_core.tables.table import Table
from trialfleet_core.tables.values import is_placeholder

Rows = NDArray[np.bool_]

_LEFT_OUT: tuple[Mark, ...] = ("pruned", "unmeasured")
_TREATMENT: dict[Mark, str] = {
    "failed": "count as failed, and their numbers are not used",
    "timeout": "count as timed out, and their numbers are not used",
    "pruned": "were stopped early, so they are neither results nor failures, and are left out",
    "unmeasured": "have no result yet, and are left out",
}


def marked_rows(
    table: Table, statuses: Sequence[str], metrics: Sequence[str], partial: bool, warnings: list[str]
) -> tuple[NDArray[np.str_], Rows]:
    """For each row "failed", "timeout" or "", and whether it is left out. Each decision is warned of.

    With `partial`, a row is kept if only some of its metrics are not measured yet.
    """
    marks = np.full(len(table), "", "U10")

    def note(name: str, rows: Rows, mark: Mark) -> None:
        if (rows := rows & (marks == "")).any():
            marks[rows] = mark
            texts = table.cells(name).take(rows).texts
            also = "".join(
                f' or "{text:.30}"' for text in texts[:4] if text != table.text(int(rows.argmax()), name)
            )
            warnings.append(
                f"{table.at(int(rows.argmax()), name)}{also and f' (elsewhere{also[3:]})'}; such rows "
                f"{_TREATMENT[mark]} ({rows.sum():,} of {len(table):,})"
            )

    for name in statuses:
        for mark in _TREATMENT:
            note(name, rows_marked(table.cells(name), mark), mark)
        cells = table.cells(name)
        if unknown := [text for text in cells.texts if not is_placeholder(text) and not mark_of(text)]:
            warnings.append(
                f"{table.locate(name, unknown)}, which is not a known status, so the row's numbers are used; "
                "if it has no result, write failed, timeout or skipped there"
            )
    has_number = np.zeros(len(table), np.bool_)
    for cells in map(table.cells, metrics if partial else ()):
        has_number |= cells.rows_with(text for text in cells.texts if _has_digit(text) and not mark_of(text))
    for name in metrics:
        for mark in _LEFT_OUT:
            note(name, rows_marked(table.cells(name), mark) & ~has_number, mark)
    left_out = np.isin(marks, _LEFT_OUT)
    if left_out.all():
        raise BadInput(f"{table.file}: no row has a result: each is marked as pruned or as not measured yet")
    return np.where(left_out, "", marks), left_out


def rows_marked(cells: Cells, *marks: Mark) -> Rows:
    # A cell that starts with a digit is a value, and there may be millions of those.
    return cells.rows_with(text for text in cells.texts if not text[:1].isdigit() and mark_of(text) in marks)


def blanked(table: Table, name: str, rows: Rows) -> Table:
    """The table with these cells of a column emptied, so that what they hold need not be a number."""
    if not rows.any():
        return table
    cells = table.cells(name)
    texts = list(cells.texts) if "" in cells.texts else [*cells.texts, ""]
    emptied = Cells(texts, np.where(rows, texts.index(""), cells.codes).astype(np.uint32))
    return replace(table, columns={**table.columns, table.key(name): emptied.take(np.ones_like(rows))})


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
