"""The sheet that a person fills in: its columns, and reading it after a spreadsheet program has saved it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import MAX_NOTES, Outcome, Status
from trialfleet_core.space.options import fold
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.reader import Table, read_table
from trialfleet_core.tables.writer import escape_formula

ID, STATUS, NOTES = "id", "status", "notes"
_FAILURES: dict[str, Status] = {"failed": "failed", "timeout": "timeout"}
_PLACE = "tell"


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


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the row's number in it, to begin a message with."""
    id: str
    params: Mapping[str, str]
    """The cells of those parameters that the sheet still has."""
    outcome: Outcome | None
    """`None` if it has not been filled in."""
    notes: str


def sheet_file(path: Path, **keys: object) -> TableFile:
    """Describe the file and the command-line flags that say how to read it."""
    try:
        return TableFile.parse({"file": str(path), **keys}, _PLACE)
    except BadInput as error:
        raise BadInput(str(error).replace(f"[{_PLACE}] ", "--").replace("header_row", "header-row")) from None


def read_sheet(spec: TableFile, columns: Columns, warnings: list[str]) -> list[Row]:
    try:
        return list(_rows(read_table(spec, Path(), _PLACE, warnings), columns))
    except BadInput as error:
        raise BadInput(_with_flags(str(error))) from None
    finally:
        warnings[:] = map(_with_flags, warnings)


def _with_flags(message: str) -> str:
    """Replace the study keys in a message of the table reader with the matching flags of `tell`."""
    if f"[{_PLACE}]" not in message:
        return message
    message = re.sub(rf",? (in|for) \[{_PLACE}\]( file| sheet)?|\[{_PLACE}\] ", "", message)
    message = re.sub(r"\b(encoding|sheet|decimal) = ", r"--\1 ", message)
    return message.replace("header_row", "--header-row").replace("or separator", "or --separator")


def _rows(table: Table, columns: Columns) -> Iterator[Row]:
    table.cells(ID, "with the ids that `trialfleet ask` wrote")
    params = {name: _heading(table, heading) for name, heading in columns.params.items()}
    metrics = {name: _heading(table, heading) for name, heading in columns.metrics.items()}
    # A spreadsheet may leave a parameter's 0.5 as text while it writes a measurement as 0,5.
    measured = replace(table, columns={fold(name): table.cells(name) for name in metrics.values()})
    for row in range(len(table)):
        place = f"{table.file}: row {table.rows[row]}"
        status, notes = (table.text(row, name) if name in table else "" for name in (STATUS, NOTES))
        numbers = {name: measured.number(row, heading) for name, heading in metrics.items()}
        words = {name: table.text(row, heading) for name, heading in metrics.items() if numbers[name] is None}
        cells = {name: table.text(row, heading) for name, heading in params.items() if heading in table}
        outcome = _outcome(place, fold(status), numbers, words, notes[:MAX_NOTES] or None)
        yield Row(place, table.text(row, ID).lower(), cells, outcome, notes)


def _heading(table: Table, heading: str) -> str:
    """Some spreadsheets keep the apostrophe that stops a name such as "-logP" from being run."""
    return escape_formula(heading) if escape_formula(heading) in table else heading


def _outcome(
    place: str, status: str, numbers: Mapping[str, float | None], words: Mapping[str, str], notes: str | None
) -> Outcome | None:
    """Read a row's outcome. A recorded result cannot be withdrawn, so an ambiguous row is refused."""
    if status not in ("", "ok", *_FAILURES):
        raise BadInput(f'{place}: the status is "{status:.60}"; write ok, failed or timeout, or nothing')
    status = status or _failure_among(list(words.values()))
    given = [name for name in numbers if name not in words]
    if status in _FAILURES:
        if given:
            raise BadInput(
                f'{place}: is marked {status}, yet has a number for "{given[0]}"; remove one of them'
            )
        return Outcome(_FAILURES[status], notes=notes, reason="as told")
    if not words:
        return Outcome.measured(numbers, list(numbers), notes)
    if not (status or given or any(words.values())):
        return None
    name, word = max(words.items(), key=lambda item: bool(item[1]))
    shown = f'"{word:.60}"' if word else "empty"
    raise BadInput(
        f'{place}: "{name}" is {shown}; give every metric a number, or write failed under "{STATUS}", '
        "or leave the row's metrics and status empty until it is measured"
    )


def _failure_among(words: Sequence[str]) -> str:
    return next((fold(word) for word in words if fold(word) in _FAILURES), "")
