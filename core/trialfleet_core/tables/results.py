"""Tables of measured results: rows of parameters and metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.space.conditions import active_rows, deactivated, parents_first, without_inactive
from trialfleet_core.space.options import Catalogue, Column, row_ids
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.marks import status_columns
from trialfleet_core.tables.matching import match_column
from trialfleet_core.tables.reader import read_table
from trialfleet_core.tables.row_status import blanked, marked_rows, rows_marked
from trialfleet_core.tables.table import Table
from trialfleet_core.tables.trackers import with_study_names
from trialfleet_core.tables.values import number_advice
from trialfleet_core.tables.warnings import unknown_level_warnings


@dataclass(frozen=True, eq=False)
class Results:
    """The arrays have matching rows, sorted by id and then by metrics. Options may repeat."""

    options: Catalogue
    measured: NDArray[np.float64]
    """A column for each metric, with NaN where there is no number."""
    marks: NDArray[np.str_]
    """"failed" or "timeout" where the table's mark says more than the lack of a number does, or else ""."""
    left_out: NDArray[np.uint64]
    """The ids of the options in rows that have no result, because they were pruned or not measured yet."""
    table: Table
    """The table, with the study's names on its columns."""


def read_results(
    spec: TableFile,
    folder: Path,
    place: str,
    columns: Sequence[Column],
    metrics: Sequence[str],
    warnings: list[str],
    partial: bool = False,
) -> list[Observation]:
    table = read_table(spec, folder, place, warnings, distinct=False)
    return observations_in(table, columns, metrics, warnings, partial)


def observations_in(
    table: Table,
    columns: Sequence[Column],
    metrics: Sequence[str],
    warnings: list[str],
    partial: bool,
    written: Sequence[str] = (),
) -> list[Observation]:
    """Every row that has a result, typed to match `columns`. Their order ignores the file's.

    With `partial`, a row that has only some of the metrics is a success with the others unknown.
    """
    results = results_in(table, columns, metrics, warnings, partial, written=written)
    for parameter, found in zip(columns, results.options.columns, strict=True):
        if parameter.name in results.table:
            warnings += unknown_level_warnings(results.table, parameter, found)
    every = list(map(Observation, results.options, _outcomes(results, metrics, partial)))
    return _with_parameters(table.file, every, columns, warnings)


def _with_parameters(
    file: str, every: list[Observation], columns: Sequence[Column], warnings: list[str]
) -> list[Observation]:
    """Leave out rows with no parameter at all, such as MLflow's parent runs, and warn of other gaps."""
    required = [column.name for column in columns if None not in column.levels[:1]]
    kept = [
        one
        for one in every
        if any(value is not None or name not in required for name, value in one.option.params.items())
    ]
    if len(kept) < len(every):
        warnings.append(
            f"{file}: rows with no value for any parameter are left out ({len(every) - len(kept):,} of "
            f"{len(every):,})"
        )
    for name in required:
        if blank := sum(one.option.params.get(name, "") is None for one in kept):
            warnings.append(
                f'{file}: "{name}" has no value in {blank:,} of {len(kept):,} rows, and counts as missing '
                "there; fill it in, or give it a `when` if it applies only to some options"
            )
    return kept


def _outcomes(results: Results, metrics: Sequence[str], partial: bool) -> Iterator[Outcome]:
    for row, mark in zip(results.measured.tolist(), results.marks.tolist(), strict=True):
        known = {name: value for name, value in zip(metrics, row, strict=True) if not isnan(value)}
        names = list(known) if partial and known else metrics
        yield row_outcome(names, [known.get(name) for name in names], mark)


def row_outcome(metrics: Sequence[str], row: Sequence[float | None], mark: str = "") -> Outcome:
    """The outcome of one row. Earlier results are pinned with these reasons, so run ids depend on them."""
    if mark:
        return Outcome("timeout" if mark == "timeout" else "failed", reason="the table marks it so")
    values = dict(zip(metrics, row, strict=True))
    if blank := [name for name in metrics if values[name] is None]:
        return Outcome("failed", reason=f'the metric "{blank[0]}" is missing')
    return Outcome.measured(values, metrics)


