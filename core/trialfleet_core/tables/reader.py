"""Reading a table from CSV, TSV, Parquet or xlsx."""

from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path

import numpy as np

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.study import lfs
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.delimited import delimited_rows, find_separator
from trialfleet_core.tables.layout import Layout, find_layout
from trialfleet_core.tables.limits import MAX_FILE_BYTES
from trialfleet_core.tables.non_data_rows import drop_non_data_rows
from trialfleet_core.tables.percentages import read_percentages
from trialfleet_core.tables.table import Table

__all__ = ["Table", "read_table"]


def read_table(
    spec: TableFile, folder: Path, place: str, warnings: list[str] | None = None, distinct: bool = True
) -> Table:
    """Read `spec.file`, relative to `folder`. `place` names its table in the study, such as "options".

    With `distinct`, no two columns may have the same name, ignoring case. Otherwise see `Table.clashes`.
    """
    if not spec.file:
        raise BadInput(f'[{place}] needs the key "file"')
    path = folder / spec.file
    try:
        _check_file(path, spec.file, place)
        layout, separator = _parse(path, spec, place)
    except OSError as error:
        raise BadInput(f"{spec.file}: cannot be read: {error.strerror}") from None
    except UnicodeError:  # Also raised for NUL characters, which suggest UTF-16 read as UTF-8.
        raise BadInput(
            f"{spec.file}: is not {spec.encoding or 'UTF-8'} text; save it as UTF-8, or name its encoding "
            f'in [{place}], such as encoding = "cp1252" or encoding = "utf-16"'
        ) from None
    notes = [] if warnings is None else warnings
    if layout.title_end_row:
        notes.append(
            f"{spec.file}: what is above the column names in row {layout.title_end_row} was taken for "
            f"a title and left out; if the names are in another row, set header_row in [{place}]"
        )
    named = named_columns(layout, spec.file, place, notes)
    table = Table.of(spec.file, place, named, layout.rows, separator, spec.decimal)
    if table.clashes and (distinct or not table.names):
        raise table.clash(next(iter(table.clashes)))
    headings = {index: " ".join(title.split()) for index, title in enumerate(layout.header)}
    percentages = {
        table.key(headings[index]): rows
        for index, rows in layout.percentages.items()
        if headings.get(index) in table.names
    }
    return read_percentages(drop_non_data_rows(table, notes), percentages, notes)


def _check_file(path: Path, file: str, place: str) -> None:
    if any(character < " " for character in file):
        raise BadInput(
            f"[{place}] file {file!r} has a control character; write the path with / between folders"
        )
    if not path.exists():
        beside = sorted(other.name for other in path.parent.iterdir()) if path.parent.is_dir() else []
        near = suggestion(path.name, beside)
        hint = "; write the path with / between folders" if "\\" in file else near if "mean" in near else ""
        raise BadInput(f"{file}: no such file in {path.parent}, for [{place}] file{hint}")
    if not path.is_file():
        raise BadInput(f"{file}: is {'a folder' if path.is_dir() else 'not a regular file'}; name a table")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(f"{file}: a table is limited to {MAX_FILE_BYTES >> 20} MB; remove what is not needed")
    if path.stat().st_size < lfs.MAX_POINTER_BYTES and lfs.is_pointer(path.read_bytes()):
        raise BadInput(f"{file}: is a Git LFS pointer, not a table; {lfs.FETCH_REMEDY}")


def _parse(path: Path, spec: TableFile, place: str) -> tuple[Layout, str | None]:
    with path.open("rb") as stream:
        start = stream.read(4)
        stream.seek(0)
        content = file_digest(stream, "sha256").digest()
    keys = TableFile(**{key: getattr(spec, key) for key in TableFile.model_fields})
    parsed = _cache_entry(content, keys)
    if not parsed:
        parsed.append(_parse_as(start, path, spec, place))
    return parsed[0]


@lru_cache(maxsize=2)
def _cache_entry(content: bytes, keys: TableFile) -> list[tuple[Layout, str | None]]:
    """A list that caches the parsed table. One file is often read for both options and results."""
    return []


def _parse_as(start: bytes, path: Path, spec: TableFile, place: str) -> tuple[Layout, str | None]:
    if start == b"PAR1":
        from trialfleet_core.tables.parquet import parquet_columns

        named = parquet_columns(path, spec)
        rows = np.arange(1, 1 + (len(named[0][1].codes) if named else 0), dtype=np.uint32)
        return Layout([name for name, _ in named], [cells for _, cells in named], rows), None
    if start == b"PK\3\4":
        from trialfleet_core.tables.workbook import workbook_rows

        percentages: dict[int, list[int]] = {}
        with closing(workbook_rows(path, spec, place, percentages)) as sheet:
            return replace(find_layout(sheet, spec, place), percentages=percentages), None
    if start == b"\xd0\xcf\x11\xe0":
        raise BadInput(f"{spec.file}: is an old xls workbook or has a password; save it as plain xlsx or CSV")
    separator = find_separator(path, spec, place)
    with closing(delimited_rows(path, spec, place, separator)) as lines:
        return find_layout(lines, spec, place), separator


def named_columns(layout: Layout, file: str, place: str, warnings: list[str]) -> list[tuple[str, Cells]]:
    named = []
    for position, (title, cells) in enumerate(zip(layout.header, layout.columns, strict=True), 1):
        name = " ".join(title.split())
        if name and name != "__index_level_0__":
            named.append((name, cells))
        elif not any(cells.texts):
            continue
        elif name or (position == 1 and all(map(str.isdigit, cells.texts))):
            warnings.append(f"{file}: column {position} has row labels and no name, and was left out")
        else:
            row = int(cells.blank.argmin())
            raise BadInput(
                f'{file}: row {layout.rows[row]}: "{cells.texts[cells.codes[row]]:.60}" '
                f"is in column {position}, which has no name; name the column, put quotation marks around "
                f"cells that hold the separator, or set header_row or separator in [{place}]"
            )
    return named
