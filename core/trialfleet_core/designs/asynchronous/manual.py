"""The async design when a person measures.

Results do not come from tasks, but from sheets, each of which is recorded whole in one `tell` receipt. A
sheet can come at any time: during the search, during confirmation, or after the verdict, which is then given
again. If it removes the cause for which the search ended, the search resumes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Never

from trialfleet_core.designs.asynchronous.picks import InheritedPick, Pick
from trialfleet_core.designs.asynchronous.row_book import RowBook
from trialfleet_core.designs.asynchronous.search import Search
from trialfleet_core.designs.confirm import Confirmation, confirm
from trialfleet_core.designs.interface import Design, Searched
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import (
    TELL,
    Arrival,
    Fork,
    Lane,
    NextEvent,
    NextSheet,
    Picks,
    Reached,
    Schedule,
    Sheet,
    Start,
    Steps,
    Withdraw,
)
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.space.options import Option
from trialfleet_core.space.space import Space


class ManualSearch(Search):
    def __init__(
        self,
        plan: Plan,
        jobs: Jobs,
        lane: Lane,
        space: Space,
        earlier: Sequence[Observation],
        inherited: Sequence[InheritedPick],
    ) -> None:
        super().__init__(plan, jobs, lane, space, earlier, inherited)
        self.book = RowBook(one for one in inherited if one.closed)
        self._tasks: dict[str, Task] = {}

    @property
    def round(self) -> int:
        return self._round

    def progress(self) -> Json:
        """Unlike the state's, this counts the measurements that confirm."""
        measured = sum(one.outcome is not None for one in self.book.evaluations)
        return self._state.progress() | {"evaluations": measured}

    def resumed_steps(self, after: list[str]) -> Steps[tuple[list[Pick], str]]:
        self._lane.after = after
        yield Start([self._tasks[key] for key in self._state.open], queued=True)
        return (yield from self._pick_until_closed())

    def cause_now(self, cause: str) -> str | None:
        """Why a search that ended for `cause` is still at its end, or `None` if it no longer is."""
        self._decision = None
        return cause if cause in ("finish", "minutes") else self._state.stop or self._end_of_options()

    def take_sheet(self, sheet: Sheet) -> list[str]:
        """Learn from a sheet, and return the keys of the rows that it changed."""
        state = self._state
        changed = [one for one in self.book.apply(sheet.rows, self._round) if isinstance(one, Pick)]
        if any(one.withdrawn or one.earlier_outcomes for one in changed):
            self._exhausted = False
            picks = [one for one in self.book.evaluations if isinstance(one, Pick) and not one.withdrawn]
            state.start_from(
                [one for one in picks if one.inherited_from], [one for one in picks if not one.inherited_from]
            )
        else:
            for pick in changed:
                assert pick.outcome
                if pick.key not in state.open:
                    state.add([pick])
                state.record(pick.key, pick.outcome)
        state.reconsider_stop()
        self._sampling &= state.open.keys()
        return [one.key for one in changed]

    def _next_event(self) -> Steps[Arrival | Reached | Schedule]:
        """A search that has to stop leaves sheets to the run's own lane, which can resume it."""
        state = self._state
        while True:
            wait = NextEvent(state.progress, takes_sheets=not state.stop)
            event: Arrival | Reached | Schedule | Sheet = yield wait
            if not isinstance(event, Sheet):
                return event
            yield from self._commit(TELL, {"rows": event.rows})
            yield Withdraw(self.take_sheet(event))

    def _pick(self, option: Option, arm: str | None, retake: int = 0) -> tuple[Pick, Task]:
        """An option that is picked again after its row was withdrawn gets a row with a new id."""
        for retake in count():
            pick, task = super()._pick(option, arm, retake)
            if task.key not in self.book.keys:
                break
        self._tasks[task.key] = task
        return pick, task

    def _commit_picks(self, phase: str, picks: Sequence[tuple[Pick, Task]]) -> Steps[None]:
        yield from super()._commit_picks(phase, picks)
        self.book.add(pick for pick, _ in picks)


class _SearchResumes(Exception):
    """It leaves confirmation, or the wait after the verdict."""


@dataclass(kw_only=True)
class _ClosingLane(Lane):
    """The run's own lane, once the search has ended for `cause`."""

    search: ManualSearch
    cause: str

    def measure(
        self, phase: str, round: int | None, picks: Picks, order: Callable[[list[Task]], list[Task]] = list
    ) -> Steps[list[Evaluation]]:
        self.search.book.add(one for one, _ in picks)
        while waiting := [task for one, task in picks if not one.closed]:
            yield from self.take_sheet(waiting)
        yield from self.commit(phase, round, {})
        return [one for one, _ in picks]

    def take_sheet(self, waiting: Sequence[Task] = ()) -> Steps[None]:
        """Once a finalist has been measured again the search stays closed, or that work would be lost."""
        search = self.search
        sheet: Sheet = yield NextSheet(waiting, search.progress)
        search.take_sheet(sheet)
        cause = search.cause_now(self.cause)
        confirming = any(one.closed and one.phase == "confirm" for one in search.book.evaluations)
        resumes = cause is None and not confirming
        yield from self.commit(TELL, search.round, {"rows": sheet.rows, "resumes": resumes})
        if resumes:
            raise _SearchResumes
        self.cause = cause or "amended"


def manual_steps(design: Design, jobs: Jobs, own: Lane, search: ManualSearch) -> Steps[Never]:
    """All that follows `prepare`. `own` is the search's lane. It never returns: another sheet may come."""
    plan, book, searching = design.plan, search.book, search.steps()
    while True:
        [(_, cause)] = yield Fork([searching])
        lane = _ClosingLane(None, own.after, search=search, cause=cause)
        try:
            if plan.design.confirm:
                finalists = design.finalists(design.contenders(book.evaluations))
                yield from confirm(plan, plan.design.confirm, jobs, lane, finalists)
            while True:
                ended = Searched(book.evaluations, facts={"stopped_by": lane.cause})
                yield from lane.commit("verdict", None, design.conclude(ended.evaluations, ended))
                yield from lane.take_sheet()
        except _SearchResumes:
            book.drop_confirmations()
            searching = search.resumed_steps(lane.after)


def read_rows(
    inherited: Iterable[InheritedPick], outputs: Iterable[tuple[Receipt, Json]]
) -> list[Evaluation]:
    """Every row of a recorded run, as its sheets have left it. Withdrawn rows are among them.

    Open rows come last, so that an answered row keeps its number.
    """
    book = RowBook(one for one in inherited if one.closed)
    for receipt, output in outputs:
        if receipt.phase == TELL:
            book.apply(output["rows"], receipt.round or 0)
            if output.get("resumes"):
                book.drop_confirmations()
        else:
            kind = Confirmation if output["for"] == "confirm" else Pick
            book.add(
                kind.from_pick(receipt, output["for"], pick, **pick.get("extra", {}))
                for pick in output["picks"]
            )
    return sorted(book.evaluations, key=lambda one: not one.closed)
