"""A run's evaluations as data frames, with the rows and columns of `trialfleet export`."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trialfleet.results.exports import evaluation_lines, flattened
from trialfleet.results.history import History
from trialfleet_core.tables.writer import write_table

if TYPE_CHECKING:
    import pandas
    import polars


def polars_frame(history: History) -> "polars.DataFrame":
    import polars

    names, rows = flattened(history, evaluation_lines(history))
    write_table(rows, names, "parquet", table := io.BytesIO())
    return polars.read_parquet(table.getvalue())


def pandas_frame(history: History) -> "pandas.DataFrame":
    """It is built from the values themselves, so it needs no PyArrow, and no value becomes text."""
    try:
        import pandas
    except ImportError:
        raise ImportError("to_pandas needs pandas: pip install pandas. frame() works without it") from None

    lines = evaluation_lines(history)
    names, rows = flattened(history, lines)
    for line, row in zip(lines, rows, strict=True):
        for key in ("steps", "artifacts"):
            if key in line:
                row[f"trialfleet.{key}" if f"trialfleet.{key}" in row else key] = line[key]
    metrics = {form for metric in history.plan.metrics for form in (metric.name, f"metrics.{metric.name}")}
    columns = {name: [row.get(name) for row in rows] for name in names}
    return pandas.DataFrame(
        {name: pandas.Series(cells, dtype=_dtype(cells, name in metrics)) for name, cells in columns.items()}
    )


def _dtype(cells: Sequence[object], is_metric: bool) -> str | None:
    """Left to itself, pandas turns a column of integers into floats as soon as one is missing."""
    kinds, gaps = set(map(type, cells)) - {type(None)}, any(cell is None for cell in cells)
    if kinds == {bool}:
        return "boolean" if gaps else "bool"
    if kinds <= {int, float} and (is_metric or float in kinds):
        return "float64"
    if kinds == {int} and all(abs(cell) < 2**63 for cell in cells if isinstance(cell, int)):
        return "Int64" if gaps else "int64"
    return None if kinds == {str} else "object"
