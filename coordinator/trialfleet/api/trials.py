"""Asking for options and telling their results, in the user's own loop."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from trialfleet.lab.measurements import ManualRun
from trialfleet.lab.sheets import ID, NOTES, SKIPPED, STATUS
from trialfleet.lab.telling import tell
from trialfleet.ledger.records import ACTIVE, State
from trialfleet.ledger.store import Ledger
from trialfleet.results.text import count
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.spec import MAX_PARALLEL
from trialfleet_core.tables.marks import mark_of
from trialfleet_workers.evaluators.function_call import plain

log = logging.getLogger("trialfleet")

Advance = Callable[[Ledger], None]
"""It returns once the run has acted on all that it has been given."""


@dataclass(frozen=True)
class Trial:
    """An option that a run has asked for. Its `id` is the one in a lab sheet."""

    id: str
    params: dict[str, Any] = field(hash=False)


class OwnLoop:
    """It remembers which trials it has handed out, so that asking twice gives two.

    `design.parallel` rows are open at a time. While the user holds more, it is raised to their number.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._held: set[str] = set()
        self._parallel: int | None = None
        """The study's own value, once this has raised it."""

    def ask(self, store: Ledger, number: int, advance: Advance) -> list[Trial]:
        if isinstance(number, bool) or not isinstance(number, int) or not 1 <= number <= MAX_PARALLEL:
            raise BadInput(f"ask takes a number of trials from 1 to {MAX_PARALLEL:,}, not {number!r:.40}")
        manual = ManualRun(store, self._run)
        if manual.row.state in ACTIVE:
            advance(store)
            manual = ManualRun(store, self._run)
        if manual.row.state in (State.CANCELLED, State.FAILED):
            raise BadInput(f"{self._run} is {manual.row.state}; resume() lets it go on")
        self._held &= {one.id for one in manual.measurements.values() if not one.now.closed}
        if self._open_at_once(store, manual, len(self._held) + number, only_more=True):
            advance(store)
            manual = ManualRun(store, self._run)
        fresh = [one for one in manual.open if one.id not in self._held][:number]
        if not fresh and manual.row.state != State.FINISHED:
            held = f"{count(len(self._held), 'trial')} that ask() gave must be told first, such as "
            cause = held + min(self._held) if self._held else manual.row.reason
            log.warning("%s has nothing more to ask for now: %s", self._run, cause)
        self._held |= {one.id for one in fresh}
        return [Trial(one.id, deepcopy(dict(one.now.option.params))) for one in fresh]

    def tell(
        self, store: Ledger, trial: object, value: object, status: object, correct: bool, advance: Advance
    ) -> None:
        manual = ManualRun(store, self._run)
        row = _identified(manual, trial) | _result(manual, value, status)
        try:
            told = tell(store, self._run, [row], correct=correct, name="tell")
        except BadInput as error:
            raise BadInput(_for_python(str(error))) from None
        for notice in told.notices:
            log.warning("%s", _for_python(notice))
        if told.run != self._run:
            return log.warning("open %s to go on with the study", told.run)
        self._held.discard(row.get(ID, ""))
        if self._parallel is not None:
            self._open_at_once(store, manual, max(len(self._held), self._parallel))
        return advance(store)

    def _open_at_once(self, store: Ledger, manual: ManualRun, rows: int, only_more: bool = False) -> bool:
        config = manual.row.config
        now = config.get("parallel")
        if now is None or rows == now or (only_more and rows < now) or manual.row.state == State.FINISHED:
            return False
        self._parallel = self._parallel or now
        return store.ask(self._run, "resume", {"controls": {**config, "parallel": min(rows, MAX_PARALLEL)}})


def _for_python(message: str) -> str:
    """The lab's messages speak of a sheet and of the command line."""
    message = re.sub(r"^tell: row 1: (?=(is|has|was) )", "tell: the result ", message)
    return message.replace("tell: row 1: ", "tell: ").replace("`tell --correct`", "correct=True")


def _identified(manual: ManualRun, trial: object) -> Json:
    if isinstance(trial, Trial | str):
        return {ID: trial if isinstance(trial, str) else trial.id}
    if not isinstance(trial, Mapping):
        raise BadInput(f"tell takes a trial from ask(), its id, or a dict of parameters, not {trial!r:.60}")
    headings = {ID: ID, **manual.columns.params}
    for name in (name for name in trial if name not in headings):
        raise BadInput(f'tell: "{name}" is not a parameter{suggestion(str(name), manual.columns.params)}')
    return {
        headings[name]: value.tolist() if hasattr(value, "tolist") else value for name, value in trial.items()
    }


def _result(manual: ManualRun, value: object, status: object) -> Json:
    """The cells of a result. As from a function, a value that is not a finite number is a failure."""
    metrics = manual.plan.as_written(list(manual.columns.metrics))
    values = _named(plain(value, metrics), metrics, first := manual.plan.metrics[0].name)
    notes = None if values.get(NOTES) is None else str(values[NOTES])
    text = status.name if isinstance(status, Enum) else "ok" if status is None else str(status)
    if text.lower() == SKIPPED:
        return {STATUS: SKIPPED, NOTES: notes}
    if (mark := mark_of(text)) is None or mark == "unmeasured":
        raise BadInput(f'tell: the status is "{text:.60}"; give ok, failed, timeout, pruned or skipped')
    if mark != "ok":
        return {
            STATUS: Outcome(mark, notes=notes, reason=None if mark == "pruned" else "as told"),
            NOTES: notes,
        }
    known = [name for name in metrics if values.get(name) is not None]
    if not known:
        hint = suggestion(first, values) if isinstance(value, Mapping) else ""
        raise BadInput(f'tell needs a value for "{first}", or a status such as "failed"{hint}')
    outcome = Outcome.measured(values, known, notes)
    if outcome.status == "ok":
        cells = {manual.columns.metrics[name]: number for name, number in outcome.metrics.items()}
        return cells | {NOTES: notes}
    if not any(isinstance(values[name], float) and not math.isfinite(values[name]) for name in known):
        raise BadInput(f"tell: {outcome.reason}")
    return {STATUS: outcome, NOTES: notes}


def _named(value: object, metrics: list[str], first: str) -> Json:
    """A single number is the first objective's, even if a limit is written before that."""
    if not isinstance(value, list):
        return value if isinstance(value, dict) else {first: value}
    if len(value) != len(metrics):
        raise BadInput(f"tell was given {count(len(value), 'value')} for {', '.join(metrics)}")
    return dict(zip(metrics, value, strict=True))
