"""A selection of a run's evaluations: filters, an order and a page, as they stand in an address.

`status=failed` and `params.kind=sgd` match a value, and `params.rate=0.1..0.5` a range, whose ends may be
left out. Several values for one column are alternatives. `q` searches the text, `sort` names a column, with a
minus for descending order, and `page` counts from 1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import urlencode

import numpy as np

from trialfleet.report.columns import Column
from trialfleet.report.evaluations import EvaluationTable, Mask, Rows
from trialfleet.results.text import number
from trialfleet_core.errors import BadInput, suggestion

MAX_FILTERS = 200
_FEWEST_ID_CHARACTERS = 6
"""A shorter search, such as for the status 401, would match the start of many ids by chance."""
_OPERATORS = {"=": "{}", ">=": "{}..", "<=": "..{}"}


@dataclass(frozen=True)
class Selection:
    filters: tuple[tuple[str, str], ...] = ()
    """Each is a column's key, and a token or a range."""
    text: str = ""
    sort: str = ""
    page: int = 1

    @classmethod
    def parse(cls, query: Iterable[tuple[str, str]]) -> Self:
        """The form that adds a filter sends it as `column`, `is` and `value`."""
        pairs = list(query)
        given = dict(pairs)
        filters = [pair for pair in pairs if pair[0] not in ("q", "sort", "page", "column", "is", "value")]
        if value := given.get("value", "").strip():
            filters.append((given.get("column", ""), _OPERATORS.get(given.get("is", ""), "{}").format(value)))
        if len(filters) > MAX_FILTERS:
            raise BadInput(f"a selection can have at most {MAX_FILTERS} filters")
        page = given.get("page", "1")
        if not (page.isdecimal() and len(page) < 10 and int(page)):
            raise BadInput(f'the page must be a whole number from 1, not "{page:.40}"')
        return cls(
            tuple(dict.fromkeys(filters)), given.get("q", "").strip(), given.get("sort", ""), int(page)
        )

    @property
    def narrows(self) -> bool:
        return bool(self.filters or self.text)

    @property
    def query(self) -> str:
        own = [("q", self.text), ("sort", self.sort), ("page", str(self.page) * (self.page > 1))]
        return "?" + urlencode([*self.filters, *(pair for pair in own if pair[1])], errors="replace")

    def toggled(self, key: str, token: str) -> str:
        """The query with this filter added, or removed if it is there."""
        kept = tuple(pair for pair in self.filters if pair != (key, token))
        return replace(self, filters=(*kept, (key, token)) if kept == self.filters else kept, page=1).query

    def sorted_by(self, key: str) -> str:
        return replace(self, sort=f"-{key}" if self.sort == key else key, page=1).query

    def on_page(self, page: int) -> str:
        return replace(self, page=page).query

    def without_text(self) -> str:
        return replace(self, text="", page=1).query

    def matching(self, table: EvaluationTable, except_for: str = "") -> Mask:
        """Which rows pass the search, and the filters on every column but one."""
        passes = _containing(table, self.text) if self.text else np.ones(len(table), bool)
        for key in {key for key, _ in self.filters} - {except_for}:
            column = column_of(table, key)
            passes &= np.any([_matches(column, token) for own, token in self.filters if own == key], axis=0)
        return passes

    def ordered(self, table: EvaluationTable) -> Rows:
        """The matching rows. By default the best come first, and rows without a value always come last."""
        rows = table.best_first
        if self.sort:
            values = column_of(table, self.sort.removeprefix("-")).values
            rows = np.argsort(-values if self.sort.startswith("-") else values, kind="stable")
        return rows[self.matching(table)[rows]]

    def described(self, table: EvaluationTable) -> Sequence[tuple[str, str]]:
        """Each filter in words, with the query that removes it."""
        found = [
            (_in_words(column_of(table, key), token), self.toggled(key, token)) for key, token in self.filters
        ]
        return found + [(f"contains “{self.text}”", self.without_text())] * bool(self.text)


EVERYTHING = Selection()


def column_of(table: EvaluationTable, key: str) -> Column:
    if key not in table.columns:
        raise BadInput(f'this run has no column "{key:.100}"{suggestion(key[:100], table.columns)}')
    return table.columns[key]


def _matches(column: Column, token: str) -> Mask:
    if not token:
        return np.isnan(column.values)
    if column.levels is not None:
        return np.asarray(column.values == column.codes.get(token, -1))
    low, high = _range(column, token)
    return (low <= column.values) & (column.values <= high)


def _range(column: Column, token: str) -> tuple[float, float]:
    low, dots, high = token.partition("..")
    try:
        return float(low or "-inf"), float((high if dots else low) or "inf")
    except ValueError:
        raise BadInput(f'{column.name} is a number, and "{token.strip("."):.40}" is not one') from None


def _in_words(column: Column, token: str) -> str:
    if not token:
        return f"no {column.name}"
    if column.levels is not None:
        return f"{column.name} = {column.labels[column.codes[token]] if token in column.codes else token}"
    low, high = _range(column, token)
    if low == -np.inf or high == np.inf:
        return f"{column.name} ≥ {number(low)}" if high == np.inf else f"{column.name} ≤ {number(high)}"
    return f"{column.name} " + (f"= {number(low)}" if low == high else f"{number(low)} to {number(high)}")


def _containing(table: EvaluationTable, text: str) -> Mask:
    """The rows with this text in a value, a reason or a note, or at the start of an id."""
    text = text.casefold()
    outcomes = (one.outcome for one in table.rows)
    texts = (f"{one.reason or ''}\n{one.notes or ''}" if one else "" for one in outcomes)
    found = np.array([text in own.casefold() for own in texts], bool)
    if len(text) >= _FEWEST_ID_CHARACTERS:
        found |= np.array(
            [one.option.id.startswith(text) or one.key.startswith(text) for one in table.rows], bool
        )
    for column in table.columns.values():
        codes = [code for code, level in enumerate(column.levels or ()) if text in level.casefold()]
        found |= np.isin(column.values, codes)
    return found
