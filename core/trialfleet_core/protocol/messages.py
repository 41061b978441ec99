"""The messages that a coordinator and a worker exchange.

Messages of an earlier release may be waiting in Redis during an upgrade, so a field never changes its name in
JSON, and a new field needs a default. Unknown fields are ignored.

Pydantic converts and checks the values. The `json` module writes and reads the text, because pydantic's own
parser refuses the lone surrogates that a model's reply or a file's name can hold.
"""

import json
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer, SkipValidation, TypeAdapter

from trialfleet_core.digests import Json
from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.usage import Usage

_to_text = json.JSONEncoder(
    separators=(",", ":"), default=str, check_circular=False
).encode  # `str` is for amounts of money

FAILED_PREFIX = "failed: "
"""How the result of a Celery task begins if anything in its attempt failed."""


class TaskMessage(NamedTuple):
    """What a worker is told about one task. In JSON it is an array, so a new field goes at the end."""

    key: str
    args: SkipValidation[Json]
    needs: tuple[str, ...]
    """The digests of the blobs that it may read, besides those of its job."""
    invalid: int = 0
    """How many earlier attempts at it gave an invalid reply, or had their program killed."""
    earlier: str | None = None
    """The digest of the model calls that its last failed attempt recorded."""
    steering: tuple[str, ...] = ()
    """For a proposal, the user's steering messages so far."""
    allowance: Json | None = None
    """What it may spend on models, if less than its worst case was reserved."""


OUTPUT = "output"
"""The name of the live records that hold a running program's newest lines, as "stream" and "text"."""
SPENT = "spent"
"""The name of the live records that hold the most that an attempt has spent so far."""


class LiveRecord(NamedTuple):
    """A small fact that a task reports while it runs, such as a step. In JSON it is an array."""

    task: int
    """The position of its task in the attempt."""
    name: str
    body: Json


_without_unknown_fields = BeforeValidator(lambda values: values[: len(TaskMessage._fields)])


@dataclass(frozen=True)
class AttemptMessage:
    """Asks for one attempt at one task, or at a batch of cheap ones.

    It may be lost or delivered twice, so a worker must claim the attempt in the broker before running it.
    """

    ledger: str
    run: str
    attempt: int
    job: str
    phase: str
    arm: str | None
    lease_seconds: float
    tasks: Annotated[list[Annotated[TaskMessage, _without_unknown_fields]], Field(alias="items")]
    parents: list[str] = field(default_factory=list)
    """For each task, the id of its phase's span. It is empty unless the coordinator sends traces."""
    secrets: dict[str, bool] = field(default_factory=dict)
    """The names of the variables whose values must not be recorded, and whether programs are denied them."""
    live: bool = False
    """Whether the coordinator reads updates, which one of the first release does not."""
    store: str | None = None
    """The address of the artifact store, if the job's plug-in stores files."""
    trace: str | None = None
    """The id of the trace that the run is part of, if its user gave one."""

    @property
    def scope(self) -> str:
        return scope_of(self.ledger, self.run)

    @property
    def id(self) -> str:
        return message_id(self.ledger, self.run, self.attempt)

    def encode(self) -> str:
        fields = _ATTEMPT.dump_python(self, by_alias=True, exclude={"tasks"})
        # Unless it uses a later field, a task has only those that a worker of the first release knows.
        tasks = [task if task[5] or task[6] is not None else task[:5] for task in self.tasks]
        return _to_text(fields | {"items": tasks})

    @staticmethod
    def decode(text: str) -> "AttemptMessage":
        return _ATTEMPT.validate_python(json.loads(text))


def scope_of(ledger: str, run: str) -> str:
    """The prefix of a run's keys in the broker. It names the ledger, so that ledgers can share a broker."""
    return f"{ledger}:{run}"


def message_id(ledger: str, run: str, attempt: int) -> str:
    return f"{run}.{attempt}.{ledger[:8]}"


def run_of(message_id: str) -> str:
    return message_id.rsplit(".", 2)[0]


@dataclass(frozen=True)
class TaskError:
    """Why one task of an attempt gave no result."""

    key: str
    kind: FaultKind
    message: str
    retry_seconds: float = 0
    blobs: dict[str, str] = field(default_factory=dict)
    """The digests of what the task recorded before it failed, by name."""

    def to_json(self) -> Json:
        return dict(vars(self))

    @staticmethod
    def from_json(data: Json) -> "TaskError":
        return _TASK_ERROR.validate_python(data)


@dataclass
class Report:
    """Everything that an attempt gave. The worker encodes each result, and the ledger stores those bytes."""

    attempt: int
    host: str
    started: float
    ended: float = 0
    results: dict[str, str] = field(default_factory=dict)
    task_errors: Annotated[list[TaskError], Field(alias="setbacks")] = field(default_factory=list)
    spent: Annotated[Usage, PlainSerializer(Usage.to_json)] = field(default_factory=Usage)
    models: dict[str, list[str]] = field(default_factory=dict)
    """For each model that was asked for, the names that its server reported."""
    blobs: Annotated[dict[str, bytes], Field(exclude=True)] = field(default_factory=dict)

    def encode(self) -> dict[str, bytes]:
        """The fields of a stream entry: the report itself, and each blob under its digest."""
        return {"report": _to_text(_REPORT.dump_python(self, by_alias=True)).encode(), **self.blobs}

    @staticmethod
    def decode(fields: dict[str, bytes]) -> "Report":
        blobs = {name: data for name, data in fields.items() if name != "report"}
        return _REPORT.validate_python(json.loads(fields["report"]) | {"blobs": blobs})


@dataclass(frozen=True)
class Update:
    """Live records of a running attempt. It travels in the stream of reports, and may be lost or repeated."""

    attempt: int
    first: int
    """How many records the attempt made before these."""
    records: list[LiveRecord]

    def encode(self) -> dict[str, bytes]:
        return {"update": _to_text(vars(self)).encode()}

    @staticmethod
    def decode(fields: dict[str, bytes]) -> "Update":
        data = json.loads(fields["update"])
        return Update(data["attempt"], data["first"], [LiveRecord(*one[:3]) for one in data["records"]])


class Answer(NamedTuple):
    """What the coordinator tells a running attempt."""

    records: int
    """It has acted on so many of the attempt's live records."""
    pruned: bool
    messages: tuple[Json, ...] = ()
    """For an agent: every steering message, and the answers to its open questions."""


_ATTEMPT, _TASK_ERROR, _REPORT = TypeAdapter(AttemptMessage), TypeAdapter(TaskError), TypeAdapter(Report)
