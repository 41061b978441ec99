"""The parameter cells of a sheet: telling an edit from a spreadsheet's reformatting, and from a sort."""

import math
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import pairwise

from trialfleet.lab.sheets import FilledSheet, Row
from trialfleet_core.designs.asynchronous.row_book import option_as_run
from trialfleet_core.errors import BadInput
from trialfleet_core.space.axes import extent, on_axis
from trialfleet_core.space.options import Column, Option, Params, Value, fold, spelling
from trialfleet_core.space.space import Space
from trialfleet_core.space.values import is_number
from trialfleet_core.tables.values import is_placeholder
from trialfleet_core.tables.writer import cell_text

_NEGLIGIBLE = 1e-3
"""The relative difference up to which a number with no decimals can be a rounded one."""


class Conditions:
    def __init__(self, sheet: FilledSheet, space: Space | None) -> None:
        self._sheet, self._space = sheet, space
        self._columns = {column.name: column for column in space.columns} if space else {}

    def edited(self, row: Row, params: Params) -> list[str]:
        """The parameters that the row gives another value, unless all of those are inactive."""
        names = self.differing(row, params)
        return names if any(name in params for name in names) else []

    def differing(self, row: Row, params: Params) -> list[str]:
        """The parameters whose cells are not those of `params`. With an id, a cell may be left blank."""
        filled = any(row.cells.values())
        return [
            name
            for name, text in row.cells.items()
            if name in self._columns
            and (text or not row.id or (filled and None in self._columns[name].levels))
            and not self._shows(row, name, params.get(name))
        ]

    def rounded(self, row: Row, params: Params) -> list[str]:
        """The parameters whose cells were taken for `params` although they have noticeably fewer digits."""
        return [
            name
            for name, text in row.cells.items()
            if is_number(value := params.get(name))
            and (shown := _decimal(text)) is not None
            and 1e-6 < abs(float(shown) - value) / (abs(value) or 1) < 0.1
        ]

    def option(self, row: Row, params: Params) -> tuple[Option, bool]:
        """The option that the row was run at, given what it stood for, and whether that is in the space."""
        assert self._space
        values = {name: value for name, value in params.items() if name in self._columns}
        for name in self.differing(row, params):
            values[name] = self._sheet.value(row, self._columns[name])
        for name, column in self._columns.items():
            if None in column.levels and name in row.cells:
                values.setdefault(name, None)
            elif values.get(name) is None:
                values.pop(name, None)
        try:
            option = option_as_run(self._space, values, "it")
        except BadInput as error:
            raise BadInput(f"{row.place}: {str(error).removeprefix('it').lstrip('. ')}") from None
        return option, self._space.contains([option])[0]

    def refuse_sorted_columns(self, rows: Sequence[tuple[Row, Params]], absent: Sequence[Params]) -> None:
        """Refuse a column whose values have only moved between rows, since the results did not move along.

        Each row comes with what its id stands for. `absent` are the open rows that the sheet does not have,
        which may have been deleted after the column was sorted.
        """
        for name in self._columns.keys() & {name for row, _ in rows for name in row.cells}:
            changed = [(row, own) for row, own in rows if not self._shows(row, name, own.get(name))]
            pool = [own for _, own in changed]
            pool += absent if _is_sorted([row.cells[name] for row, _ in rows]) else []
            if len(changed) > 1 and self._drawn_from([row for row, _ in changed], name, pool):
                row, own = changed[0]
                raise BadInput(
                    f'{row.place}: "{name}" is "{row.cells[name]:.60}", but {row.id} stands for '
                    f'"{cell_text(own.get(name)):.60}", and {len(changed)} rows have other rows\' values '
                    "in that column. If some columns were sorted without the others, put the rows "
                    "together again; if they were really run like this, tell them one at a time"
                )

    def _drawn_from(self, rows: Sequence[Row], name: str, pool: Sequence[Params]) -> bool:
        left = [params.get(name) for params in pool]
        for row in rows:
            index = next((n for n, value in enumerate(left) if self._shows(row, name, value)), None)
            if index is None:
                return False
            del left[index]
        return True

    def _shows(self, row: Row, name: str, value: Value) -> bool:
        """Whether the cell is `value`, however a spreadsheet has reformatted it."""
        column, text, written = self._columns[name], row.cells[name], cell_text(value).strip()
        if text == written or not text or text in column.levels:
            return text == written
        if value is None:
            return is_placeholder(text)
        if _normalized(text) == _normalized(written) or _is_rounded(column, text, value):
            return True
        with suppress(BadInput):  # it is raised again if the cell's value is needed
            return spelling(self._sheet.value(row, column)) == spelling(value)
        return False


def _is_rounded(column: Column, text: str, value: Value) -> bool:
    """Whether a cell has `value` with fewer digits. A person who sets 92 for 92.4 has made an edit."""
    if (shown := _decimal(text)) is None or not is_number(value):
        return False
    _, digits, exponent = shown.as_tuple()
    if abs(shown - Decimal(repr(value))) > Decimal("0.5").scaleb(int(exponent)):
        return False
    if extent(column) is not None and on_axis(column, [float(shown)])[0]:
        return False
    has_precision = len(digits) > 1 and exponent != 0
    return has_precision or math.isclose(float(shown), value, rel_tol=_NEGLIGIBLE)


def _decimal(text: str) -> Decimal | None:
    try:
        number = Decimal(text.replace(",", "."))
    except InvalidOperation:
        return None
    return number if number.is_finite() and abs(number.adjusted()) < 300 else None


def _normalized(text: str) -> str:
    text = fold(text).removeprefix("'")
    return text if (number := _decimal(text)) is None else f"{float(number):.12g}"


def _is_sorted(texts: Sequence[str]) -> bool:
    keys = [(_decimal(text) or 0, fold(text)) for text in texts]
    return len(keys) > 2 and (
        all(a <= b for a, b in pairwise(keys)) or all(a >= b for a, b in pairwise(keys))
    )
