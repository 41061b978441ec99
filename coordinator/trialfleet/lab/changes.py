"""What a sheet changes in a run, and what the person who tells it should know about that."""

from dataclasses import dataclass, field, replace
from itertools import count as numbers

from trialfleet.lab.conditions import Conditions
from trialfleet.lab.matching import Match, Relation, RowMatcher
from trialfleet.lab.measurements import ManualRun, Measurement
from trialfleet.lab.sheets import FilledSheet, Row
from trialfleet.results.text import count, values
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.designs.asynchronous.row_book import RowChange
from trialfleet_core.digests import digest, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option, Params
from trialfleet_core.tables.writer import cell_text

NEEDS_ASYNC = (
    'needs [design] kind = "async". Change the study to that and run it, which keeps its results and open '
    "rows, and then tell this sheet"
)


@dataclass
class Told:
    """What was done with a sheet. Each of its rows is in one of the counts."""

    run: str
    recorded: int = 0
    corrected: int = 0
    skipped: int = 0
    repeated: int = 0
    blank: int = 0
    notices: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        others = {
            "corrected": self.corrected,
            "skipped": self.skipped,
            "told before": self.repeated,
            "not filled in": self.blank,
        }
        rest = "".join(f"; {count(rows, 'row')} {what}" for what, rows in others.items() if rows)
        return f"Took {count(self.recorded, 'new result')}{rest}."


