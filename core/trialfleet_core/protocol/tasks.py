"""Tasks, the jobs that they share, and their results."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.plan import Binding, Plan, Record, Traits
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.study.prune import Prune
from trialfleet_core.study.spec import Metric

POOLS = ("forecast", "allocate", "evaluate")
_POOL_OF_ROLE = {
    "forecaster": "forecast",
    "proposer": "forecast",
    "allocator": "allocate",
    "evaluator": "evaluate",
}


class Job(Record):
    """What many tasks have in common: a plug-in, which of its methods to call, and what it may read."""

    role: str
    action: str
    plugin: Binding
    metrics: tuple[Metric, ...] = ()
    metric_names: tuple[str, ...] = ()
    """An evaluator gets only the metrics' names, so that changing a goal or limit repeats no evaluation."""
    written_order: tuple[str, ...] = ()
    prepared: Json = {}
    catalogue: str | None = None
    prune: Prune | None = None
    reduce: dict[str, str] = {}
    """The `reduce` of each metric that has one, for an evaluator."""
    check: "Job | None" = None
    """For a proposer that may have its tree scored: the evaluator's job, without sealed files."""

    @cached_property
    def payload(self) -> bytes:
        return self.encode()

    @cached_property
    def digest(self) -> str:
        return digest(self.payload)

    @cached_property
    def without_limits(self) -> "Job":
        """The job as keys and receipts name it. See `Binding.identity`."""
        if self.plugin.identity is None:
            return self
        plugin = self.plugin.model_copy(update={"settings": {}, "traits": Traits(), "limits": {}})
        return self._with(plugin, self.check and self.check.without_limits)

    def with_limits_of(self, plan: Plan) -> "Job":
        """The inverse of `without_limits`."""
        for _, plugin in plan.plugins if self.plugin.identity else ():
            if plugin.identity == self.plugin.identity:
                plugin = plugin.model_copy(update={"sealed": self.plugin.sealed})
                return self._with(plugin, self.check and self.check.with_limits_of(plan))
        return self

    def _with(self, plugin: Binding, check: "Job | None") -> "Job":
        """`model_copy` would also copy the cached digest."""
        fields = {name: getattr(self, name) for name in Job.model_fields}
        return Job(**fields | {"plugin": plugin, "check": check})

    def accepts(self, result: "Result") -> bool:
        """Whether another run's result holds here: it does not if a limit that has changed cut it short."""
        reached = result.value.get("limits", {}) if self.plugin.limits else {}
        return all(self.plugin.limits.get(key) == limit for key, limit in reached.items())

    @cached_property
    def needs(self) -> frozenset[str]:
        sealed = (file["digest"] for file in self.plugin.sealed.values())
        own = (*self.plugin.needs, *sealed, *([self.catalogue] if self.catalogue else []))
        return frozenset((*own, *(self.check.needs if self.check else ())))

    @cached_property
    def pool(self) -> str | None:
        """The pool that does its tasks, or `None` if a person does."""
        return None if self.plugin.traits.manual else _POOL_OF_ROLE[self.role]


HOLD = Job.model_validate(
    {
        "role": "person",
        "action": "hold",
        "plugin": {"kind": "hold", "version": "1", "traits": {"manual": True}},
    }
)
"""A task of this job keeps its lane waiting, for `args["reason"]`, until a person answers it.
If `args["until"]` is "resumed", resuming the paused run is the answer."""


@dataclass(frozen=True, slots=True)
class Position:
    """Where in a run a task stands. The plug-in never sees it."""

    phase: str
    replicate: int | None = None
    round: int | None = None
    arm: str | None = None
    """The arm that pays for the task, which is `None` if arms share it."""

    def label(self, *more: object) -> list[Any]:
        """The usual label of a task at this position. `more` tells several such tasks apart."""
        return [self.phase, self.replicate, self.round, self.arm, *more]

    @classmethod
    def recorded(cls, receipt: Receipt, label: list[Any]) -> Self:
        """The position of a task that `receipt` binds."""
        has_arm = receipt.replicate is not None and len(label) > 3
        return cls(label[0], receipt.replicate, receipt.round, label[3] if has_arm else None)


def task_key(job: str, label: list[Any], args: Json) -> str:
    return digest(encode([job, label, args]))


@dataclass(slots=True, eq=False)
class Task:
    """A unit of work. The plug-in sees only `args`."""

    job: Job
    position: Position
    label: list[Any]
    """It starts with the phase, and is part of the key: equal tasks share a result only if their labels
    are equal too."""
    args: Json
    needs: tuple[str, ...] = ()
    """Blobs that it may read beyond those of its job."""
    payloads: Mapping[str, bytes] = field(default_factory=dict)
    """Those of its `needs` that are new, by digest, and that the ledger must store."""
    derived: Mapping[str, bytes] = field(default_factory=dict)
    """Those of its `needs` that the ledger does not store, because rebuilding the run gives them again."""
    listing: bytes = field(init=False, repr=False)
    """Its entry in a receipt's input, as JSON. The key is the digest of this."""
    key: str = field(init=False)

    def __post_init__(self) -> None:
        self.listing = encode([self.job.without_limits.digest, self.label, self.args])
        self.key = digest(self.listing)

    @property
    def phase(self) -> str:
        return self.position.phase

    @property
    def arm(self) -> str | None:
        return self.position.arm


@dataclass(frozen=True, slots=True)
class Result:
    """What a task gave. `value["blobs"]`, if present, names further payloads, such as a program's output."""

    key: str
    body: bytes
    digest: str
    attempt: int | None = None
    source: str | None = None
    """The run that made it, if it was reused."""
    second_look: bool = False
    """Whether it was reused from a run that gave a verdict, which makes this run's verdict exploratory."""

    @classmethod
    def of(cls, key: str, body: bytes, attempt: int | None = None) -> Self:
        return cls(key, body, digest(body), attempt)

    @property
    def value(self) -> Json:
        value: Json = json.loads(self.body.decode())
        return value

    @property
    def bound(self) -> list[Any]:
        """The entry for this result in its phase's output payload."""
        return [self.digest, self.attempt, self.source, self.second_look]
