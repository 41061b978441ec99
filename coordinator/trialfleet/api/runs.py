"""Running, submitting and reopening runs from Python."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from trialfleet.api import display, frames
from trialfleet.api.objective import Objective
from trialfleet.api.study import Study
from trialfleet.api.trials import OwnLoop, Trial
from trialfleet.fleet.settings import Settings, default_slots
from trialfleet.ledger.records import ACTIVE, State
from trialfleet.ledger.store import Ledger
from trialfleet.planning.earlier import Flags, earlier_runs
from trialfleet.planning.planner import Planned, plan_study
from trialfleet.results import conversations
from trialfleet.results.history import History
from trialfleet.results.text import count
from trialfleet.scheduler import reviews, running, steering
from trialfleet.scheduler.killed import count_acceptable
from trialfleet_broker.interface import Broker
from trialfleet_core.errors import BadInput
from trialfleet_workers.evaluators.function import FUNCTION_UNAVAILABLE

if TYPE_CHECKING:
    import pandas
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
    processes: bool | int = False,
    progress: bool | None = None,
    ledger: Location = None,
    broker: str | None = None,
    fresh: bool = False,
    keep_results: bool = False,
    retry_failed: bool = False,
) -> "Run":
    """Run a study, or continue it, until it finishes, pauses or is cancelled.

    Workers are `workers` threads of this process, unless a broker is set. With `processes`, they call a
    function in child processes. `progress` is shown in a terminal or a notebook unless it is false.
    `KeyboardInterrupt` pauses the run, and is then raised again. The last three arguments are the flags of
    `trialfleet run`.
    """
    settings, local = _settings(ledger, broker), _local(_checked(study), workers, processes, progress)
    slots = _slots(workers) or local.processes
    if local.objective and settings.broker:
        raise BadInput(_NO_FLEET)
    with local.registered() as code:
        planned = _plan(study, code, settings, Flags(fresh, keep_results, retry_failed))
        remote = running.connect(settings.broker) if settings.broker else None
        if remote and workers:
            log.warning("workers has no effect, because a broker is set")
        with Ledger(settings.ledger) as store:
            found = Run(
                running.submit(store, planned, log.warning if planned.notices else log.info).id,
                _with_absolute_ledger(settings, store),
                local,
            )
            found._drive(store, remote, slots, quiet=study._own_loop)
        if local.objective and planned.plan.prune:
            found._warn_without_steps()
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
    if _checked(study)._objective:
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


@dataclass(frozen=True)
class _Local:
    """What `run` was given that no ledger records, and that `resume` and `finish` use again."""

    objective: Objective | None = None
    processes: int | None = None
    progress: bool | None = None

    def registered(self, slots: int | None = None) -> AbstractContextManager[str | None]:
        if self.objective is None:
            return nullcontext()
        return self.objective.registered(self.processes and (slots or self.processes))


class Run:
    """A run in a ledger, from `run`, `submit` or `open_run`. Its attributes are always current."""

    def __init__(self, id: str, settings: Settings, local: _Local | None = None) -> None:
        self.id = id
        self._settings, self._local = settings, local or _Local()
        self._own_loop = OwnLoop(id)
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
            with self._history() as history:
                summary = history.summary()
            if summary["state"] != State.FINISHED:
                return summary
            self._final = summary
        return deepcopy(self._final)

    def frame(self) -> "polars.DataFrame":
        """A row for each evaluation so far, with the columns of `trialfleet export`."""
        with self._history() as history:
            return frames.polars_frame(history)

    def to_pandas(self) -> "pandas.DataFrame":
        """The same table as `frame`, in which every value keeps its type and `steps` are lists."""
        with self._history() as history:
            return frames.pandas_frame(history)

    def plot(self, *names: str) -> display.Plot:
        """Sections of the report, such as "parameters" or "pareto". By default, the search's progress."""
        with self._history() as history:
            return display.Plot(history, names)

    def artifacts(
        self,
        folder: str | os.PathLike[str],
        *,
        best: bool | None = None,
        option: str | None = None,
        top: int | None = None,
    ) -> list[Path]:
        """Fetch the files that the best evaluation left into `folder`, and return their paths.

        Or fetch those of one `option`, of the `top` best, or with `best=False` of every evaluation.
        """
        from trialfleet.results.artifacts import fetch

        with self._history() as history:
            only_best = option is None and top is None if best is None else best
            return fetch(history, Path(folder), only_best, option, top)

    @overload
    def ask(self) -> Trial | None: ...

    @overload
    def ask(self, number: int) -> list[Trial]: ...

    def ask(self, number: int | None = None) -> Trial | list[Trial] | None:
        """The next option to measure, or `None` if there is no more. `ask(4)` gives a list of up to 4."""
        with self._ledger() as store:
            trials = self._own_loop.ask(store, 1 if number is None else number, self._advance)
        return next(iter(trials), None) if number is None else trials

    def tell(
        self,
        trial: Trial | str | Mapping[str, Any],
        value: Any = None,
        *,
        status: Any = None,
        correct: bool = False,
    ) -> None:
        """Record a trial's result: a number, a tuple or a dict, as a function would return.

        In place of a value, `status` may be "failed", "timeout", "pruned" or "skipped". A dict of parameters
        in place of the trial adds a measurement that was not asked for. `correct` replaces an earlier result.
        """
        with self._ledger() as store:
            self._own_loop.tell(store, trial, value, status, correct, self._advance)

    def reviews(self) -> list[dict[str, Any]]:
        """The changes to an evolved repository that wait for `approve`, the best first."""
        with self._history() as history:
            return reviews.described(history)

    def approve(self, candidate: str | None, *, workers: int | None = None) -> Self:
        """Keep the candidate with this name, or with `None` decline them all. It goes on as in `resume`."""
        slots = _slots(workers)
        with self._ledger() as store:
            reviews.settle(store, History(store, row := store.run(self.id)), candidate)
            if running.continues_here(row, self._settings):
                self._drive(store, None, slots)
        return self

    def steer(self, text: str, *, now: bool = False) -> Self:
        """Queue a message for running agents and every later proposal. `now` interrupts their turns."""
        with self._ledger() as store:
            steering.steer(store, store.run(self.id), text, now)
        return self

    def questions(self) -> list[dict[str, Any]]:
        """What agents are waiting to have answered, each with an "id", a "text" and any "choices"."""
        with self._history() as history:
            return conversations.open_questions(history)

    def answer(self, question: str, text: str) -> Self:
        """Answer the question with this id. A request for permission takes "allow" or "refuse"."""
        with self._ledger() as store:
            steering.answer(store, store.run(self.id), question, text)
        return self

    def conversations(self) -> list[dict[str, Any]]:
        """Each agent's conversation so far, with its "candidate", its "arm" and its "events"."""
        with self._history() as history:
            return list(conversations.conversations(history))

    def wait(self, timeout: float | None = None) -> Self:
        """Wait until it is neither queued nor running. After `timeout` seconds, raise `TimeoutError`."""
        with self._ledger() as store, display.watching(self._local.progress) as watch:
            row = running.wait(store, self.id, timeout, watch)
        if row.state in ACTIVE:
            raise TimeoutError(f"{self.id} is still {row.state}" + f": {row.held_up}" * bool(row.held_up))
        return self

    def finish(self, *, workers: int | None = None) -> Self:
        """End an async search: pick no more, let running evaluations end, confirm and conclude.

        If the run was embedded and no broker is set, this waits for that. Otherwise use `wait`.
        """
        slots = _slots(workers) or self._local.processes
        with self._ledger() as store, self._local.registered(slots):
            row = store.run(self.id)
            if running.finish(store, row) and running.continues_here(row, self._settings):
                self._drive(store, None, slots)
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
        slots = _slots(workers) or self._local.processes
        with self._ledger() as store, self._local.registered(slots) as code:
            row = store.run(self.id)
            evaluator = History(store, row).plan.evaluator
            unavailable = evaluator.kind == "function" and evaluator.settings["code"] != code
            if unavailable and row.state != State.FINISHED:
                edited = "the function has changed since; trialfleet.run(study) starts a new run with it"
                raise BadInput(f"{self.id} cannot go on here: {edited if code else FUNCTION_UNAVAILABLE}")
            if accept_failed:
                log.info("accepting %s as failed", count(count_acceptable(store, row), "evaluation"))
            request = {"accept_failed": True} if accept_failed else {}
            if running.resume(store, row, request) and running.continues_here(row, self._settings):
                self._drive(store, None, slots)
        return self

    def __repr__(self) -> str:
        with self._history() as history:
            return display.one_line(history)

    def _repr_html_(self) -> str:
        with self._history() as history:
            return display.summary_html(history)

    def _ledger(self) -> Ledger:
        return Ledger(self._settings.ledger, create=False)

    @contextmanager
    def _history(self) -> Iterator[History]:
        with self._ledger() as store:
            yield History(store, store.run(self.id))

    def _drive(self, store: Ledger, remote: Broker | None, slots: int | None, quiet: bool = False) -> None:
        """`quiet` is for a run that is expected to pause at once, to wait for `tell`."""
        if store.run(self.id).state == State.FINISHED:
            return
        with (
            running.fleet(store, remote, slots, self.id) as broker,
            display.watching(False if quiet else self._local.progress) as watch,
        ):
            row = running.drive(store, broker, self.id, self._settings.lease_seconds, log.info, watch)
        if row.reason and not (quiet and row.state == State.PAUSED):
            log.warning("%s is %s: %s", row.id, row.state, row.reason)

    def _advance(self, store: Ledger) -> None:
        """Return when the run has halted again. Unless a fleet serves it, that needs workers here."""
        row, broker = store.run(self.id), self._settings.broker
        if row.state not in ACTIVE:
            return
        if broker or row.lease_domain is None or running.continues_here(row, self._settings):
            self._drive(store, running.connect(broker) if broker else None, None, quiet=True)
        else:
            running.wait(store, self.id)

    def _warn_without_steps(self) -> None:
        with self._history() as history:
            own = [one.outcome for one in history.picks if one.outcome and not one.inherited_from]
        if any(one.status == "ok" for one in own) and not any(one.steps for one in own):
            log.warning("[prune] had no effect: the function must yield its metrics at each step")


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


