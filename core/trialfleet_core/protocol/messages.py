"""What travels between a coordinator and a worker."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from trialfleet_core.digests import Json
from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.usage import Usage


class Item(NamedTuple):
    """One task in an order."""

    key: str
    args: Json
    needs: tuple[str, ...]
    invalid: int = 0
    earlier: str | None = None


@dataclass(frozen=True)
class Order:
    """One attempt at one task, or at a batch of cheap ones. It is a hint: a worker must claim it first."""

    ledger: str
    run: str
    attempt: int
    job: str
    phase: str
    arm: str | None
    lease_seconds: float
    items: list[Item]
    parents: list[str] = field(default_factory=list)
    """For each item, the span of its phase. Empty unless the coordinator sends traces."""
    secrets: dict[str, bool] = field(default_factory=dict)

    @property
    def scope(self) -> str:
        return scope_of(self.ledger, self.run)

    @property
    def id(self) -> str:
        return message_id(self.ledger, self.run, self.attempt)

    def encode(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Self:
        data = json.loads(text)
        known = {name: data[name] for name in cls.__dataclass_fields__ if name in data}
        return cls(**{**known, "items": [Item(*item) for item in data["items"]]})


def scope_of(ledger: str, run: str) -> str:
    """What a run's keys in the broker are named by, so that ledgers can share a broker."""
    return f"{ledger}:{run}"


def message_id(ledger: str, run: str, attempt: int) -> str:
    return f"{run}.{attempt}.{ledger[:8]}"


@dataclass(frozen=True)
class TaskError:
    """A task in an attempt that gave no result."""

    key: str
    kind: FaultKind
    message: str
    retry_seconds: float = 0
    blobs: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> Json:
        return dict(vars(self))

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(**{**data, "kind": FaultKind(data["kind"])})


@dataclass
class Report:
    """Everything that an attempt gave. Results are encoded by the worker and stored as they are."""

    attempt: int
    host: str
    started: float
    ended: float = 0
    results: dict[str, str] = field(default_factory=dict)
    task_errors: list[TaskError] = field(default_factory=list)
    spent: Usage = field(default_factory=Usage)
    models: dict[str, list[str]] = field(default_factory=dict)
    """For each model that was asked for, the names that its server reported."""
    blobs: dict[str, bytes] = field(default_factory=dict)

    def encode(self) -> dict[str, bytes]:
        """The fields of a stream entry: the report itself, and each blob under its digest."""
        task_errors = [task_error.to_json() for task_error in self.task_errors]
        head = {**vars(self), "setbacks": task_errors, "spent": self.spent.to_json(), "blobs": None}
        del head["task_errors"]
        return {"report": json.dumps(head, separators=(",", ":")).encode(), **self.blobs}

    @classmethod
    def decode(cls, fields: dict[str, bytes]) -> Self:
        head = json.loads(fields["report"])
        head["task_errors"] = [TaskError.from_json(task_error) for task_error in head["setbacks"]]
        head["spent"] = Usage.from_json(head["spent"])
        head["blobs"] = {name: data for name, data in fields.items() if name != "report"}
        return cls(**{name: head[name] for name in cls.__dataclass_fields__ if name in head})
