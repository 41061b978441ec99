"""A run's manual measurements: which rows are open, and what has been told."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from trialfleet.lab.sheets import ID, NOTES, SKIPPED, STATUS, Columns
from trialfleet.ledger.records import Request, State
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.designs.asynchronous.row_book import RowBook
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option, Params
from trialfleet_core.space.space import Space
from trialfleet_core.tables.writer import write_table


@dataclass(frozen=True, eq=False)
class Measurement:
    """What one id of a sheet stands for. It includes what a coordinator has yet to record."""

    id: str
    run: str
    now: Evaluation
    earlier: Sequence[tuple[Params, Outcome | None]]
    """What it was told as before it was corrected. No outcome means that it was skipped."""
    beside: str | None
    """If it was a second row with another measurement's id, that id."""


class ManualRun:
    """Every measurement that a run has asked for or has been told, by its id in a sheet."""

    def __init__(self, ledger: Ledger, run: str) -> None:
        self._ledger, self.row = ledger, ledger.run(run)
        # Pending requests are read before results, so that one that is recorded in between is not missed.
        requests = ledger.requests(self.row.id)
        self.history = history = History(ledger, self.row)
        self.plan = plan = history.plan
        if not plan.evaluator.traits.manual:
            raise BadInput(
                f'{self.row.id} is measured by its evaluator of kind "{plan.evaluator.kind}"; '
                'ask and tell are for [evaluator] kind = "manual"'
            )
        self.takes_amendments = history.design.paced
        """Whether rows may be edited, added, skipped, partly filled in and corrected."""
        evaluations = (_with_sheets if self.takes_amendments else _with_results)(history, requests)
        self.measurements: dict[str, Measurement] = {}
        for one in evaluations:
            self._add(one)
        self.keys = {one.key for one in evaluations}
        self.space = Space.decode(history.payload(plan.space), plan.rules.drawing) if plan.space else None
        names = {name for one in evaluations for name in one.option.params}
        names |= {column.name for column in self.space.columns} if self.space else set()
        self.columns = Columns.of(sorted(names), (metric.name for metric in plan.metrics))

    def _add(self, one: Evaluation) -> None:
        """A row that was run at other conditions follows the row that it replaces, and takes over its id."""
        replaced = self.measurements.get(row_id := self.row_id(one.public_key))
        earlier = list(replaced.earlier) if replaced else []
        earlier += [(one.option.params, outcome) for outcome in one.earlier_outcomes]
        beside = self.row_id(one.beside) if isinstance(one, Pick) and one.beside else None
        self.measurements[row_id] = Measurement(
            row_id, self.row.id, one, earlier, replaced.beside if replaced else beside
        )

    def row_id(self, key: str) -> str:
        """An id that no spreadsheet reads as a number or a date. Runs with the same study name share ids."""
        return f"t{digest(encode([self.plan.name, key]))[:12]}"

    def find(self, row_id: str) -> Measurement | None:
        """The measurement with this id, in this run or else in another run of its study."""
        return self.measurements.get(row_id) or self._of_other_runs.get(row_id)

    @cached_property
    def _of_other_runs(self) -> dict[str, Measurement]:
        found: dict[str, Measurement] = {}
        for row in self._ledger.runs_by_last_run(self.row.name):
            if row.id != self.row.id and History(self._ledger, row).plan.evaluator.traits.manual:
                found |= ManualRun(self._ledger, row.id).measurements
        return found

    @property
    def open(self) -> list[Measurement]:
        """The rows to measure now, at most `design.parallel` of them."""
        waiting = [one for one in self.measurements.values() if not one.now.closed]
        confirming = [one for one in waiting if one.now.phase == "confirm"]
        most = 0 if self.row.state == State.FINISHED else self.row.config.get("parallel")
        return (confirming or waiting)[:most]

    def pending_rows(self) -> list[Json]:
        """The open rows by heading. Sorting by id, a hash, shuffles them alike in every sheet."""
        return [self._cells(one) for one in sorted(self.open, key=lambda one: one.id)]

    def told_rows(self) -> list[Json]:
        """The rows that have been answered, as they stand now."""
        return [self._cells(one) for one in self.measurements.values() if one.now.closed]

    def sheet(self, format: Literal["csv", "tsv", "xlsx"], told: bool = False) -> bytes:
        rows = self.told_rows() if told else self.pending_rows()
        write_table(rows, self.columns.headings, format, out := io.BytesIO())
        return out.getvalue()

    def _cells(self, one: Measurement) -> Json:
        columns, now = self.columns, one.now
        cells: Json = {ID: one.id} | {
            columns.params[name]: value for name, value in now.option.params.items()
        }
        if outcome := now.outcome:
            cells |= {columns.metrics[name]: value for name, value in outcome.metrics.items()}
            cells |= {STATUS: None if outcome.status == "ok" else outcome.status, NOTES: outcome.notes}
        return cells | ({STATUS: SKIPPED} if now.withdrawn else {})


def _with_sheets(history: History, requests: Sequence[Request]) -> list[Evaluation]:
    book = RowBook(history.picks)
    for request in requests:
        if request.kind == "sheet":
            book.apply(request.body["rows"], 0)
    return book.evaluations


def _with_results(history: History, requests: Sequence[Request]) -> list[Evaluation]:
    asked = {pick.key: pick for pick in history.picks}
    for _, task in history.tasks("evaluate"):  # this adds the evaluations that repeat a failed sample
        option = Option(task.args["option"], task.args["params"])
        asked.setdefault(task.key, Evaluation("evaluate", None, None, None, option, task.key))
    pending = (request.body["results"] for request in reversed(requests) if request.kind == "tell")
    told = {key: value for results in pending for key, value in results.items()}
    told |= {key: history.results[key].value for key in asked if key in history.results}
    for key, one in asked.items():
        one.outcome = Outcome.from_json(told[key]) if key in told else one.outcome
    return list(asked.values())


def current_run(ledger: Ledger, run: str) -> str:
    """The id of `run`, or of its study's last run if that has inherited its rows."""
    row = ledger.run(run)
    runs = {other.id: other for other in ledger.runs_by_last_run(row.name)}
    last = earlier = list(runs)[-1]
    while earlier != row.id:
        plan = History(ledger, runs[earlier]).plan
        inheritance = plan.inheritance
        if not (
            plan.evaluator.traits.manual and inheritance and inheritance.picks and inheritance.after in runs
        ):
            return row.id
        earlier = inheritance.after
    return last
