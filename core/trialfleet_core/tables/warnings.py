"""Warnings about a parameter that was read as written, but perhaps not as meant."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from unicodedata import normalize

import numpy as np

from trialfleet_core.space.options import Column, fold, spelling
from trialfleet_core.tables.cells import Codes
from trialfleet_core.tables.marks import marks_failures
from trialfleet_core.tables.mixtures import ingredients
from trialfleet_core.tables.table import Table
from trialfleet_core.tables.values import is_number, is_placeholder

_ID_NAME = re.compile(r"#|no\.?|nr\.?|entry|index|idx|uuid|run|trial|unnamed: \d+|(.*[ _.-])?id")
_VERSION = re.compile(r"^\d+\.[1-9]0$", re.MULTILINE)
_MIN_ROWS = 12
_LEVELS_SHOWN = 10
_MEASUREMENT = "a measurement, which could reveal the results"
_TEXT_HINT = "if it is a name, add the column to [options] text"


def parameter_warnings(table: Table, column: Column, codes: Codes) -> Iterator[str]:
    if column.levels[0] is None:
        first = table.locate(column.name, [table.text(int(codes.argmin()), column.name)])
        yield f"{first}; that is a missing value ({np.count_nonzero(codes == 0):,} of {len(table):,} rows)"
    if column.kind == "number":
        yield from _names_as_numbers(table, column)
    if column.kind == "category":
        yield from _text_among_numbers(table, column)
        yield from _near_duplicates(table, column)


def role_warnings(table: Table, parameters: Sequence[tuple[Column, Codes]]) -> Iterator[str]:
    """Warn of columns that may not be parameters at all. If there is only one, every row may differ in it."""
    columns = [column for column, _ in parameters if column.kind != "text" and len(parameters) > 1]
    for column in columns:
        if marks_failures(table, column.name):
            yield (
                f'{table.file}: "{column.name}" looks like the status of each row, which could reveal the '
                "results; if it is not a parameter, add it to [options] ignore"
            )
    roles = [(column, role) for column in columns if (role := _suspected_role(column, len(table)))]
    mixed = ingredients(parameters, {column.name for column, _ in roles}) if roles else set()
    if not mixed and [role for _, role in roles] == [_MEASUREMENT] * len(parameters):
        yield (
            f"{table.file}: every parameter has a different value in most rows, so a result among them would "
            "not stand out; check that each of them is a setting"
        )
        return
    for column, role in roles:
        if column.name not in mixed:
            yield (
                f'{table.file}: "{column.name}" has {len(column.levels):,} values in {len(table):,} rows and '
                f"looks like {role}; if it is not a parameter, add it to [options] ignore"
            )


def unknown_level_warnings(table: Table, parameter: Column, found: Column) -> Iterator[str]:
    """Warn of names in earlier results that a parameter lacks. `found` has a level for each distinct cell.

    They are not corrected, because case and signs can matter, as in "Co" and "CO" or "(+)" and "(-)".
    """
    if parameter.kind != "category":
        return
    known, cells = set(map(spelling, parameter.levels)), table.cells(parameter.name)
    names = {_letters(level): level for level in parameter.levels if isinstance(level, str)}
    unknown = [value for value in found.levels if isinstance(value, str) and spelling(value) not in known]
    unknown.sort(key=lambda text: _letters(text) not in names)
    for text in unknown[:_LEVELS_SHOWN]:
        near = get_close_matches(_letters(text), names, n=1, cutoff=0.7)
        rows = f"{cells.rows_with([text]).sum():,} of {len(table):,} rows"
        yield (
            f"{table.locate(parameter.name, [text])}, which is not one of that parameter's values, so it "
            f"counts as a further one that is never picked ({rows})"
            + (f'; if it means "{names[near[0]]:.60}", correct it' if near else "")
        )
    if more := len(unknown[_LEVELS_SHOWN:]):
        yield f'{table.file}: "{parameter.name}" has {more:,} more names that are not among its values'


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, normalize("NFKC", name[:200]).casefold()))


def _names_as_numbers(table: Table, column: Column) -> Iterator[str]:
    """Warn of text that was read as a number, such as the layer sizes `64,32` or the version `3.10`."""
    texts = table.cells(column.name).texts
    joined = "\n".join(texts)
    if "," in joined and table.separator != ";" and not table.decimal:
        commas = [text for text in texts if "," in text]
        yield f"{table.locate(column.name, commas)}, read as a number; {_TEXT_HINT}"
    elif re.search(r"\.[1-9]$", joined, re.MULTILINE) and (versions := _VERSION.findall(joined)):
        yield f"{table.locate(column.name, versions)}, read as a number without its last zero; {_TEXT_HINT}"


def _text_among_numbers(table: Table, column: Column) -> Iterator[str]:
    """Warn when a typo or a unit has turned a column of numbers into a category."""
    texts = [text for text in table.cells(column.name).texts if not is_placeholder(text)]
    words = [text for text in texts if not is_number(text)]
    if words and len(texts) > 2 * len(words):
        yield f"{table.locate(column.name, words)}, so that column is read as a category and not as numbers"


def _near_duplicates(table: Table, column: Column) -> Iterator[str]:
    """Warn of levels that differ only in case or spacing.

    They are not merged, because case can matter: in SMILES it distinguishes benzene from cyclohexane.
    """
    seen: dict[str, str] = {}
    for level in column.levels:
        if isinstance(level, str):
            other = seen.setdefault(fold(normalize("NFKC", level)).rstrip("."), level)
            if other != level:
                yield (
                    f'{table.locate(column.name, [level])}, which differs from "{other:.60}" in '
                    f"row {table.rows[table.cells(column.name).rows_with([other]).argmax()]}; "
                    "if they mean the same, copy one cell over the other"
                )
                return


def _suspected_role(column: Column, rows: int) -> str | None:
    """Say if the column looks like an id or a measurement. Either could leak results to a forecaster."""
    unique = len(column.levels) == rows
    if unique and rows > 1 and _ID_NAME.fullmatch(fold(column.name)):
        return "an id"
    if rows < _MIN_ROWS or 2 * len(column.levels) <= rows:
        return None
    if unique and (column.kind == "category" or _is_row_counter(column)):
        return "an id"
    return _MEASUREMENT if column.kind == "number" else None


def _is_row_counter(column: Column) -> bool:
    """Whether the levels are whole numbers with few gaps."""
    first, last = column.levels[0], column.levels[-1]
    return isinstance(first, int) and isinstance(last, int) and last - first < 2 * len(column.levels)
