"""The sheet that a person fills in: its columns, and reading it after a spreadsheet program has saved it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import MAX_NOTES, Outcome, Status
from trialfleet_core.space.options import Column, Value, fold
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.matching import match_column
from trialfleet_core.tables.reader import Table, read_table
from trialfleet_core.tables.values import number_advice
from trialfleet_core.tables.writer import cell_text, escape_formula

ID, STATUS, NOTES = "id", "status", "notes"
SKIPPED = "skipped"
_FAILURES: dict[str, Status] = {"failed": "failed", "timeout": "timeout"}
_PLACE = "tell"

SheetSource = Path | bytes | Iterable[Mapping[str, object]]
"""A file, a file's contents, or rows by heading. In a row, `status` may be a whole `Outcome`."""


@dataclass(frozen=True)
class Columns:
    """The heading of each parameter and metric. A name that clashes with a fixed column gets a prefix."""

    params: Mapping[str, str]
    metrics: Mapping[str, str]

    @classmethod
    def of(cls, params: Iterable[str], metrics: Iterable[str]) -> Self:
        def headings(group: str, names: Iterable[str]) -> dict[str, str]:
            return {name: f"{group}.{name}" if fold(name) in (ID, STATUS, NOTES) else name for name in names}

        return cls(headings("params", params), headings("metrics", metrics))

    @property
    def headings(self) -> list[str]:
        return [ID, *self.params.values(), *self.metrics.values(), STATUS, NOTES]


@dataclass(frozen=True, eq=False)
class Row:
    file: str
    number: int
    """Its number in the file."""
    index: int
    id: str
    cells: Mapping[str, str]
    """The text of those parameters that the sheet has a column for."""
    outcome: Outcome | None
    """`None` if it has not been filled in, or is skipped."""
    skipped: bool
    has_numbers: bool
    notes: str

    @property
    def place(self) -> str:
        return f"{self.file}: row {self.number}"


class FilledSheet:
    def __init__(self, table: Table, columns: Columns, given: Mapping[int, Outcome] = {}) -> None:
        """`given` are the outcomes of those rows, by index, that need not be read from cells."""
        self._table, self.file = table, table.file
        self._params = _present(table, columns.params)
        self._metrics = _present(table, columns.metrics)
        if not self._metrics:
            table.cells(next(iter(columns.metrics.values())), "for the results")
        self.metrics = list(self._metrics)
        """The metrics that the sheet has a column for."""
        self.has_notes = NOTES in table
        # A spreadsheet may leave a parameter's 0.5 as text while it writes a measurement as 0,5.
        self._measured = self._only(self._metrics.values())
        self._typed: dict[str, list[Value]] = {}
        self.rows = [self._row(index, given.get(index)) for index in range(len(table))]

    def value(self, row: Row, column: Column) -> Value:
        """A row's cell as a value of the parameter, which need not be one of its levels."""
        if column.name not in self._typed:
            heading = self._params[column.name]
            with _naming_flags():
                matched, codes = match_column(self._only([heading]), heading, column)
            self._typed[column.name] = [matched.levels[code] for code in codes.tolist()]
        return self._typed[column.name][row.index]

    def _only(self, headings: Iterable[str]) -> Table:
        return replace(self._table, columns={fold(name): self._table.cells(name) for name in headings})

    def _row(self, index: int, outcome: Outcome | None) -> Row:
        table, number = self._table, int(self._table.rows[index])
        row_id, status, notes = (
            table.text(index, one) if one in table else "" for one in (ID, STATUS, NOTES)
        )
        values = {name: self._measured.number(index, heading) for name, heading in self._metrics.items()}
        numbers = {name: value for name, value in values.items() if value is not None}
        texts = {name: table.text(index, heading) for name, heading in self._metrics.items()}
        words = {name: text for name, text in texts.items() if text and name not in numbers}
        status = fold(status) or next(
            (w for w in map(fold, words.values()) if w in (*_FAILURES, SKIPPED)), ""
        )
        if outcome is None and status != SKIPPED:
            place = f"{table.file}: row {number}"
            outcome = _outcome(place, status, numbers, words, notes[:MAX_NOTES] or None)
        cells = {name: table.text(index, heading) for name, heading in self._params.items()}
        skipped = status == SKIPPED
        return Row(table.file, number, index, row_id.lower(), cells, outcome, skipped, bool(numbers), notes)


