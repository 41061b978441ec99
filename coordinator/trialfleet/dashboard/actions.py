"""What the dashboard can ask of a run. Each request goes through the run's inbox, as from the CLI."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trialfleet.dashboard.runs import Runs
from trialfleet.fleet.services import Service
from trialfleet.lab import telling
from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.results.history import History
from trialfleet.scheduler import running, steering
from trialfleet.scheduler.killed import count_acceptable
from trialfleet.scheduler.reviews import settle
from trialfleet.scheduler.run_loop import STOP_SECONDS
from trialfleet_core.errors import BadInput


@dataclass(frozen=True)
class Form:
    fields: Mapping[str, str]
    file: tuple[str, bytes] | None = None
    """The name and contents of an uploaded file."""


@dataclass(frozen=True)
class Answer:
    run: str
    sentences: list[str] = field(default_factory=list)
    refused: bool = False


def _cancel(runs: Runs, row: RunRow, form: Form) -> Answer:
    row = running.cancel(runs.ledger(), runs.settings(), row.id)
    return Answer(row.id, [f"{row.id} is {row.state}. Its finished results are kept."])


def _resume(runs: Runs, row: RunRow, form: Form) -> Answer:
    request = {"accept_failed": True} if form.fields.get("accept_failed") else {}
    if request:
        count_acceptable(runs.ledger(), row)
    asked = running.resume(runs.ledger(), row, request)
    return Answer(row.id, ["Resumed." if asked else f"{row.id} is already finished."])


def _finish(runs: Runs, row: RunRow, form: Form) -> Answer:
    if not running.finish(runs.ledger(), row):
        return Answer(row.id, [f"{row.id} is already finished."])
    return Answer(row.id, ["Asked to finish. It picks no more, and concludes once running evaluations end."])


def _approve(runs: Runs, row: RunRow, form: Form) -> Answer:
    if (candidate := form.fields.get("candidate")) is None:
        raise BadInput("choose a candidate, or choose to decline them all")
    settle(runs.ledger(), History(runs.ledger(), row), candidate or None)
    return Answer(row.id, [f"Approved {candidate}." if candidate else "Declined every candidate."])


def _steer(runs: Runs, row: RunRow, form: Form) -> Answer:
    queued = steering.steer(runs.ledger(), row, form.fields.get("text", ""), bool(form.fields.get("now")))
    return Answer(row.id, [f"Message {queued['number']} is queued."])


def _answer(runs: Runs, row: RunRow, form: Form) -> Answer:
    steering.answer(runs.ledger(), row, form.fields.get("question", ""), form.fields.get("text", ""))
    return Answer(row.id, ["The answer is recorded."])


def _tell(runs: Runs, row: RunRow, form: Form) -> Answer:
    if form.file is None:
        raise BadInput("choose the sheet to upload")
    name, sheet = form.file
    reading = {key: form.fields.get(key) or None for key in ("encoding", "separator", "decimal")}
    told = telling.tell(
        runs.ledger(),
        row.id,
        sheet,
        name=name,
        correct=bool(form.fields.get("correct")),
        sheet_name=form.fields.get("sheet") or None,
        **reading,
    )
    return Answer(told.run, [told.summary, *(f"Note: {notice}" for notice in told.notices)])


ACTIONS: dict[str, Callable[[Runs, RunRow, Form], Answer]] = {
    "cancel": _cancel,
    "resume": _resume,
    "finish": _finish,
    "approve": _approve,
    "steer": _steer,
    "answer": _answer,
    "tell": _tell,
}


class Actions:
    def __init__(self, runs: Runs, say: Callable[[str], None]) -> None:
        self._runs, self._say = runs, say
        self._lock = threading.Lock()
        self._drivers: list[Service] = []

    def do(self, action: str, row: RunRow, form: Form) -> Answer:
        try:
            answer = ACTIONS[action](self._runs, row, form)
        except BadInput as error:
            return Answer(row.id, [str(error)], refused=True)
        row = self._runs.row(answer.run)
        if row.state in ACTIVE and row.unattended and running.continues_here(row, self._runs.settings()):
            self._drive(row.id)
        return answer

    def _drive(self, run: str) -> None:
        """No fleet would take an embedded run, so it continues here, as it would after the same command."""
        settings = self._runs.settings()
        env = {"TRIALFLEET_LEDGER": settings.ledger, "TRIALFLEET_LEASE_SECONDS": str(settings.lease_seconds)}
        command = [sys.executable, "-P", "-m", "trialfleet.dashboard.driver", run]
        with self._lock:
            for ended in [one for one in self._drivers if not one.alive]:
                ended.kill()
                self._drivers.remove(ended)
            self._say(f"Continuing {run} here, since it has no fleet. Stopping the dashboard pauses it.")
            self._drivers.append(Service(run, command, os.environ | env, self._relay))

    def _relay(self, run: str, line: str) -> None:
        self._say(f"{run} | {line}")

    def close(self) -> None:
        """Pause the runs that continue here."""
        with self._lock:
            deadline = time.monotonic() + 2 * STOP_SECONDS
            for driver in self._drivers:
                driver.terminate()
            while any(driver.alive for driver in self._drivers) and time.monotonic() < deadline:
                time.sleep(0.1)
            for driver in self._drivers:
                driver.kill()
