"""A table that has been read: its cells as text, as numbers and as parameters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import Column, Value, fold
from trialfleet_core.tables import values
from trialfleet_core.tables.cells import Cells, Codes


@dataclass(frozen=True, eq=False)
class Table:
    """Column names are case-insensitive. `row` counts from 0, and `rows[row]` is its number in the file."""

    file: str
    place: str
    names: tuple[str, ...]
    columns: Mapping[str, Cells]
    """The columns, keyed by `fold(name)`."""
    rows: NDArray[np.uint32]
    separator: str | None
    """`None` for a format that stores numbers as numbers."""
    decimal: str | None

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.columns

    def cells(self, name: str, purpose: str = "") -> Cells:
        """Return a column, or raise `BadInput`. `purpose` goes into the message, as in "for [metrics]"."""
        if name not in self:
            wanted = f'"{name}" {purpose}'.rstrip()
            raise BadInput(f"{self.file}: has no column {wanted}{suggestion(name, self.names)}")
        return self.columns[fold(name)]

    def text(self, row: int, name: str) -> str:
        """A cell as it was written, without padding; "" if it is empty."""
        cells = self.cells(name)
        return cells.texts[int(cells.codes[row])]

    def number(self, row: int, name: str) -> float | None:
        """A cell as a number, or `None` if it is empty or a word. See `numbers`."""
        if (key := fold(name)) not in self._numbers:
            self._numbers[key] = self.numbers(name)
        value = float(self._numbers[key][row])
        return None if np.isnan(value) else value

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A column of measurements, with NaN for a blank or a word. A malformed number raises `BadInput`."""
        cells, mark = self.cells(name), self.decimal_mark(name)
        if mark == "." and values.ordinary_numbers(cells.texts):
            return np.array(list(map(float, cells.texts)), np.float64)[cells.codes] + 0.0
        parsed = [values.number(text.replace(" ", "\N{NO-BREAK SPACE}"), mark) for text in cells.texts]
        words = (text for text, value in zip(cells.texts, parsed, strict=True) if value is None)
        if malformed := [
            text for text in words if any(map(str.isdigit, text)) and not values.is_placeholder(text)
        ]:
            raise BadInput(
                f"{self.locate(name, malformed)}, which is not a number; write it with no unit or other sign "
                f'and with "{mark}" as its decimal mark, or leave the cell empty'
            )
        return np.array(parsed, np.float64)[cells.codes]

    def parameter(self, name: str, as_text: bool = False) -> tuple[Column, Codes]:
        """A column as a parameter, and each row's index into its levels."""
        cells = self.cells(name)
        typed: Sequence[Value]
        if as_text:
            typed = [text or None for text in cells.texts]
        else:
            typed = values.parameter_values(cells.texts, self.decimal_mark(name))
        kinds = set(map(type, typed))
        keys = typed if kinds in ({int}, {float}, {str}) else list(map(values.level_order, typed))
        by_key = dict(zip(keys, typed, strict=True))
        order = {key: index for index, key in enumerate(sorted(by_key))}  # type: ignore[type-var]
        levels = tuple(map(by_key.__getitem__, order))
        numeric = kinds - {type(None)} and kinds <= {int, float, type(None)}
        column = Column(name, "text" if as_text else "number" if numeric else "category", levels)
        return column, np.fromiter(map(order.__getitem__, keys), np.uint32, len(keys))[cells.codes]

    def locate(self, name: str, texts: Iterable[str]) -> str:
        """The start of a message about the first cell in a column that holds one of `texts`."""
        row = int(self.cells(name).rows_with(texts).argmax())
        text = self.text(row, name)
        shown = f'"{text:.60}"' if text else "empty"
        return f'{self.file}: row {self.rows[row]}: "{name}" is {shown}'

    def decimal_mark(self, name: str) -> str:
        """The decimal mark that the study sets or the numbers imply. Raise `BadInput` if it is ambiguous."""
        if self.decimal:
            return self.decimal
        texts = self.cells(name).texts
        commas = [text for text in texts if "," in text and values.is_number(text)]
        if not commas and (self.separator in (None, ",") or _needs_decimal_point(texts)):
            return "."
        ambiguous = commas or [text for text in texts if "." in text and values.is_number(text)]
        if not ambiguous:
            return "."
        decimal_evidence = self._decimal_evidence
        if len(decimal_evidence) == 1:
            return next(iter(decimal_evidence))
        if not _is_numeric(texts) or (not decimal_evidence and not commas and self.separator != ";"):
            return "."
        if decimal_evidence:
            cause = f'but the file has both "{decimal_evidence["."]}" and "{decimal_evidence[","]}"'
        else:
            cause = "whose mark may separate decimals or thousands"
        raise BadInput(
            f'{self.locate(name, ambiguous)}, {cause}; set decimal = "." or decimal = "," in [{self.place}]'
        )

    @cached_property
    def _decimal_evidence(self) -> dict[str, str]:
        """For each decimal mark that the numeric columns use unambiguously, one cell that shows it."""
        numeric = (cells.texts for cells in self.columns.values() if _is_numeric(cells.texts))
        marked = [text for texts in numeric for text in texts if "." in text or "," in text]
        decimal_evidence = values.decimal_evidence(marked)
        if self.separator in (None, ","):  # In these formats a point is always a decimal mark.
            points = (text for text in marked if "," not in text and values.is_number(text))
            if point := next(points, None):
                decimal_evidence["."] = point
        return decimal_evidence

    @cached_property
    def _numbers(self) -> dict[str, NDArray[np.float64]]:
        return {}


def _needs_decimal_point(texts: Sequence[str]) -> bool:
    return any("." in text and values.decimal_evidence([text]) for text in texts)


def _is_numeric(texts: Sequence[str]) -> bool:
    """Whether the column is numeric, ignoring words without a digit, such as "failed" or "auto"."""
    return all(
        values.is_number(text) or not any(map(str.isdigit, text)) or values.is_placeholder(text)
        for text in texts
    )
