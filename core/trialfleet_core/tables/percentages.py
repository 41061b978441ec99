"""Cells of a workbook that show a percentage. One that shows 85% holds 0.85."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np

from trialfleet_core.tables import values
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.table import Table


def read_percentages(table: Table, rows: Mapping[str, Sequence[int]], warnings: list[str]) -> Table:
    """`rows` has, for a column's key, the file's rows in which its cell is a percentage other than zero.

    Beside plain numbers such a cell becomes the text "85%", as in a CSV file, which is no number. A column
    of percentages alone is consistent, and keeps its fractions.
    """
    columns, fractions, mark = dict(table.columns), [], table.decimal or "."
    for key, numbers in rows.items():
        cells, shown = columns[key], np.isin(table.rows, numbers)
        if not shown.any():
            continue
        if (cells.rows_with(text for text in cells.texts if values.number(text, mark)) & ~shown).any():
            texts = [cells.texts[code] for code in cells.codes.tolist()]
            columns[key] = Cells.of(
                [_percent(text, mark) if one else text for text, one in zip(texts, shown, strict=True)]
            )
        else:
            fractions.append(key)
            name = next(name for name in table.names if table.key(name) == key)
            text = table.text(int(shown.argmax()), name)
            warnings.append(
                f'{table.file}: "{name}" is formatted as percentages, so {_percent(text, mark)} is read as '
                f"{text}; if it should be {_percent(text, mark)[:-1]}, enter plain numbers"
            )
    return replace(table, columns=columns, fractions=frozenset(fractions))


def _percent(text: str, mark: str) -> str:
    return f"{Decimal(text.replace(mark, '.')).scaleb(2):f}%".replace(".", mark)
