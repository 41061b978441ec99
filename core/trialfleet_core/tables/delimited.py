"""The rows of a CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from trialfleet_core.errors import BadInput
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.limits import MAX_ROW_LENGTH, cell_too_long, check_shape

# In order of preference when two fit equally well: a comma is the likeliest to be part of a cell.
_SEPARATORS = ("\t", ";", ",", "|")
_DECLARED = re.compile(r'"?sep=(.)"?\1*\n', re.IGNORECASE)
_SAMPLE_LENGTH = 2**18
_SAMPLE_ROWS = 200


def find_separator(path: Path, spec: TableFile, place: str) -> str:
    """The separator that the study or Excel's `sep=` line names, or else the one that splits rows best."""
    if spec.separator in ('"', "\n", "\r"):
        raise BadInput(f"[{place}] separator cannot be a quotation mark or a line end")
    with _open(path, spec, place) as stream:
        sample = stream.read(_SAMPLE_LENGTH).removeprefix("\ufeff")
    if "\0" in sample:
        raise UnicodeError
    if spec.separator:
        return spec.separator
    if declared := _DECLARED.match(sample):
        return declared[1]
    fits = {separator: _separator_score(sample.split("\n"), separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best] > (0, 0) else "\t" if path.suffix.lower() == ".tsv" else ","


def _separator_score(lines: list[str], separator: str) -> tuple[int, int]:
    """Count the rows that the separator splits, and how many of those have the commonest width.

    Both are 0 if it splits fewer than half of the rows.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    widths: Counter[int] = Counter()
    try:
        widths.update(len(row) for row in islice(reader, _SAMPLE_ROWS) if "".join(row).strip())
    except csv.Error:
        return 0, 0
    whole = widths.pop(1, 0)
    return (widths.total(), max(widths.values())) if widths and widths.total() >= whole else (0, 0)


def delimited_rows(path: Path, spec: TableFile, place: str, separator: str) -> Generator[list[str]]:
    """Yield every row, including empty ones, so that row numbers match a spreadsheet's."""
    file = str(spec.file)
    check_shape(file, _min_row_count(path), 1)
    number, length = 1, 0

    def bounded(lines: Iterable[str]) -> Iterator[str]:
        # The csv module builds a whole row before its width can be checked.
        nonlocal length
        for line in lines:
            if not length and number == 1:
                line = line.removeprefix("\ufeff")
                line = "\n" if _DECLARED.match(line) else line
            length += len(line)
            if length > MAX_ROW_LENGTH:
                raise BadInput(f"{file}: row {number}: a row is limited to {MAX_ROW_LENGTH:,} characters")
            yield line

    with _open(path, spec, place) as stream:
        lines = bounded(iter(partial(stream.readline, MAX_ROW_LENGTH + 2), ""))
        try:
            for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
                yield row
                number, length = number + 1, 0
        except csv.Error as error:
            if "field limit" in str(error):
                raise cell_too_long(file, number) from None
            raise BadInput(
                f'{file}: row {number}: a cell that opens with " must end with ", just before the separator; '
                'inside it, write " twice'
            ) from None


def _min_row_count(path: Path) -> int:
    """A lower bound on the number of rows: the number of line ends before the first quotation mark."""
    count = 0
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            plain, quote, _ = block.partition(b'"')
            count += plain.count(b"\n")
            if quote:
                break
    return count


def _open(path: Path, spec: TableFile, place: str) -> TextIO:
    try:
        return path.open(encoding=spec.encoding or "utf-8-sig")
    except (LookupError, ValueError):
        raise BadInput(
            f'[{place}] encoding "{spec.encoding}" is not known; try "cp1252" or "utf-16"'
        ) from None
