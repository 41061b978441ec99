"""Reading the columns of a Parquet file, as the text that a CSV file would hold."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl

from trialfleet_core.errors import BadInput
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.limits import MAX_CELL_LENGTH, cell_too_long, check_shape, check_unpacked
from trialfleet_core.tables.parquet_footer import read_footer


def parquet_columns(path: Path, spec: TableFile) -> list[tuple[str, Cells]]:
    file = str(spec.file)
    try:
        footer = read_footer(path)
        check_shape(file, footer.rows, footer.columns)
        check_unpacked(file, footer.unpacked_bytes)
        with path.open("rb") as stream:  # Polars would treat a file name as a glob pattern or a URL.
            _check_flat(pl.read_parquet_schema(stream), file)
            stream.seek(0)
            frame = pl.read_parquet(stream)
        columns, size = [], 0
        for series in frame.iter_columns():
            texts = _texts(series, spec)
            # Dictionary encoding lets a small file expand to any amount of text.
            size += int(texts.str.len_bytes().cast(pl.Int64).sum())
            check_unpacked(file, size)
            for row in (texts.str.len_chars() > MAX_CELL_LENGTH).arg_true().head(1):
                raise cell_too_long(file, row + 1)
            distinct = texts.unique(maintain_order=True)
            codes = texts.cast(pl.Enum(distinct)).to_physical().to_numpy().astype(np.uint32)
            columns.append((series.name, Cells.trimmed(distinct.to_list(), codes)))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError) as error:
        raise BadInput(f"{file}: cannot be read as Parquet ({error!s:.100}); write it again") from None
    return columns


def _check_flat(schema: Mapping[str, pl.DataType], file: str) -> None:
    for name, dtype in schema.items():
        if dtype.is_nested():
            raise BadInput(f'{file}: "{name}" holds lists or structs; give each value its own column')


def _texts(series: pl.Series, spec: TableFile) -> pl.Series:
    if series.dtype == pl.Datetime:
        texts = series.dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_suffix(" 00:00:00")
    elif series.dtype == pl.Duration:
        texts = series.dt.to_string()
    else:
        texts = series.cast(pl.String)
    if series.dtype.is_numeric():
        texts = texts.str.strip_suffix(".0").str.replace(".", spec.decimal or ".", literal=True)
    return texts.fill_null("")
