"""Options listed in a file."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trialfleet_core.errors import BadInput
from trialfleet_core.options import Catalogue, Column, fold
from trialfleet_core.study import Metric, Options
from trialfleet_core.tables import values
from trialfleet_core.tables.cells import Codes
from trialfleet_core.tables.descriptors import add_descriptors, attach_own_columns, own_columns
from trialfleet_core.tables.reader import read_table
from trialfleet_core.tables.table import Table

__all__ = ["add_descriptors", "read_options"]

_ID_NAME = re.compile(r"#|no\.?|nr\.?|entry|index|idx|uuid|run|trial|unnamed: \d+|(.*[ _.-])?id")
_FEWEST_ROWS = 12


def read_options(options: Options, metrics: Sequence[Metric], folder: Path, warnings: list[str]) -> Catalogue:
    """The distinct rows of `options.file`, over the columns that are not metrics, descriptors or ignored."""
    table = read_table(options, folder, "options", warnings)
    names = _parameter_names(table, options, metrics)
    texts = set(map(fold, options.text))
    parameters = [table.parameter(name, fold(name) in texts) for name in names]
    for column, codes in parameters:
        doubts = (
            _missing(table, column, codes),
            _stray_word(table, column),
            _not_a_parameter(table, column, parameters),
        )
        warnings += filter(None, doubts)
    columns = attach_own_columns(table, parameters, options, metrics, warnings)
    return Catalogue.build(columns, np.column_stack([codes for _, codes in parameters]))


def _parameter_names(table: Table, options: Options, metrics: Sequence[Metric]) -> list[str]:
    listed = {"ignore": options.ignore, "descriptors": own_columns(options), "text": options.text}
    for key, names in listed.items():
        for name in names:
            table.cells(name, f"for [options] {key}")
    others = {fold(name) for name in (*options.ignore, *listed["descriptors"], *(m.name for m in metrics))}
    for name in options.text:
        if fold(name) in others:
            raise BadInput(
                f'[options] text names "{name}", which is a metric, a descriptor or ignored; choose one'
            )
    parameters = [name for name in table.names if fold(name) not in others]
    if not parameters:
        raise BadInput(f"{table.file}: every column is a metric or ignored, so there is no parameter to vary")
    return parameters


def _missing(table: Table, column: Column, codes: Codes) -> str | None:
    if column.levels[0] is not None:
        return None
    first = table.locate(column.name, [table.text(int(codes.argmin()), column.name)])
    return f"{first}; that is a missing value ({np.count_nonzero(codes == 0):,} of {len(table):,} rows)"


def _stray_word(table: Table, column: Column) -> str | None:
    """A slip of the keyboard, or a unit, turns a whole column of numbers into names."""
    if column.kind != "category":
        return None
    texts = table.cells(column.name).texts
    words = [text for text in texts if not values.is_number(text) and not values.is_placeholder(text)]
    if not words or len(texts) < 2 * len(words) + 1:
        return None
    if sum(map(values.is_number, texts)) <= len(words):
        return None
    return f"{table.locate(column.name, words)}, so that column is read as a category and not as numbers"


def _not_a_parameter(table: Table, column: Column, parameters: Sequence[tuple[Column, Codes]]) -> str | None:
    """An id tells a forecaster the order of the rows, and a measurement may tell it the answer."""
    distinct, rows = len(column.levels), len(table)
    if len(parameters) == 1 or column.kind == "text" or 2 * distinct <= rows:
        return None
    if _ID_NAME.fullmatch(fold(column.name)) and distinct == rows:
        looks = "an id"
    elif rows < _FEWEST_ROWS:
        return None
    elif distinct == rows and (column.kind == "category" or _counts(column)):
        looks = "an id"
    elif column.kind == "number":
        looks = "a measurement, which could give the answer away"
    else:
        return None
    return (
        f'{table.file}: "{column.name}" has {distinct:,} values in {rows:,} rows and looks like {looks}; '
        "if it is not a parameter, add it to [options] ignore"
    )


def _counts(column: Column) -> bool:
    """Whether the levels are whole numbers with few gaps."""
    first, last = column.levels[0], column.levels[-1]
    return isinstance(first, int) and isinstance(last, int) and last - first < 2 * len(column.levels)
