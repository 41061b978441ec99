"""Rows that are part of a sheet but not of its data: units, notes, totals and repeated headers."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.errors import BadInput
from trialfleet_core.space.options import fold
from trialfleet_core.tables.table import Table
from trialfleet_core.tables.values import boolean, is_number, is_placeholder

Rows = NDArray[np.bool_]
_TOTALS = ("total", "totals", "grand total")
_SUMMARIES = (*_TOTALS, "sum", "mean", "average")


def drop_non_data_rows(table: Table, warnings: list[str]) -> Table:
    """Drop the rows that are not data. Warn about notes, units and totals, since those are guesses."""
    table = _without(table, _empty(table) | _headers(table))
    for find, what in (_notes, "a note"), (_units, "units"), (_totals, "totals"):
        if (rows := find(table)).any():
            more = f", and {rows.sum() - 1:,} more like it" if rows.sum() > 1 else ""
            warnings.append(
                f"{table.file}: row {table.rows[rows][0]} looks like {what} and was left out{more}"
            )
            table = _without(table, rows)
    return table


def _without(table: Table, rows: Rows) -> Table:
    if rows.all():
        raise BadInput(f"{table.file}: has no rows below its column names")
    if not rows.any():
        return table
    columns = {name: cells.take(~rows) for name, cells in table.columns.items()}
    return replace(table, columns=columns, rows=table.rows[~rows])


def _empty(table: Table) -> Rows:
    rows = np.ones(len(table), np.bool_)
    for cells in table.columns.values():
        if rows.any():
            rows &= cells.blank
    return rows


def _headers(table: Table) -> Rows:
    """Rows that repeat the header, as they do where two files were joined."""
    rows = np.full(len(table), len(table.names) > 1)
    for name, cells in table.columns.items():
        present = np.unique(cells.codes[rows]).tolist()
        rows &= np.isin(cells.codes, [code for code in present if _is_name(cells.texts[code], name)])
    return rows


def _is_name(text: str, name: str) -> bool:
    return fold(text.removeprefix("\ufeff")) == fold(name)


def _notes(table: Table) -> Rows:
    """Rows with only a phrase in the first column, in a table whose other rows fill at least two more."""
    first, *others = table.columns.values()
    alone = np.ones(len(table), np.bool_)
    for cells in others:
        if alone.any():
            alone &= cells.blank
    if alone.all() or not alone.any() or sum(not cells.blank[~alone].any() for cells in others) < 2:
        return np.zeros(len(table), np.bool_)
    return alone & first.rows_with(
        text for text in first.texts if " " in text or text.startswith(("#", "```"))
    )


def _units(table: Table) -> Rows:
    """A first row that has words above numeric columns, either in brackets or beside an empty cell."""
    rows = np.zeros(len(table), np.bool_)
    tops = {name: table.text(0, name) for name in table.names}
    words = {name: text for name, text in tops.items() if text == "-" or not is_placeholder(text)}
    if (
        len(table) < 3
        or not words
        or any(is_number(text) or boolean(text) is not None for text in words.values())
    ):
        return rows
    if all(_is_only_word(table, name, text) for name, text in words.items()):
        bracketed = all(text[0] + text[-1] in ("()", "[]") for text in words.values())
        rows[0] = bracketed or any(_is_only_gap(table, name) for name in tops if name not in words)
    return rows


def _is_only_word(table: Table, name: str, word: str) -> bool:
    cells = table.cells(name)
    numeric = all(text == word or is_number(text) or is_placeholder(text) for text in cells.texts)
    return numeric and cells.rows_with([word]).sum() == 1


def _is_only_gap(table: Table, name: str) -> bool:
    return bool(table.cells(name).rows_with([table.text(0, name)]).sum() == 1)


def _totals(table: Table) -> Rows:
    """A last row with a unique label such as "total".

    "mean" and "sum" may be real values, so such a row must also have the only empty cell of some column.
    """
    rows = np.zeros(len(table), np.bool_)
    last = {name: table.text(len(table) - 1, name) for name in table.names}
    labels = [(name, text) for name, text in last.items() if not is_number(text) and not is_placeholder(text)]
    if len(table) < 3 or len(table.names) < 2 or len(labels) != 1:
        return rows
    name, text = labels[0]
    if (label := fold(text).rstrip(":")) in _SUMMARIES and table.cells(name).rows_with([text]).sum() == 1:
        gap = any(cells.blank[-1] and cells.blank.sum() == 1 for cells in table.columns.values())
        rows[-1] = gap or label in _TOTALS
    return rows
