"""The runs of a ledger as the dashboard holds them: each is read once, and after that only what is new."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from markupsafe import Markup

from trialfleet.dashboard.latest import Latest, LatestOfEach
from trialfleet.fleet.settings import Settings
from trialfleet.ledger.database import NoLedger
from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.report.data import ReportData
from trialfleet.results.following import Follower
from trialfleet.results.history import History
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Corrupt, TrialfleetError

_RUNS_KEPT, _EVALUATIONS_KEPT = 16, 300_000
"""Beyond either, the halted runs that were viewed longest ago are dropped from memory."""
_VIEWS_KEPT = 32


class NotFound(BadInput):
    """An address names a run, or a part of one, that does not exist."""


def version_of(row: RunRow) -> tuple[object, ...]:
    """It changes whenever anything that the dashboard shows of the run may have."""
    return row.id, row.created_at, row.writes, row.state, row.reason, row.held_up


@dataclass(frozen=True)
class Summarised:
    version: tuple[object, ...]
    summary: Json
    """What `--json` prints or, if the run's record is damaged, its id, its state and an "error"."""
    metric: str = ""


class FollowedRun:
    def __init__(self, ledger: Ledger, row: RunRow) -> None:
        self.row = row
        self.views: LatestOfEach[Markup] = LatestOfEach(_VIEWS_KEPT)
        self._follower, self._lock = Follower(ledger, row.id), threading.Lock()
        self._data: ReportData | None = None
        self._prepared: Latest[ReportData] = Latest()

    def now(self) -> ReportData:
        """The run exactly as it is, however long that takes to read."""
        with self._lock:
            history = self._follower.history()
            if self._data is None or self._data.history is not history:
                self._data = ReportData(history, live=True)
            self._data.running_steps = self._follower.running_steps()
            return self._data

    def history(self) -> History:
        return self._follower.history()

    def recent(self, seconds: float) -> ReportData | None:
        """The run with its table made. A large one may be a few seconds old, or not yet read."""
        return self._prepared.get(version_of(self.row), self._prepare, seconds)

    def _prepare(self) -> ReportData:
        run = self.now()
        run.table.columns, run.table.best_first, run.steps  # noqa: B018 (every page needs these)
        return run


class Runs:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        """`settings` is asked again each time, since `up` may start a fleet in this folder later."""
        self.settings = settings
        self._lock = threading.RLock()
        self._ledger: Ledger | None = None
        self._identity: object = None
        self._followed: OrderedDict[str, FollowedRun] = OrderedDict()
        self._summaries: dict[str, Summarised] = {}
        self._summarising: Latest[bool] = Latest()

    def ledger(self) -> Ledger:
        """Raises `NoLedger` until there is one. A file that has been deleted and made anew is opened anew."""
        with self._lock:
            location = self.settings().ledger
            if self._ledger and self._identity != _identity(location, self._ledger):
                self._ledger.db.engine.dispose()
                self._ledger, self._followed, self._summaries = None, OrderedDict(), {}
            if self._ledger is None:
                self._ledger = Ledger(location, create=False)
                self._identity = _identity(location, self._ledger)
            return self._ledger

    def rows(self) -> list[RunRow]:
        try:
            return self.ledger().runs()
        except NoLedger:
            return []

    def row(self, reference: str) -> RunRow:
        try:
            return self.ledger().run(reference)
        except BadInput as error:
            raise NotFound(str(error)) from None

    def followed(self, row: RunRow) -> FollowedRun:
        with self._lock:
            found = self._followed.pop(row.id, None)
            if found is None or found.row.created_at != row.created_at:  # it was deleted, and run again
                found = FollowedRun(self.ledger(), row)
            found.row = row
            self._make_room(row.evaluations)
            self._followed[row.id] = found
            return found

    def _make_room(self, needed: int) -> None:
        for run in [run for run, one in self._followed.items() if one.row.state not in ACTIVE]:
            held = sum(one.row.evaluations for one in self._followed.values())
            if len(self._followed) < _RUNS_KEPT and held + needed <= _EVALUATIONS_KEPT:
                return
            del self._followed[run]

    def summarised(self, row: RunRow) -> Summarised:
        """A halted run that nobody is viewing is read once, and only its summary is kept."""
        if (found := self._summaries.get(row.id)) and found.version == version_of(row):
            return found
        try:
            if row.state in ACTIVE or row.id in self._followed:
                run = self.followed(row).now()
            else:
                run = ReportData(History(self.ledger(), row))
            found = Summarised(version_of(row), run.summary, run.primary.name)
        except (
            Corrupt,
            BadInput,
            LookupError,
            ValueError,
        ) as error:  # one damaged run must not hide the rest
            found = Summarised(version_of(row), {"run": row.id, "state": row.state, "error": str(error)})
        self._summaries[row.id] = found
        return found

    def recent_summaries(self, rows: Sequence[RunRow], seconds: float) -> dict[str, Summarised]:
        """Those that are there within `seconds`. Small runs are read first."""

        def read_all() -> bool:
            for row in sorted(rows, key=lambda row: row.evaluations):
                self.summarised(row)
            return True

        self._summarising.get([version_of(row) for row in rows], read_all, seconds)
        return self._summaries

    def likely_viewed(self) -> list[RunRow]:
        """The runs that are worth reading before anybody asks: the active ones and the newest."""
        rows, held = list[RunRow](), 0
        with suppress(TrialfleetError):
            for row in sorted(self.rows(), key=lambda row: (row.state not in ACTIVE, -row.created_at)):
                if rows and (held + row.evaluations > _EVALUATIONS_KEPT or len(rows) == _RUNS_KEPT // 4):
                    break
                rows.append(row)
                held += row.evaluations
        return rows


def _identity(location: str, ledger: Ledger) -> object:
    path = ledger.db.path
    return location, path and path.exists() and path.stat().st_ino
