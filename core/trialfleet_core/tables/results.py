"""Tables of measured results: rows of parameters and metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.space.options import Catalogue, Column, row_ids
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.matching import match_column
from trialfleet_core.tables.reader import read_table
from trialfleet_core.tables.table import Table


@dataclass(frozen=True, eq=False)
class Results:
    """`options` and `measured` have matching rows, sorted by id and then by metrics. Options may repeat."""

    options: Catalogue
    measured: NDArray[np.float64]
    """A column for each metric, with NaN where there is no number."""


def read_results(
    spec: TableFile,
    folder: Path,
    place: str,
    columns: Sequence[Column],
    metrics: Sequence[str],
    warnings: list[str],
) -> list[Observation]:
    """Read every row as an observation, typed to match `columns`. The result's order ignores the file's."""
    results = results_in(read_table(spec, folder, place, warnings), columns, metrics, warnings)
    return [
        Observation(option, row_outcome(metrics, [None if isnan(value) else value for value in row]))
        for option, row in zip(results.options, results.measured.tolist(), strict=True)
    ]


def row_outcome(metrics: Sequence[str], row: Sequence[float | None]) -> Outcome:
    """The outcome of one row. Earlier results are pinned with this reason, so run ids depend on its text."""
    values = dict(zip(metrics, row, strict=True))
    if blank := [name for name in metrics if values[name] is None]:
        return Outcome("failed", reason=f'the metric "{blank[0]}" is missing')
    return Outcome.measured(values, metrics)


def results_in(
    table: Table, columns: Sequence[Column], metrics: Sequence[str], warnings: list[str]
) -> Results:
    measured = np.column_stack([_metric(table, name, warnings) for name in metrics])
    matched, codes = [], np.zeros((len(table), len(columns)), np.uint32)
    for index, column in enumerate(columns):
        # A parameter that never varies need not be in the table.
        if column.name in table or column.range or len(column.levels) != 1:
            column, codes[:, index] = match_column(table, column.name, column)
            _check_numbers(table, column)
        matched.append(column)
    ids = row_ids(matched, codes)
    order = np.lexsort([*measured.T[::-1], ids])
    return Results(Catalogue(tuple(matched), codes[order], ids[order]), measured[order])


def _check_numbers(table: Table, column: Column) -> None:
    if column.kind == "number" and {str, bool} & set(map(type, column.levels)):
        texts = table.cells(column.name).texts
        words = [
            text for text, value in zip(texts, column.levels, strict=True) if isinstance(value, str | bool)
        ]
        raise BadInput(
            f"{table.locate(column.name, words)}, but that parameter is a number; correct or remove the row"
        )


def _metric(table: Table, name: str, warnings: list[str]) -> NDArray[np.float64]:
    cells = table.cells(name, "for [metrics]")
    numbers = table.numbers(name)
    missing = np.isnan(numbers)
    if missing.any():
        first = table.locate(name, [cells.texts[cells.codes[missing.argmax()]]])
        if missing.all():
            raise BadInput(f"{first}, and no other row has a number for that metric; fill the column in")
        warnings.append(
            f"{first}; rows with no number there count as failed ({missing.sum():,} of {len(table):,})"
        )
    return numbers