def results_in(
    table: Table,
    columns: Sequence[Column],
    metrics: Sequence[str],
    warnings: list[str],
    partial: bool = False,
    statuses: Sequence[str] = (),
    written: Sequence[str] = (),
) -> Results:
    """`statuses` are columns to read as a status although they are parameters.

    `written` is the study's `written_order`, by which numbered columns are matched to metrics.
    """
    names = [column.name for column in columns]
    table = with_study_names(table, names, metrics, warnings, written)
    present = _present_metrics(table, metrics, partial, warnings)
    statuses = [*statuses, *status_columns(table, [name for name in (*names, *metrics) if name in table])]
    marks, left_out = marked_rows(table, statuses, present, partial, warnings)
    measured = np.full((len(table), len(metrics)), np.nan)
    for name in present:
        measured[:, metrics.index(name)] = _metric(
            table, name, left_out | (marks != ""), partial and len(metrics) > 1, warnings
        )
    for name in present if partial else ():
        measured[rows_marked(table.cells(name), "failed", "timeout")] = np.nan
    for row in np.flatnonzero(marks == "failed").tolist():
        if not all(any(map(str.isdigit, table.text(row, name))) for name in present):
            marks[row] = ""  # It fails for the lack of a number, which is the reason that run ids have.
    matched, codes = _parameters(table, columns)
    ids, kept = row_ids(matched, codes), np.flatnonzero(~left_out)
    order = kept[np.lexsort([marks[kept], *measured[kept].T[::-1], ids[kept]])]
    options = Catalogue(tuple(matched), codes[order], ids[order])
    return Results(options, measured[order], marks[order], ids[left_out], table)


def _present_metrics(table: Table, metrics: Sequence[str], partial: bool, warnings: list[str]) -> list[str]:
    for name in metrics[:1] if partial else metrics:
        table.cells(name, "for [metrics]")
    for name in (name for name in metrics if name not in table):
        hint = suggestion(name, table.names)
        warnings.append(f'{table.file}: has no column "{name}", so that metric is unknown in every row{hint}')
    return [name for name in metrics if name in table]


def _parameters(table: Table, columns: Sequence[Column]) -> tuple[list[Column], NDArray[np.uint32]]:
    """The cells of an inactive parameter are not read, and one that is never active needs no column."""
    matched, codes = list(columns), np.zeros((len(table), len(columns)), np.uint32)
    for index in parents_first(columns):
        column = columns[index]
        if column.when:
            active = active_rows(column, matched, without_inactive(matched, codes.astype(np.float64)))
            if not active.any():
                continue
            if column.name in table:
                table = blanked(table, column.name, ~active)
        # A parameter that never varies need not be in the table.
        if column.name in table or column.range or len(column.levels) != 1:
            matched[index], codes[:, index] = match_column(table, column.name, column)
            _check_numbers(table, matched[index])
    return deactivated(matched, codes)


def _check_numbers(table: Table, column: Column) -> None:
    if column.kind == "number" and {str, bool} & set(map(type, column.levels)):
        texts = table.cells(column.name).texts
        words = [
            text for text, value in zip(texts, column.levels, strict=True) if isinstance(value, str | bool)
        ]
        raise BadInput(
            f"{table.locate(column.name, words)}, but that parameter is a number; correct or remove the row"
        )


def _metric(
    table: Table, name: str, marked: NDArray[np.bool_], partial: bool, warnings: list[str]
) -> NDArray[np.float64]:
    """A metric's numbers. The cells of rows that are `marked` are not read."""
    worded = rows_marked(table.cells(name), "failed", "timeout", "pruned", "unmeasured")
    numbers = blanked(table, name, marked | worded).numbers(name)
    if (missing := np.isnan(numbers) & ~marked).any():
        first = table.at(int(missing.argmax()), name)
        if np.isnan(numbers).all() and not partial:
            raise BadInput(f"{first}, and no other row has a number for that metric; fill the column in")
        treatment = "count as failed"
        if partial:
            treatment = "keep their other metrics, and count as failed if they have none or say so"
        advice = next(filter(None, map(number_advice, table.cells(name).take(missing).texts)), None)
        warnings.append(
            f"{first}; rows with no number there {treatment} ({missing.sum():,} of {len(table):,})"
            + (f"; {advice}" if advice else "")
        )
    return numbers
