"""A run's measurements by hand: which are wanted, and which rows of a sheet are news."""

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

_SPREADSHEET_PRECISION = 1e-14  # they keep 15 significant digits


@dataclass(frozen=True)
class Measurement:
    key: str
    params: Params
    outcome: Outcome | None
    """What has been told, whether the run's owner has recorded it yet or not."""


@dataclass
class Telling:
    """What a sheet holds."""

    news: dict[str, Row] = field(default_factory=dict)
    """By task key."""
    repeated: int = 0
    blank: int = 0
    late_notes: list[Row] = field(default_factory=list)
    """Rows told before, whose notes have changed since."""


class Bench:
    """Every measurement that a run has ever asked for, by its id in a sheet."""

    def __init__(self, ledger: Ledger, run: str) -> None:
        self.row = ledger.run(run)
        # The inbox is read before the results, so a result that moves between them is not missed.
        requests = [request for request in ledger.requests(self.row.id) if request.kind == "tell"]
        history = History(ledger, self.row)
        plan = history.plan
        if not plan.evaluator.traits.manual:
            raise BadInput(
                f'{self.row.id} is measured by its evaluator of kind "{plan.evaluator.kind}"; '
                'ask and tell are for [evaluator] kind = "manual"'
            )
        asked: dict[str, Params] = {pick.key: pick.option.params for pick in history.picks}
        asked |= {task.key: task.args["params"] for _, task in history.tasks("evaluate")}  # samples retaken
        told = {
            key: value for request in reversed(requests) for key, value in request.body["results"].items()
        }
        told |= {key: history.results[key].value for key in asked if key in history.results}
        self.measurements = {
            _row_id(plan.name, key): Measurement(
                key, params, Outcome.from_json(told[key]) if key in told else None
            )
            for key, params in asked.items()
        }
        names = dict.fromkeys(name for params in asked.values() for name in params)
        self.columns = Columns.of(names, (metric.name for metric in plan.metrics))
        self._values = {(name, _gist(value)) for params in asked.values() for name, value in params.items()}

    def wanted(self) -> list[Json]:
        """The rows of a sheet. Ids are hashes, so their order is a shuffle, and the same in every sheet."""
        return [
            {ID: row_id, **{self.columns.params[name]: value for name, value in one.params.items()}}
            for row_id, one in sorted(self.measurements.items())
            if one.outcome is None
        ]

    def compare(self, rows: Sequence[Row]) -> Telling:
        """Sort a sheet's rows into news and repeats, or raise `BadInput` for the first that is neither."""
        telling = Telling()
        for row in rows:
            if row.outcome is None:
                telling.blank += 1
                continue
            one = self._identify(row)
            above = telling.news.get(one.key)
            if (earlier := above.outcome if above else one.outcome) is None:
                telling.news[one.key] = row
            elif _same(earlier, row.outcome):
                telling.repeated += 1
                telling.late_notes += [row] if row.outcome.notes not in (None, earlier.notes) else []
            else:
                source = f"{above.place.rpartition(': ')[2]} has" if above else "it was told before as"
                remedy = (
                    "keep one of the rows" if above else "a told result stands, so restore or remove the row"
                )
                raise BadInput(
                    f"{row.place}: {row.id} has {_shown(row.outcome)}, but {source} {_shown(earlier)}; "
                    f"{remedy}"
                )
        return telling

    def _identify(self, row: Row) -> Measurement:
        if (one := self.measurements.get(row.id)) is None:
            problem = (
                f'{self.row.id} has not asked for "{row.id:.60}"' if row.id else "has a result but no id"
            )
            raise BadInput(
                f"{row.place}: {problem}; `trialfleet ask {self.row.id}` lists the ids it waits for"
            )
        # Spreadsheets reformat values, so only one that belongs to another row shows a mix-up.
        for name, text in row.params.items():
            own = one.params.get(name)
            if text and _gist(text) != _gist(own) and (name, _gist(text)) in self._values:
                raise BadInput(
                    f'{row.place}: "{name}" is "{text:.60}", but {row.id} stands for "{own!s:.60}"; '
                    "if some columns were sorted without the others, put the rows together again; "
                    "if a spreadsheet only rounded it, remove that column"
                )
        return one


def tell(ledger: Ledger, bench: Bench, rows: Sequence[Row]) -> Telling:
    """Leave a sheet's new results for the run's owner: all of them, or on `BadInput` none."""
    run, telling = bench.row, bench.compare(rows)
    if not telling.news:
        return telling
    if run.state in (State.CANCELLED, State.FAILED):
        raise BadInput(f"{run.id} is {run.state}; `trialfleet resume {run.id}` lets it take results again")
    results = {key: row.outcome.to_json() for key, row in telling.news.items() if row.outcome}
    ledger.ask(run.id, "tell", {"results": results})
    try:
        Bench(ledger, run.id).compare(rows)
    except BadInput as error:
        raise TrialfleetError(f"{error}. That was told just now; the other rows were taken") from None
    return telling


def _row_id(study: str, key: str) -> str:
    """No spreadsheet reads it as a number or a date. Like results, it is shared by runs of one name."""
    return f"t{digest(encode([study, key]))[:12]}"


def _same(a: Outcome, b: Outcome) -> bool:
    return a.status == b.status and all(
        math.isclose(value, b.metrics[name], rel_tol=_SPREADSHEET_PRECISION)
        for name, value in a.metrics.items()
    )


def _shown(outcome: Outcome) -> str:
    return ", ".join(f"{name} = {value:.15g}" for name, value in outcome.metrics.items()) or outcome.status


def _gist(value: object) -> str:
    """What is left of a value whichever way a spreadsheet has written it."""
    text = fold(str(value)).removeprefix("'")
    try:
        return f"{float(text.replace(',', '.')):.12g}"
    except ValueError:
        return text
