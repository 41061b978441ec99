"""Running, submitting and reopening runs from Python."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

from trialfleet.api.fingerprint import fingerprinted
from trialfleet.api.study import Study
from trialfleet.fleet.settings import Settings
from trialfleet.ledger.records import ACTIVE, State
from trialfleet.ledger.store import Ledger
from trialfleet.planning.earlier import Flags, earlier_runs
from trialfleet.planning.planner import Planned, plan_study
from trialfleet.results.exports import evaluation_lines, flattened
from trialfleet.results.history import History
from trialfleet.results.text import count
from trialfleet.scheduler import running
from trialfleet.scheduler.killed import count_acceptable
from trialfleet_broker.interface import Broker
from trialfleet_core.errors import BadInput
from trialfleet_core.tables.writer import write_table
from trialfleet_workers.evaluators.function import FUNCTION_UNAVAILABLE, Function, registered_function

if TYPE_CHECKING:
    import polars

log = logging.getLogger("trialfleet")

Location = str | os.PathLike[str] | None

_NO_FLEET = (
    "a function can be the evaluator only in trialfleet.run() with no broker, because a fleet's workers "
    'cannot call it; pass broker="" to run it here, or put it in a file and use '
    'evaluator={"kind": "python", "function": "module:name"}'
)


def run(
    study: Study,
    *,
    workers: int | None = None,
    ledger: Location = None,
    broker: str | None = None,
    fresh: bool = False,
    keep_results: bool = False,
    retry_failed: bool = False,
) -> "Run":
    """Run a study, or continue it, until it finishes, pauses or is cancelled.

    Workers are `workers` threads of this process, unless a broker is set. `KeyboardInterrupt` pauses
    the run, and is then raised again. The last three arguments are the flags of `trialfleet run`.
    """
    settings, function = _settings(ledger, broker), _checked(study)._function
    slots = _slots(workers)
    if function is not None and settings.broker:
        raise BadInput(_NO_FLEET)
    with _registered(function) as code:
        planned = _plan(study, code, settings, Flags(fresh, keep_results, retry_failed))
        remote = running.connect(settings.broker) if settings.broker else None
        if remote and workers:
            log.warning("workers has no effect, because a broker is set")
        with Ledger(settings.ledger) as store:
            found = Run(
                running.submit(store, planned, log.warning if planned.notices else log.info).id,
                _with_absolute_ledger(settings, store),
                function,
            )
            found._drive(store, remote, slots)
    return found


def submit(
    study: Study,
    *,
    ledger: Location = None,
    broker: str | None = None,
    fresh: bool = False,
    keep_results: bool = False,
    retry_failed: bool = False,
) -> "Run":
    """Record a run for a coordinator to take, and return at once."""
    settings = _settings(ledger, broker)
    if _checked(study)._function is not None:
        raise BadInput(_NO_FLEET)
    planned = _plan(study, None, settings, Flags(fresh, keep_results, retry_failed))
    with Ledger(settings.ledger) as store:
        return Run(
            running.submit(store, planned, log.warning if planned.notices else log.info).id,
            _with_absolute_ledger(settings, store),
        )


def open_run(run: str, *, ledger: Location = None, broker: str | None = None) -> "Run":
    """The recorded run with this id, or the run that was last run of the study with this name."""
    settings = _settings(ledger, broker)
    with Ledger(settings.ledger, create=False) as store:
        return Run(store.run(run).id, _with_absolute_ledger(settings, store))


class Run:
    """A run in a ledger, from `run`, `submit` or `open_run`. Its attributes are always current."""

    def __init__(self, id: str, settings: Settings, function: Function | None = None) -> None:
        self.id = id
        self._settings, self._function = settings, function
        self._final: dict[str, Any] | None = None

    @property
    def state(self) -> str:
        """One of "queued", "running", "paused", "finished", "cancelled" and "failed"."""
        with self._ledger() as store:
            return store.run(self.id).state

    @property
    def reason(self) -> str | None:
        """Why it is paused, cancelled or failed."""
        with self._ledger() as store:
            return store.run(self.id).reason

    @property
    def best(self) -> dict[str, Any] | None:
        """The best option so far, with its "params" and "metrics", if any has succeeded within limits."""
        best: dict[str, Any] | None = self.summary()["best"]
        return best

    @property
    def verdict(self) -> dict[str, Any] | None:
        """The "result" of comparing the arms, and the "comparisons". In rounds, `None` while it is active."""
        verdict: dict[str, Any] | None = self.summary()["verdict"]
        return verdict

    @property
    def result_digest(self) -> str | None:
        """The digest of picks, outcomes and verdict, once the run is finished."""
        digest: str | None = self.summary()["result_digest"]
        return digest

    def summary(self) -> dict[str, Any]:
        """What `trialfleet status RUN --json` prints."""
        if self._final is None:
            with self._ledger() as store:
                summary = History(store, store.run(self.id)).summary()
            if summary["state"] != State.FINISHED:
                return summary
            self._final = summary
        return deepcopy(self._final)

    def frame(self) -> "polars.DataFrame":
        """A row for each evaluation so far, with the columns of `trialfleet export`."""
        import polars

        with self._ledger() as store:
            history = History(store, store.run(self.id))
            names, rows = flattened(history.plan, evaluation_lines(history))
        write_table(rows, names, "parquet", table := io.BytesIO())
        return polars.read_parquet(table.getvalue())

    def wait(self, timeout: float | None = None) -> Self:
        """Wait until it is neither queued nor running. After `timeout` seconds, raise `TimeoutError`."""
        with self._ledger() as store:
            row = running.wait(store, self.id, timeout)
        if row.state in ACTIVE:
            raise TimeoutError(f"{self.id} is still {row.state}" + f": {row.held_up}" * bool(row.held_up))
        return self

    def finish(self, *, workers: int | None = None) -> Self:
        """End an async search: pick no more, let running evaluations end, confirm and conclude.

        If the run was embedded and no broker is set, this waits for that. Otherwise use `wait`.
        """
        with self._ledger() as store, _registered(self._function):
            row = store.run(self.id)
            if running.finish(store, row) and running.continues_here(row, self._settings):
                self._drive(store, None, _slots(workers))
        return self

    def cancel(self) -> Self:
        """Stop the run and its programs, keeping finished results."""
        with self._ledger() as store:
            running.cancel(store, self._settings, self.id)
        return self

    def resume(self, *, workers: int | None = None, accept_failed: bool = False) -> Self:
        """Queue a halted run again. If it ran embedded and no broker is set, it continues in this call.

        With `accept_failed`, options that paused the run by being killed in every attempt are recorded as
        failed instead of being tried again. If there are none, `BadInput` is raised.
        """
        slots = _slots(workers)
        with self._ledger() as store, _registered(self._function) as code:
            row = store.run(self.id)
            evaluator = History(store, row).plan.evaluator
            unavailable = evaluator.kind == "function" and evaluator.settings["code"] != code
            if unavailable and row.state != State.FINISHED:
                edited = "the function has changed since; trialfleet.run(study) starts a new run with it"
                raise BadInput(f"{self.id} cannot go on here: {edited if code else FUNCTION_UNAVAILABLE}")
            if accept_failed:
                log.info("accepting %s as failed", count(count_acceptable(store, row), "evaluation"))
            request = {"accept_failed": True} if accept_failed else {}
            if store.ask(self.id, "resume", request) and running.continues_here(row, self._settings):
                self._drive(store, None, slots)
        return self

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.state}>"

    def _ledger(self) -> Ledger:
        return Ledger(self._settings.ledger, create=False)

    def _drive(self, store: Ledger, remote: Broker | None, slots: int | None) -> None:
        if store.run(self.id).state != State.FINISHED:
            with running.fleet(store, remote, slots, self.id) as broker:
                row = running.drive(store, broker, self.id, self._settings.lease_seconds, log.info)
            if row.reason:
                log.warning("%s is %s: %s", row.id, row.state, row.reason)


def _checked(study: object) -> Study:
    if not isinstance(study, Study):
        raise BadInput(f"{study!r:.80} is not a study; pass trialfleet.Study(...) or Study.load(path)")
    return study


def _settings(ledger: Location, broker: str | None) -> Settings:
    location = os.path.abspath(os.path.expanduser(ledger)) if isinstance(ledger, os.PathLike) else ledger
    settings = Settings.given(location, broker)
    return settings.model_copy(update={"broker": settings.broker or None})


def _with_absolute_ledger(settings: Settings, store: Ledger) -> Settings:
    """Settings that still name this ledger after the program has changed its working directory."""
    return settings.model_copy(update={"ledger": str(store.db.path)}) if store.db.path else settings


def _slots(workers: int | None) -> int | None:
    if workers is None:
        return None
    if not isinstance(workers, int) or not 1 <= workers <= running.MAX_EMBEDDED_SLOTS:
        raise BadInput(
            f"workers is {workers!r:.40}, but should be a whole number from 1 to {running.MAX_EMBEDDED_SLOTS}"
        )
    return workers


@contextmanager
def _registered(function: Function | None) -> Iterator[str | None]:
    """Let embedded workers call the function until the block ends, and yield its fingerprint."""
    if function is None:
        yield None
        return
    with fingerprinted(function) as code, registered_function(code, function):
        yield code


def _plan(study: Study, code: str | None, settings: Settings, flags: Flags) -> Planned:
    parsed = study._parsed
    if code is not None:
        parsed = parsed.model_copy(update={"evaluator": {**parsed.evaluator, "code": code}})
    with earlier_runs(settings.ledger) as earlier:
        planned = plan_study(parsed, study._folder, earlier, study._file, flags)
    for warning in planned.warnings:
        log.warning("%s", warning)
    return planned
