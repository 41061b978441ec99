"""A run's manual measurements: which are still needed, and which rows of a sheet bring new results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from trialfleet.lab.sheets import ID, Columns, Row
from trialfleet.ledger.records import State
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import BadInput, TrialfleetError
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Params, fold

_SPREADSHEET_PRECISION = 1e-14  # Spreadsheets keep 15 significant digits.


@dataclass(frozen=True)
class Measurement:
    key: str
    params: Params
    outcome: Outcome | None
    """The result that was given to `tell`, even if the coordinator has not recorded it yet."""


@dataclass
class SheetComparison:
    """A sheet's rows, compared with the results that the run already has."""

    new: dict[str, Row] = field(default_factory=dict)
    """The rows with new results, by task key."""
    repeated: int = 0
    blank: int = 0
    changed_notes: list[Row] = field(default_factory=list)
    """Rows whose result is already recorded, but with different notes."""


class ManualRun:
    """Every measurement that a run has ever asked for, by its id in a sheet."""

    def __init__(self, ledger: Ledger, run: str) -> None:
        self.row = ledger.run(run)
        # Pending requests are read before results, so that one that is recorded in between is not missed.
        requests = [request for request in ledger.requests(self.row.id) if request.kind == "tell"]
        history = History(ledger, self.row)
        plan = history.plan
        if not plan.evaluator.traits.manual:
            raise BadInput(
                f'{self.row.id} is measured by its evaluator of kind "{plan.evaluator.kind}"; '
                'ask and tell are for [evaluator] kind = "manual"'
            )
        asked: dict[str, Params] = {pick.key: pick.option.params for pick in history.picks}
        # This adds the evaluations that repeat a failed sample.
        asked |= {task.key: task.args["params"] for _, task in history.tasks("evaluate")}
        told = {
            key: value for request in reversed(requests) for key, value in request.body["results"].items()
        }
        told |= {key: history.results[key].value for key in asked if key in history.results}
        picks = {pick.key: pick for pick in history.picks}
        told |= {key: pick.outcome.to_json() for key, pick in picks.items() if pick.outcome}
        self.measurements = {
            _row_id(plan.name, picks[key].public_key if key in picks else key): Measurement(
                key, params, Outcome.from_json(told[key]) if key in told else None
            )
            for key, params in asked.items()
        }
        names = dict.fromkeys(name for params in asked.values() for name in params)
        self.columns = Columns.of(names, (metric.name for metric in plan.metrics))
        self._values = {
            (name, _normalized(value)) for params in asked.values() for name, value in params.items()
        }

    def pending_rows(self) -> list[Json]:
        """The rows that need a result, at most `design.parallel` of them.

        Sorting by id, a hash, shuffles them alike in every sheet.
        """
        most = 0 if self.row.state == State.FINISHED else self.row.config.get("parallel")
        pending = [(row_id, one) for row_id, one in self.measurements.items() if one.outcome is None][:most]
        return [
            {ID: row_id, **{self.columns.params[name]: value for name, value in one.params.items()}}
            for row_id, one in sorted(pending, key=lambda pair: pair[0])
        ]

    def compare(self, rows: Sequence[Row]) -> SheetComparison:
        """Sort rows into new, repeated and blank ones. Raise `BadInput` for an unknown or conflicting row."""
        comparison = SheetComparison()
        for row in rows:
            if row.outcome is None:
                comparison.blank += 1
                continue
            one = self._identify(row)
            earlier_row = comparison.new.get(one.key)
            if (earlier := earlier_row.outcome if earlier_row else one.outcome) is None:
                comparison.new[one.key] = row
            elif _same(earlier, row.outcome):
                comparison.repeated += 1
                comparison.changed_notes += [row] if row.outcome.notes not in (None, earlier.notes) else []
            else:
                source = (
                    f"{earlier_row.place.rpartition(': ')[2]} has" if earlier_row else "it was told before as"
                )
                remedy = "a recorded result cannot be changed, so restore or remove the row"
                remedy = "keep one of the rows" if earlier_row else remedy
                raise BadInput(
                    f"{row.place}: {row.id} has {_describe(row.outcome)}, but {source} {_describe(earlier)}; "
                    f"{remedy}"
                )
        return comparison

    def _identify(self, row: Row) -> Measurement:
        if (one := self.measurements.get(row.id)) is None:
            problem = (
                f'{self.row.id} has not asked for "{row.id:.60}"' if row.id else "has a result but no id"
            )
            raise BadInput(
                f"{row.place}: {problem}; `trialfleet ask {self.row.id}` lists the ids it waits for"
            )
        # Spreadsheets reformat values, so a changed value is refused only if it belongs to another row.
        for name, text in row.params.items():
            own = one.params.get(name)
            if text and _normalized(text) != _normalized(own) and (name, _normalized(text)) in self._values:
                raise BadInput(
                    f'{row.place}: "{name}" is "{text:.60}", but {row.id} stands for "{own!s:.60}"; '
                    "if some columns were sorted without the others, put the rows together again; "
                    "if a spreadsheet only rounded it, remove that column"
                )
        return one


def tell(ledger: Ledger, manual_run: ManualRun, rows: Sequence[Row]) -> SheetComparison:
    """Submit a sheet's new results for the coordinator to record. On `BadInput`, none is submitted."""
    run, comparison = manual_run.row, manual_run.compare(rows)
    if not comparison.new:
        return comparison
    if run.state == State.FINISHED:
        raise BadInput(
            f"{run.id} was finished before these rows were told; change the study and run it, which carries "
            "them over, and tell the new run"
        )
    if run.state in (State.CANCELLED, State.FAILED):
        raise BadInput(f"{run.id} is {run.state}; `trialfleet resume {run.id}` lets it take results again")
    results = {key: row.outcome.to_json() for key, row in comparison.new.items() if row.outcome}
    ledger.ask(run.id, "tell", {"results": results})
    try:
        ManualRun(ledger, run.id).compare(rows)
    except BadInput as error:
        raise TrialfleetError(
            f"{error}. Another `tell` gave that result just now; the other rows were recorded"
        ) from None
    return comparison


def _row_id(study: str, key: str) -> str:
    """An id that no spreadsheet reads as a number or a date. Runs with the same study name share ids."""
    return f"t{digest(encode([study, key]))[:12]}"


def _same(a: Outcome, b: Outcome) -> bool:
    return a.status == b.status and all(
        math.isclose(value, b.metrics[name], rel_tol=_SPREADSHEET_PRECISION)
        for name, value in a.metrics.items()
    )


def _describe(outcome: Outcome) -> str:
    return ", ".join(f"{name} = {value:.15g}" for name, value in outcome.metrics.items()) or outcome.status


def _normalized(value: object) -> str:
    """A form of the value that stays the same however a spreadsheet has reformatted it."""
    text = fold(str(value)).removeprefix("'")
    try:
        return f"{float(text.replace(',', '.')):.12g}"
    except ValueError:
        return text
