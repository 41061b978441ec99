"""Matching a sheet's rows with the measurements that a run knows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from trialfleet.lab.conditions import Conditions
from trialfleet.lab.measurements import ManualRun, Measurement
from trialfleet.lab.sheets import FilledSheet, Row
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Params

_SPREADSHEET_PRECISION = 1e-14  # Spreadsheets keep 15 significant digits.


class Relation(Enum):
    BLANK = auto()
    SAME = auto()
    OUTDATED = auto()  # it says what the measurement was before a correction
    ANSWER = auto()  # to an open row, or another answer to a told one
    FURTHER = auto()


@dataclass(frozen=True)
class Match:
    row: Row
    relation: Relation
    measurement: Measurement | None
    """The one that the row is about. For a further measurement, the one whose id it has, if any."""


class RowMatcher:
    def __init__(self, run: ManualRun, sheet: FilledSheet, conditions: Conditions, correct: bool) -> None:
        self._run, self._sheet, self._conditions, self._correct = run, sheet, conditions, correct
        self._beside: dict[str | None, list[Measurement]] = defaultdict(list)
        for one in run.measurements.values():
            self._beside[one.beside].append(one)
        self._ids = {row.id for row in sheet.rows}

    def matches(self) -> list[Match]:
        """One for each row, in order. Raise `BadInput` for an unknown id or a sorted column."""
        found, by_id = list[Match](), defaultdict[str, list[Row]](list)
        for row in self._sheet.rows:
            if not (row.outcome or row.skipped):
                found.append(Match(row, Relation.BLANK, self._run.measurements.get(row.id)))
            elif row.id:
                by_id[row.id].append(row)
            else:
                told = self._told_as(row, list(self._run.measurements.values())) if row.outcome else None
                found.append(told or Match(row, Relation.FURTHER, None))
        for rows in by_id.values():
            found += self._with_one_id(rows)
        found.sort(key=lambda match: match.row.index)
        self._conditions.refuse_sorted_columns(
            [
                (match.row, match.measurement.now.option.params)
                for match in found
                if match.measurement and match.row.id and match.relation is not Relation.FURTHER
            ],
            [one.now.option.params for one in self._run.open if one.id not in self._ids],
        )
        return found

    def _with_one_id(self, rows: Sequence[Row]) -> Iterator[Match]:
        """Rows that repeat what was told are matched first. The others take what is left, in order."""
        if (first := self._run.find(rows[0].id)) is None:
            run = self._run.row.id
            raise BadInput(
                f'{rows[0].place}: {run} has not asked for "{rows[0].id:.60}"; `trialfleet ask {run}` lists '
                "the ids it waits for"
                + ", and an experiment of your own needs no id"
                * self._run.takes_amendments
            )
        known = [first, *self._beside[first.id]]
        left = [first, *(one for one in known[1:] if one.now.outcome and one.id not in self._ids)]
        others = []
        for row in rows:
            if match := self._told_as(row, [*left, *known]):
                left = [one for one in left if one is not match.measurement]
                yield match
            else:
                others.append(row)
        for row in others:
            yield Match(row, Relation.ANSWER, left.pop(0)) if left else Match(row, Relation.FURTHER, first)

    def _told_as(self, row: Row, candidates: Sequence[Measurement]) -> Match | None:
        for one in candidates:
            if one.now.closed and self.says(row, one.now.option.params, one.now.outcome):
                return Match(row, Relation.SAME, one)
        if self._correct and row.id:  # it undoes a correction
            return None
        outdated = (one for one in candidates if any(self.says(row, *told) for told in one.earlier))
        return next((Match(row, Relation.OUTDATED, one) for one in outdated), None)

    def says(self, row: Row, params: Params, outcome: Outcome | None) -> bool:
        """Whether the row has these conditions and this outcome, as far as the sheet has columns for them."""
        if row.outcome is None or outcome is None:
            return row.outcome is outcome
        ours, theirs = row.outcome.metrics, outcome.metrics
        return (
            row.outcome.status == outcome.status
            and all(_is_close(ours.get(name), theirs.get(name)) for name in self._sheet.metrics)
            and bool(row.id or row.cells)
            and not self._conditions.edited(row, params)
        )


def _is_close(a: float | None, b: float | None) -> bool:
    return a is b if a is None or b is None else math.isclose(a, b, rel_tol=_SPREADSHEET_PRECISION)