class SheetChanges:
    """Raises `BadInput` for the first row that cannot be taken."""

    def __init__(self, run: ManualRun, sheet: FilledSheet, correct: bool = False) -> None:
        self._run, self._sheet, self._correct = run, sheet, correct
        self._conditions = Conditions(sheet, run.space)
        self._matcher = RowMatcher(run, sheet, self._conditions, correct)
        self._keys = set(run.keys)
        self._answers: dict[str, Row] = {}
        """The row that has answered each id."""
        self._rounded: list[tuple[Row, str, Params]] = []
        self.told = Told(run.row.id)
        self.changes: list[RowChange] = []
        self.leaves_text_unrecorded = False
        """Whether a row that is not taken has notes or conditions that the run does not have."""
        self._matches = self._matcher.matches()
        for match in self._matches:
            self._take(match)
        self._remark_on_sheet()

    def _take(self, match: Match) -> None:
        row, one = match.row, match.measurement
        if match.relation is Relation.BLANK:
            self.told.blank += 1
            edited = self._conditions.differing(row, one.now.option.params if one else {})
            self.leaves_text_unrecorded |= bool(row.notes or edited)
        elif one is None or match.relation is Relation.FURTHER:
            self._further(row, one)
        elif match.relation is not Relation.ANSWER:
            self._pass_over(match, one)
        elif one.run != self.told.run:
            self._answer_of_other_run(row, one)
        elif one.now.closed:
            self._correction(row, one)
        else:
            self._answer(row, one)

    def _pass_over(self, match: Match, one: Measurement) -> None:
        row, outcome = match.row, one.now.outcome
        self.told.repeated += 1
        if match.relation is Relation.OUTDATED:
            self._notice(
                row, f"was told before, and {one.id} has since been corrected to {_describe(outcome)}"
            )
        elif one.run != self.told.run:
            self._notice(row, f"was told to {one.run}, and is not a result of this run")
        elif outcome and row.notes and row.outcome and row.outcome.notes != outcome.notes:
            self.leaves_text_unrecorded = True
            self._notice(row, "its result was told before, so these notes were not recorded")

    def _answer(self, row: Row, one: Measurement) -> None:
        self._answers[one.id], params = row, one.now.option.params
        if row.outcome is None:
            self._need_async(
                row, "is marked skipped. Here it must be measured, or marked failed. Skipping it"
            )
            if row.has_numbers:
                raise BadInput(f"{row.place}: is marked skipped, yet has a number; remove one of them")
            self.told.skipped += 1
            return self.changes.append(RowChange(one.now.key))
        if self._is_twin_of_added(row, one):
            self.told.repeated += 1
        else:
            self.told.recorded += 1
            self._remark_on_blanks(row)
        if option := self._edited_option(row, one):
            return self._replace(row, one, row.outcome, *option)
        self._rounded += [(row, name, params) for name in self._conditions.rounded(row, params)]
        return self.changes.append(RowChange(one.now.key, row.outcome.to_json()))

    def _is_twin_of_added(self, row: Row, one: Measurement) -> bool:
        """If the row was first told without its id, withdraw that copy, so that it is counted once."""
        for other in self._run.measurements.values():
            added = other.now
            if (
                added.amended == "added"
                and one.now.phase == "evaluate"
                and added.option.id == one.now.option.id
                and self._matcher.says(row, added.option.params, added.outcome)
            ):
                self.changes.append(RowChange(added.key, correct=True))
                return True
        return False

    def _edited_option(self, row: Row, one: Measurement) -> tuple[Option, bool] | None:
        """The option that the row was run at, if not its own, and whether that is in the space."""
        params = one.now.option.params
        if not (names := self._conditions.edited(row, params)):
            for name in self._conditions.differing(row, params):
                self._notice(row, f'"{name}" is inactive at these conditions, so its cell was not recorded')
            return None
        self._need_async(
            row,
            f'"{names[0]}" is "{row.cells[names[0]]:.60}", but {row.id} stands for '
            f'"{cell_text(params.get(names[0])):.60}". If some columns were sorted without the others, put '
            "the rows together again; if a spreadsheet only reformatted it, remove that column. Recording a "
            "row at other conditions than were asked",
        )
        return self._conditions.option(row, params)

    def _replace(self, row: Row, one: Measurement, outcome: Outcome, option: Option, inside: bool) -> None:
        was, now = one.now.option.params, option.params
        differing = [name for name in (*now, *was) if now.get(name) != was.get(name)]
        before, after = (values({n: side[n] for n in differing if n in side}) for side in (was, now))
        self._notice(
            row, f"was edited, and is recorded as it was run: {after} instead of {before}{_remark(inside)}"
        )
        change = self._new_row(option, inside, outcome, replaces=one.now.key)
        self.changes.append(replace(change, correct=one.now.closed, first_key=one.now.public_key))

    def _correction(self, row: Row, one: Measurement) -> None:
        now, before = one.now, _describe(one.now.outcome)
        edited = self._conditions.edited(row, now.option.params) if row.outcome else []
        at, was_at = (
            f" at {values({name: side.get(name, '') for name in edited})}" if edited else ""
            for side in (row.cells, now.option.params)
        )
        conflict = f"{row.id} has {_describe(row.outcome)}{at}, but it was told before as {before}{was_at}"
        self._need_async(row, f"{conflict}. Correcting a result with `tell --correct`")
        if not self._correct:
            raise BadInput(
                f"{row.place}: {conflict}. To replace that, use `tell --correct`; if this is a further "
                "measurement, clear its id"
            )
        self.told.corrected += 1
        outcome = row.outcome
        if outcome and outcome.status == "ok" and now.outcome:
            unseen = {k: v for k, v in now.outcome.metrics.items() if k not in self._sheet.metrics}
            outcome = replace(outcome, metrics=unseen | dict(outcome.metrics))
        if outcome and now.outcome and not self._sheet.has_notes:
            outcome = replace(outcome, notes=now.outcome.notes)
        done = (
            f"corrected from {before} to {_describe(outcome)}" if outcome else f"retracted; it had {before}"
        )
        compared = isinstance(now, Pick) and now.comparison
        self._notice(
            row,
            f"{one.id} is {done}"
            + ". It was in a comparison, so the verdict is exploratory" * bool(compared),
        )
        if outcome and (option := self._edited_option(row, one)):
            self._replace(row, one, outcome, *option)
        else:
            self.changes.append(RowChange(now.key, outcome.to_json() if outcome else None, correct=True))

    def _answer_of_other_run(self, row: Row, one: Measurement) -> None:
        """A sheet that was on the bench when the study changed can have rows that did not carry over."""
        if one.now.closed:
            raise BadInput(
                f"{row.place}: {row.id} was told to {one.run} as {_describe(one.now.outcome)}, and this run "
                "did not keep that result. To add the row as a further measurement, clear its id"
            )
        self._need_async(
            row,
            f"{row.id} was asked for by {one.run}, an earlier run of this study, and `trialfleet tell "
            f"{one.run}` records it there. Carrying rows over to a changed study",
        )
        if row.outcome is None:
            self.told.skipped += 1
            return
        option, inside = self._conditions.option(row, one.now.option.params)
        self.told.recorded += 1
        self._notice(row, f"was asked for by {one.run}; recorded at {values(option.params)}{_remark(inside)}")
        self.changes.append(replace(self._new_row(option, inside, row.outcome), first_key=one.now.public_key))

    def _further(self, row: Row, one: Measurement | None) -> None:
        """`one` is the measurement whose id the row has, if it has one."""
        if one and not self._run.takes_amendments and (first := self._answers.get(one.id)) and first.outcome:
            if self._matcher.says(row, one.now.option.params, first.outcome):
                self.told.repeated += 1
                return
            conflict = f"{row.id} has {_describe(row.outcome)}, but row {first.number} has"
            self._need_async(row, f"{conflict} {_describe(first.outcome)}. Keeping both measurements")
        what = f"is a second row with the id {row.id}" if one else "has no id"
        if row.outcome is None:
            raise BadInput(f"{row.place}: is marked skipped, but {what}; {self._ids_hint}, or remove the row")
        self._need_async(
            row, f"has a result, but {what}. [memory] takes earlier experiments. Adding one to a run"
        )
        option, inside = self._conditions.option(row, one.now.option.params if one else {})
        if self._correct and not one:
            self._refuse_unnamed_correction(row, option)
        change = self._new_row(option, inside, row.outcome)
        self.changes.append(replace(change, beside=one.now.public_key if one else None))
        self.told.recorded += 1
        answered = {match.row.id for match in self._matches if match.relation is Relation.ANSWER}
        asked = [m.id for m in self._run.open if m.now.option.id == option.id and m.id not in answered]
        self._notice(
            row,
            f"{what}, and is recorded as a further measurement, with the id {self._run.row_id(change.key)}"
            + _remark(inside)
            + (f". {asked[0]} has the same conditions, and stays open until it is told" if asked else ""),
        )
        self._remark_on_blanks(row)

    def _refuse_unnamed_correction(self, row: Row, option: Option) -> None:
        matched = {match.measurement for match in self._matches}
        for one in self._run.measurements.values():
            if one.now.outcome and one.now.option.id == option.id and one not in matched:
                raise BadInput(
                    f"{row.place}: has no id. To correct the result at these conditions, give it the id "
                    f"{one.id}; to add it as a further measurement, tell it without --correct"
                )

    @property
    def _ids_hint(self) -> str:
        return f"`trialfleet ask {self.told.run} --told` lists the id of every result"

    def _new_row(
        self, option: Option, inside: bool, outcome: Outcome, replaces: str | None = None
    ) -> RowChange:
        """Its key follows from its contents, so that two people who tell it at once add it only once."""
        contents = ["told", option.id, outcome.status, outcome.metrics, replaces]
        key = next(key for n in numbers() if (key := digest(encode([*contents, n]))) not in self._keys)
        self._keys.add(key)
        return RowChange(key, outcome.to_json(), params=option.params, outside=not inside, replaces=replaces)

    def _remark_on_blanks(self, row: Row) -> None:
        outcome = row.outcome
        if outcome is None or outcome.is_complete(self._run.plan.metrics):
            return
        blank = [name for name in self._run.columns.metrics if name not in outcome.metrics]
        problem = (
            f'"{blank[0]}" is empty' if blank[0] in self._sheet.metrics else f'has no column "{blank[0]}"'
        )
        self._need_async(
            row, f"{problem}. Give every metric a number, or mark the row failed. Leaving a metric unknown"
        )
        self._notice(
            row, f"is recorded with {' and '.join(blank)} unknown; `tell --correct` can add it later"
        )

    def _remark_on_sheet(self) -> None:
        if self._rounded:
            row, name, params = self._rounded[0]
            more = f", and {count(len(self._rounded) - 1, 'other cell')} like it" * (len(self._rounded) > 1)
            self._notice(
                row, f'"{name}" is {row.cells[name]}, which was taken for {params[name]}, rounded{more}'
            )
        if self.told.skipped and self.changes:
            self.told.notices.append(
                "a skipped row may be asked for again; to rule it out, add it to [options] exclude and run "
                "the study"
            )

    def _need_async(self, row: Row, what: str) -> None:
        if not self._run.takes_amendments:
            raise BadInput(f"{row.place}: {what} {NEEDS_ASYNC}")

    def _notice(self, row: Row, text: str) -> None:
        self.told.notices.append(f"{row.place}: {text}")


def _remark(inside: bool) -> str:
    return "" if inside else ". That is outside [options], so it is evidence, but cannot be the best"


def _describe(outcome: Outcome | None) -> str:
    if outcome is None:
        return "skipped"
    return ", ".join(f"{name} = {value:.15g}" for name, value in outcome.metrics.items()) or outcome.status
