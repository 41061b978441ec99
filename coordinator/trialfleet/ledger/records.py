"""The ledger's rows as Python values."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple, Self

from trialfleet_core.digests import Json
from trialfleet_core.protocol.messages import TaskError
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Result
from trialfleet_core.protocol.usage import Usage


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    FAILED = "failed"


ACTIVE = (State.QUEUED, State.RUNNING)
ENDED = (State.FINISHED, State.CANCELLED, State.FAILED)
IMPORTED = "it was imported from a bundle; to continue it, run its study file"
_ROW_BYTES = 400
"""About what a row of digests and numbers takes, with its index."""
TOLD = ("tell", "sheet")
"""The kinds of request with a person's measurements: results by task key, or an async run's changed rows."""


@dataclass(frozen=True)
class RunRow:
    id: str
    name: str
    plan: str
    config: Json
    state: str
    reason: str | None
    waiting: str | None
    created_at: float
    epoch: int
    head: str
    writes: int
    owner: str | None
    lease_domain: str | None
    held_until: float
    retries_reset_after: int
    seconds: float
    evaluations: int
    planned: int
    tested: bool
    last_run_at: float | None = None
    """When it was last submitted, run or resumed. `None` if only a release before format 0002 did so."""
    progress: Json | None = None
    bytes: int | None = None
    ledger_error: str | None = None
    """Not a column: why no coordinator can write to the ledger, if the reader has found a reason."""

    @property
    def unattended(self) -> bool:
        """Whether the run is active, but has no owner or one that has stopped renewing its lease."""
        return self.state in ACTIVE and (self.owner is None or self.held_until < time.time())

    @property
    def held_up(self) -> str | None:
        """Why an active run is making no progress, if there is a known cause."""
        if self.state not in ACTIVE:
            return None
        if self.ledger_error:
            return self.ledger_error
        if self.owner is None:
            return "no coordinator has taken it yet"
        if self.held_until < time.time():
            return f"its coordinator, {self.owner}, has gone silent, and no other has taken over"
        return self.waiting


class AttemptState(StrEnum):
    """How an attempt ended."""

    OPEN = "open"
    REPORTED = "reported"
    WITHDRAWN = "withdrawn"  # no worker ever claimed it
    LOST = "lost"  # its worker or the broker stopped responding; it may have run, and may still report


@dataclass
class Attempt:
    number: int
    phase: str
    arm: str | None
    queue: str
    tasks: list[str]
    epoch: int
    after_seq: int
    sent_at: float
    reserved: Usage
    state: AttemptState = AttemptState.OPEN
    spent: Usage | None = None
    host: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    task_errors: list[TaskError] = field(default_factory=list)
    models: dict[str, list[str]] = field(default_factory=dict)
    spent_so_far: Usage | None = field(default=None, compare=False)
    """What its live records say, if it records each call before making it. It is not stored here."""

    @property
    def cost(self) -> Usage:
        """What counts against the budget. Unknown usage keeps its whole reservation."""
        return self.reserved if self.spent is None else self.spent

    def ending(self) -> Json:
        """The columns that are updated when the attempt ends."""
        return {
            "state": self.state.value,
            "reserved": self.reserved.to_json(),
            "spent": self.spent and self.spent.to_json(),
            "host": self.host,
            "started_at": self.started_at,
            "ended_at": self.ended_at,
            "setbacks": [task_error.to_json() for task_error in self.task_errors],
            "models": self.models,
        }

    def to_row(self) -> Json:
        """The attempt as it is stored in the ledger and in a bundle."""
        sent = ("number", "phase", "arm", "queue", "tasks", "epoch", "after_seq", "sent_at")
        return {name: getattr(self, name) for name in sent} | self.ending()

    @classmethod
    def from_row(cls, row: Json) -> Self:
        parsed: Json = {
            "reserved": Usage.from_json(row["reserved"]),
            "state": AttemptState(row["state"]),
            "spent": None if row["spent"] is None else Usage.from_json(row["spent"]),
            "task_errors": [TaskError.from_json(task_error) for task_error in row["setbacks"]],
        }
        return cls(**{name: value for name, value in row.items() if name != "setbacks"} | parsed)


def read_attempts(rows: Iterable[Sequence[Any]]) -> list[Attempt]:
    """Attempts from rows of their table, without the run, whose JSON columns are still text.

    A long run has tens of thousands, nearly all with the same usage and no errors, so those are not parsed
    again each time.
    """

    @cache
    def usage(text: str | None) -> Any:
        data = json.loads(text or "null")
        return None if data is None else Usage.from_json(data)

    return [
        Attempt(
            *(number, phase, arm, queue, json.loads(tasks), epoch, after_seq, sent_at),
            *(usage(reserved), AttemptState(state), usage(spent), host, started_at, ended_at),
            [] if errors == "[]" else [TaskError.from_json(error) for error in json.loads(errors)],
            {} if models == "{}" else json.loads(models),
        )
        for (
            number, phase, arm, queue, tasks, epoch, after_seq, sent_at,
            reserved, state, spent, host, started_at, ended_at, errors, models,
        ) in rows
    ]  # fmt: skip


@dataclass(frozen=True)
class Request:
    """A message in a run's inbox, for the coordinator that owns the run.

    Its kind is "cancel", "resume", "steer", "answer", or one of `TOLD`.
    """

    id: int
    kind: str
    body: Json


class LiveRow(NamedTuple):
    """Something that an attempt reported while it ran.

    A user's steering message or answer is kept as one too, with attempt 0 and the id of its request.
    """

    attempt: int
    number: int
    """How many records the attempt made before it."""
    key: str
    name: str
    body: Json
    id: int = 0
    """Given by the ledger. Within a run, a later row has a higher one."""


@dataclass
class LedgerWrite:
    """Everything that one fenced write records."""

    payloads: dict[str, bytes] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    opened: list[Attempt] = field(default_factory=list)
    closed: list[Attempt] = field(default_factory=list)
    live: list[LiveRow] = field(default_factory=list)
    live_ended: list[str] = field(default_factory=list)
    """The keys of the tasks whose steps and output are to be deleted from the live records."""
    applied: list[int] = field(default_factory=list)
    """The ids of the requests to delete from the inbox."""
    run: dict[str, Any] = field(default_factory=dict)
    """New values for columns of the run's own row."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def size(self) -> int:
        """About how many bytes it adds to the ledger for good."""
        rows = len(self.payloads) + len(self.results) + len(self.receipts) + len(self.opened)
        bodies = sum(map(len, self.payloads.values())) + sum(len(result.body) for result in self.results)
        return rows * _ROW_BYTES + bodies