def read_sheet(
    source: SheetSource, columns: Columns, warnings: list[str], name: str = "sheet", **keys: object
) -> FilledSheet:
    """`name` stands for a source that is no file in messages. `keys` are those of `TableFile`."""
    if isinstance(source, bytes):
        file = re.sub(r"[^\w. -]|^\.", "_", Path(name).name[-50:]) or "sheet"
        with TemporaryDirectory() as folder:
            Path(folder, file).write_bytes(source)
            return _read_file(Path(folder), file, columns, warnings, keys)
    if isinstance(source, Path):
        return _read_file(Path(), str(source), columns, warnings, keys)
    rows = [{fold(heading): value for heading, value in row.items()} for row in source]
    given = {n: outcome for n, row in enumerate(rows) if isinstance(outcome := row.get(STATUS), Outcome)}
    for index in given:
        del rows[index][STATUS]
    cells = {key: _cells([cell_text(row.get(key)) for row in rows]) for key in map(fold, columns.headings)}
    numbers = np.arange(1, len(rows) + 1, dtype=np.uint32)
    return FilledSheet(
        Table(name, _PLACE, tuple(columns.headings), cells, numbers, None, "."), columns, given
    )


def _read_file(
    folder: Path, file: str, columns: Columns, warnings: list[str], keys: Mapping[str, object]
) -> FilledSheet:
    try:
        spec = TableFile.parse({"file": file, **keys}, _PLACE)
    except BadInput as error:
        raise BadInput(str(error).replace(f"[{_PLACE}] ", "--").replace("header_row", "header-row")) from None
    with _naming_flags():
        table = read_table(spec, folder, _PLACE, warnings)
        warnings[:] = map(_with_flags, warnings)
        return FilledSheet(table, columns)


def _cells(texts: Sequence[str]) -> Cells:
    codes: dict[str, int] = {}
    indices = np.array([codes.setdefault(text, len(codes)) for text in texts], np.uint32)
    return Cells.trimmed(list(codes), indices)


@contextmanager
def _naming_flags() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(_with_flags(str(error))) from None


def _with_flags(message: str) -> str:
    """Replace the study keys in a message of the table reader with the matching flags of `tell`."""
    if f"[{_PLACE}]" not in message:
        return message
    message = re.sub(rf",? (in|for) \[{_PLACE}\]( file| sheet)?|\[{_PLACE}\] ", "", message)
    message = re.sub(r"\b(encoding|sheet|decimal) = ", r"--\1 ", message)
    return message.replace("header_row", "--header-row").replace("or separator", "or --separator")


def _present(table: Table, headings: Mapping[str, str]) -> dict[str, str]:
    """Some spreadsheets keep the apostrophe that stops a name such as "-logP" from being run."""
    forms = ((name, form) for name, plain in headings.items() for form in (plain, escape_formula(plain)))
    return {name: form for name, form in forms if form in table}


def _outcome(
    place: str, status: str, numbers: Mapping[str, float], words: Mapping[str, str], notes: str | None
) -> Outcome | None:
    if status not in ("", "ok", *_FAILURES):
        raise BadInput(
            f'{place}: the status is "{status:.60}"; write ok, failed, timeout or skipped, or nothing'
        )
    if status in _FAILURES:
        if numbers:
            raise BadInput(
                f'{place}: is marked {status}, yet has a number for "{next(iter(numbers))}"; '
                "remove one of them"
            )
        return Outcome(_FAILURES[status], notes=notes, reason="as told")
    for name, word in words.items():
        advice = number_advice(word) or "write a number, or leave the cell empty if it was not measured"
        raise BadInput(
            f'{place}: "{name}" is "{word:.60}"; {advice}. Under "{STATUS}", failed is for an experiment '
            "that gave no result, and skipped for one that was not run"
        )
    if status and not numbers:
        raise BadInput(f"{place}: is marked ok, but has no number; fill in a metric, or clear the status")
    return Outcome.measured(numbers, list(numbers), notes) if numbers else None
