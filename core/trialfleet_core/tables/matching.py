"""Reading a column of one table as the values of a parameter that was defined elsewhere."""

import ast
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from unicodedata import normalize

from trialfleet_core.errors import BadInput
from trialfleet_core.space.options import Column, Value, spelling
from trialfleet_core.space.values import plain
from trialfleet_core.tables import values
from trialfleet_core.tables.cells import Codes, trim
from trialfleet_core.tables.table import Table
from trialfleet_core.tables.writer import escape_formula


def match_column(table: Table, name: str, parameter: Column) -> tuple[Column, Codes]:
    """Return `parameter` with one level for each distinct cell, and each row's index into those levels.

    Cells are converted to the types of the parameter's own levels.
    """
    cells = table.cells(name, "for the parameter of that name")
    names = _spellings(parameter)
    if any(isinstance(level, list) for level in parameter.levels):
        names = _lists(parameter, cells.texts) | names
    numeric = parameter.kind != "text" and any(text and text not in names for text in cells.texts)
    mark = table.decimal_mark(name) if numeric else "."
    kinds = set(map(type, parameter.levels))
    typed: Iterable[Value]
    if numeric and kinds == {float} and mark == "." and values.ordinary_numbers(cells.texts):
        typed = (float(text) + 0.0 for text in cells.texts)
    else:
        matcher = _Matcher(parameter, mark)
        typed = (names[text] if text in names else matcher.value(text) for text in cells.texts)
    return replace(parameter, levels=tuple(typed), descriptors=None), cells.codes


def _spellings(parameter: Column) -> dict[str, Value]:
    """Map each way of writing a text level to that level: as it is, in NFC or NFD, or escaped for CSV."""
    names = [level for level in parameter.levels if isinstance(level, str)]
    # Later forms win, so a level's own text always stands for that level.
    forms = (partial(normalize, "NFD"), partial(normalize, "NFC"), escape_formula, str)
    spellings: dict[str, Value] = {trim(form(level)): level for form in forms for level in names}
    return spellings | {level: level for level in names}


def _lists(parameter: Column, texts: Iterable[str]) -> dict[str, Value]:
    """The list that each text stands for, if it is one in JSON or a list or tuple as Python prints it."""
    levels, found = {spelling(level): level for level in parameter.levels}, dict[str, Value]()
    for text in texts:
        for parse in (json.loads, ast.literal_eval) if text.startswith(("[", "(")) else ():
            with suppress(BadInput, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(value := plain(parse(text), ""), list):
                    found[text] = levels.get(spelling(value), value)
                    break
    return found


class _Matcher:
    def __init__(self, parameter: Column, mark: str) -> None:
        self._mark = mark
        kinds = set(map(type, parameter.levels)) - {type(None)}
        self._text = parameter.kind == "text"
        self._names_only = kinds == {str}
        self._has_names = str in kinds
        self._floats = not parameter.range.integer if parameter.range else kinds == {float}
        self._numbers = {level: level for level in parameter.levels if type(level) in (int, float)}
        # A spreadsheet turns the names "true" and "007" into TRUE and 7.
        self._retyped: dict[object, Value] = {}
        for level in parameter.levels:
            if isinstance(level, str) and (key := self._key(level, ".")) is not None:
                self._retyped[key] = None if key in self._retyped else level

    def value(self, text: str) -> Value:
        if self._text or not text:
            return text or None
        if (number := values.number(text, self._mark)) in self._numbers:
            return self._numbers[number]
        if self._names_only:
            return self._retyped.get(self._key(text, self._mark)) or text
        if self._has_names:
            return values.mixed_column_value(text, self._mark)
        if number is not None:
            return float(number) if self._floats else number
        if (truth := values.boolean(text)) is not None:
            return truth
        return None if values.is_placeholder(text) else text

    @staticmethod
    def _key(text: str, mark: str) -> object:
        return text.casefold() if values.boolean(text) is not None else values.number(text, mark)
