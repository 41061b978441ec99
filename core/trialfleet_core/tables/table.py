"""A table that has been read: its cells as text, as numbers and as parameters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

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
    """The columns, keyed by `key(name)`."""
    rows: NDArray[np.uint32]
    separator: str | None
    """`None` for a format that stores numbers as numbers."""
    decimal: str | None
    clashes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By folded name, the headings that are alike but for case. Only an exact name finds one of them."""
    fractions: frozenset[str] = frozenset()
    """The keys of a workbook's columns in which every number is shown as a percentage."""

    @classmethod
    def of(
        cls,
        file: str,
        place: str,
        named: Sequence[tuple[str, Cells]],
        rows: NDArray[np.uint32],
        separator: str | None,
        decimal: str | None,
    ) -> Self:
        """Columns with exactly the same heading are left out, and asking for one of them is an error."""
        alike: dict[str, list[str]] = {}
        for name, _ in named:
            alike.setdefault(fold(name), []).append(name)
        clashes = {key: names for key, names in alike.items() if len(names) > 1}
        kept = {name: cells for name, cells in named if alike[fold(name)].count(name) == 1}
        columns = {name if fold(name) in clashes else fold(name): cells for name, cells in kept.items()}
        return cls(file, place, tuple(kept), columns, rows, separator, decimal, clashes)

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.columns or fold(name) in self.clashes

    def key(self, name: str) -> str:
        if (alike := self.clashes.get(fold(name))) is None:
            return fold(name)
        if alike.count(name) != 1:
            raise self.clash(name)
        return name

    def clash(self, name: str) -> BadInput:
        heading = self.clashes[fold(name)][1]
        return BadInput(
            f'{self.file}: two columns are named "{heading}", ignoring case; rename or remove one'
        )

    def cells(self, name: str, purpose: str = "") -> Cells:
        """Return a column, or raise `BadInput`. `purpose` goes into the message, as in "for [metrics]"."""
        if name not in self:
            wanted = f'"{name}" {purpose}'.rstrip()
            raise BadInput(f"{self.file}: has no column {wanted}{suggestion(name, self.names)}")
        return self.columns[self.key(name)]

    def text(self, row: int, name: str) -> str:
        """A cell as it was written, without padding; "" if it is empty."""
        cells = self.cells(name)
        return cells.texts[int(cells.codes[row])]

    def number(self, row: int, name: str) -> float | None:
        """A cell as a number, or `None` if it is empty or a word. See `numbers`.

        A percentage is refused, because the results that were entered earlier may have another scale.
        """
        if (key := self.key(name)) not in self._numbers:
            self._numbers[key] = self.numbers(name)
        value = float(self._numbers[key][row])
        if key in self.fractions and value and not np.isnan(value):
            shown = f"{value * 100:.12g}%"
            raise BadInput(
                f'{self.file}: row {self.rows[row]}: "{name}" is "{shown}", which is not a number; '
                f"{values.number_advice(shown)}"
            )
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
            row = int(cells.rows_with(malformed).argmax())
            advice = values.number_advice(self.text(row, name)) or (
                f'write one number, with no unit and with "{mark}" as its decimal mark, or leave it empty'
            )
            raise BadInput(f"{self.at(row, name)}, which is not a number; {advice}")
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
        return self.at(int(self.cells(name).rows_with(texts).argmax()), name)

    def at(self, row: int, name: str) -> str:
        """The start of a message about one cell."""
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
