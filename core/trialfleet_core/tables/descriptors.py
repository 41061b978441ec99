"""Descriptors: numbers that say how a category's levels resemble one another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import Column, fold, spelling
from trialfleet_core.study.spec import Metric, Options, TableFile
from trialfleet_core.tables import values
from trialfleet_core.tables.cells import Codes
from trialfleet_core.tables.matching import match_column
from trialfleet_core.tables.reader import read_table
from trialfleet_core.tables.table import Table


def add_descriptors(
    columns: Sequence[Column],
    options: Options,
    folder: Path,
    warnings: list[str],
    metrics: Sequence[Metric] = (),
) -> tuple[Column, ...]:
    """Return `columns` with the descriptors from other files added. A metric never becomes a descriptor."""
    described = list(columns)
    for name, source in _sources(options).items():
        index = _category(described, name)
        if isinstance(source, TableFile):
            place = f"options.descriptors.{name}"
            table = read_table(source, folder, place, warnings, distinct=False)
            if options.file and (folder / table.file).samefile(folder / options.file):
                raise BadInput(f"[{place}] is the options file itself; give a list of its columns instead")
            hidden = {fold(other) for other in (*options.ignore, *(metric.name for metric in metrics))}
            described[index] = _from_file(table, described[index], hidden, warnings)
    return tuple(described)


def own_columns(options: Options) -> list[str]:
    """The columns of the options file that are descriptors."""
    return [name for source in _sources(options).values() if isinstance(source, list) for name in source]


def attach_own_columns(
    table: Table,
    parameters: Sequence[tuple[Column, Codes]],
    options: Options,
    metrics: Sequence[Metric],
    warnings: list[str],
) -> list[Column]:
    columns = [column for column, _ in parameters]
    for name, source in _sources(options).items():
        if isinstance(source, list):
            for metric in metrics:
                if fold(metric.name) in map(fold, source):
                    raise BadInput(
                        f'[options] descriptors.{name} names the metric "{metric.name}", '
                        "which would reveal the results to the forecaster; remove it"
                    )
            index = _category(columns, name)
            columns[index] = _describe(table, columns[index], parameters[index][1].tolist(), source, warnings)
    return columns


def _sources(options: Options) -> dict[str, TableFile | list[str]]:
    sources: dict[str, TableFile | list[str]] = {}
    for name, source in options.descriptors.items():
        if isinstance(source, str | Mapping):
            keys = {"file": source} if isinstance(source, str) else source
            sources[name] = TableFile.parse(keys, "options", "descriptors", name)
        elif options.file and source and isinstance(source, list | tuple) and set(map(type, source)) == {str}:
            sources[name] = list(source)
        else:
            either = ", or a list of columns in the options file" if options.file else ""
            raise BadInput(f"[options] descriptors.{name} is {source!r:.80}, but should be a file{either}")
    return sources


def _category(columns: Sequence[Column], name: str) -> int:
    for index, column in enumerate(columns):
        if fold(column.name) == fold(name):
            if column.range:
                raise BadInput(
                    f'[options] descriptors: "{name}" is a range; only listed values can have them'
                )
            return index
    hint = suggestion(name, (column.name for column in columns))
    raise BadInput(f'[options] descriptors: there is no parameter "{name}"{hint}')


def _from_file(table: Table, column: Column, hidden: set[str], warnings: list[str]) -> Column:
    key = column.name if column.name in table else table.names[0]
    found, codes = match_column(table, key, column)
    position = {spelling(level): index for index, level in enumerate(column.levels)}
    levels = [position.get(spelling(value)) for value in found.levels]
    names, wordy = [], []
    for name in dict.fromkeys(chain(table.names, *table.clashes.values())):
        if fold(name) in hidden or table.key(name) == table.key(key):
            continue
        if any(map(values.is_number, table.cells(name).texts)):
            names.append(name)
        else:
            wordy.append(name)
    warnings += [
        f'{table.file}: "{name}" has no numbers, and was left out of the descriptors' for name in wordy[:5]
    ]
    if wordy[5:]:
        warnings[-1] += f", as were {len(wordy) - 5:,} more columns"
    return _describe(table, column, [levels[code] for code in codes.tolist()], names, warnings)


def _describe(
    table: Table, column: Column, levels: Sequence[int | None], names: Sequence[str], warnings: list[str]
) -> Column:
    """`levels` has, for each row of the table, the index of the level that it describes, if any."""
    if not names:
        raise BadInput(f'{table.file}: has no column of numbers to describe "{column.name}"')
    names = sorted(set(map(table.key, names)), key=lambda key: (fold(key), key))
    numbers = np.column_stack([table.numbers(name) for name in names])
    first: dict[int, int] = {}
    rows = [row if level is None else first.setdefault(level, row) for row, level in enumerate(levels)]
    differs = (numbers != numbers[rows]) & ~(np.isnan(numbers) & np.isnan(numbers[rows]))
    for row, index in np.argwhere(differs)[:1]:
        raise BadInput(
            f'{table.file}: rows {table.rows[rows[row]]} and {table.rows[row]} have the same "{column.name}" '
            f'but differ in "{names[index]}"; a level has one value of each descriptor'
        )
    absent = [level for index, level in enumerate(column.levels) if index not in first and level is not None]
    if absent:
        raise BadInput(
            f'{table.file}: has no row for {len(absent):,} of the values of "{column.name}", '
            f'such as "{absent[0]!s:.60}"; add a row for each'
        )
    matrix = np.full((len(column.levels), len(names)), np.nan)
    matrix[list(first)] = numbers[list(first.values())]
    gaps = np.isnan(matrix)
    for index in np.flatnonzero(gaps.all(axis=0))[:1]:
        raise BadInput(
            f'{table.file}: the descriptor "{names[index]}" has no numbers; fill it in or remove it'
        )
    if gaps.any():
        level, index = np.argwhere(gaps)[0]
        warnings.append(
            f'{table.file}: "{column.name}" lacks {gaps.sum():,} descriptor values, such as '
            f'"{names[index]}" of {column.levels[level]!r:.60}; the median of the other levels is used'
        )
        matrix = np.where(gaps, np.nanmedian(matrix, axis=0), matrix)
    kind = "category" if column.kind == "number" else column.kind
    return replace(column, kind=kind, descriptors=tuple(map(tuple, matrix.tolist())))