def _slots(workers: int | None, name: str = "workers") -> int | None:
    if workers is None:
        return None
    if not isinstance(workers, int) or not 1 <= workers <= running.MAX_EMBEDDED_SLOTS:
        raise BadInput(
            f"{name} is {workers!r:.40}, but should be a whole number from 1 to {running.MAX_EMBEDDED_SLOTS}"
        )
    return workers


def _local(study: Study, workers: int | None, processes: bool | int, progress: bool | None) -> _Local:
    """`processes` may also be their number, which is then that of the workers."""
    if not processes:
        return _Local(study._objective, None, progress)
    if study._objective is None:
        raise BadInput("processes is for a function as the evaluator; programs have their own processes")
    number = _slots(workers) if processes is True else _slots(processes, "processes")
    if workers not in (None, number):
        raise BadInput(f"processes is {processes}, but workers is {workers}; give one number")
    parallel = min(study._parsed.design.parallel or default_slots(), running.MAX_EMBEDDED_SLOTS)
    return _Local(study._objective, number or parallel, progress)


def _plan(study: Study, code: str | None, settings: Settings, flags: Flags) -> Planned:
    parsed = study._parsed
    if code is not None:
        parsed = parsed.model_copy(update={"evaluator": {**parsed.evaluator, "code": code}})
    with earlier_runs(settings.ledger) as earlier:
        planned = plan_study(parsed, study._folder, earlier, study._file, flags)
    for warning in planned.warnings:
        log.warning("%s", warning)
    return planned
