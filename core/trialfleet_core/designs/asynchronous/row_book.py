"""The rows of a lab campaign, and the changes that a told sheet makes to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option, Params
from trialfleet_core.space.space import Space


@dataclass(frozen=True)
class RowChange:
    """One entry of a `tell` receipt. With `params` it makes a new row, and otherwise it changes row `key`."""

    key: str
    outcome: Json | None = None
    """`None` withdraws the row."""
    correct: bool = False
    """Whether it may change a row that has been answered. Otherwise the first of two answers stands."""
    params: Params | None = None
    outside: bool = False
    """Whether `params` are not in the space."""
    replaces: str | None = None
    """The key of a row that was run at `params` instead of its own. That row is withdrawn."""
    first_key: str | None = None
    beside: str | None = None
    """These two are the new row's fields of the same names."""

    def to_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if value not in (None, False)}


class RowBook:
    """The protocol and the readers of a recorded run both use this, so they agree on what a sheet did."""

    def __init__(self, evaluations: Iterable[Evaluation] = ()) -> None:
        self._rows: dict[str, list[Evaluation]] = {}
        """By task key. A winner that is also the baseline has two evaluations for each of its rows."""
        self.keys: set[str] = set()
        """Every key that a row has, or that its id is derived from."""
        self.add(evaluations)

    @property
    def evaluations(self) -> list[Evaluation]:
        """Answered rows are in the order of their first answers, and open ones in the order of picking."""
        return [one for row in self._rows.values() for one in row]

    def add(self, evaluations: Iterable[Evaluation]) -> None:
        for one in evaluations:
            self._rows.setdefault(one.key, []).append(one)
            self.keys |= {one.key, one.public_key}

    def drop_confirmations(self) -> None:
        self._rows = {key: row for key, row in self._rows.items() if row[0].phase != "confirm"}

    def apply(self, changes: Iterable[Json], round: int) -> list[Evaluation]:
        """Return the evaluations that were changed or added."""
        return [one for change in changes for one in self._apply(RowChange(**change), round)]

    def _apply(self, change: RowChange, round: int) -> list[Evaluation]:
        outcome = None if change.outcome is None else Outcome.from_json(change.outcome)
        if change.params is None:
            return self._answer(change.key, outcome, change.correct)
        if change.key in self._rows:
            return []
        replaced = self._answer(change.replaces, None, change.correct) if change.replaces else []
        if change.replaces and not replaced:
            return []
        new = Pick("evaluate", 0, round, None, Option.of(change.params), change.key, outcome)
        new.outside, new.first_key, new.beside = change.outside, change.first_key, change.beside
        new.amended = "corrected" if change.correct else "edited" if replaced else "added"
        self.add([new])
        return [*replaced, new]

    def _answer(self, key: str, outcome: Outcome | None, correct: bool) -> list[Evaluation]:
        row = self._rows.get(key)
        if not row or (row[0].closed and not correct):
            return []
        if not row[0].closed:
            self._rows[key] = self._rows.pop(key)
        for one in row:
            if one.closed:
                one.earlier_outcomes += (one.outcome,)
            one.amended = "withdrawn" if outcome is None else "corrected" if one.closed else None
            one.outcome = outcome
        return row


def option_as_run(space: Space, params: Json, place: str) -> Option:
    """Like `Space.option`, but a person may have used a fraction where the search uses whole numbers."""
    columns = [
        replace(one, range=replace(one.range, integer=False)) if one.range else one for one in space.columns
    ]
    return space.with_columns(columns).option(params, place, strict=False)
