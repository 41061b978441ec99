"""The study: what to search, how to measure, and the design."""

import re
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from trialfleet_core.digests import Json
from trialfleet_core.errors import suggestion
from trialfleet_core.study.artifacts import ArtifactSettings
from trialfleet_core.study.evolve import Evolve
from trialfleet_core.study.prune import Prune
from trialfleet_core.study.sections import Names, Section

Evidence = Literal["true", "shuffled", "none"]
STANDARD_ARMS: dict[str, Evidence] = {"memory": "true", "placebo": "shuffled", "neutral": "none"}
MAX_METRICS = 32
MAX_ARMS = 32
MAX_EVALUATIONS = 10_000_000
MAX_PARALLEL = 10_000
DEFAULT_CONTROLS = 30
_ASYNC_KEYS = (
    "evaluations",
    "parallel",
    "first",
    "controls",
    "stop_at",
    "patience",
    "minutes",
    "repeats",
    "failures",
)
# Each with what the async design has in its place.
_ROUNDS_KEYS = {
    "rounds": "set evaluations, the number in all",
    "batch": "set parallel, the most evaluations at once",
    "arms": "set controls, the most evaluations for the placebo and neutral arms, which may be 0",
    "replicates": "one search gives the verdict; set controls, the most evaluations spent on it",
    "reuse": "no option is measured twice; set repeats to measure those in [memory] again",
}
NAME = re.compile(r"\w[\w.-]{0,63}")


class Metric(Section):
    """A number that an evaluation gives, which values are better, and its limits.

    With a `goal` or a `target` it is an objective. Otherwise it is only a limit, or only recorded.
    """

    name: str
    goal: Literal["min", "max"] | None = None
    target: float | None = None
    at_most: float | None = None
    at_least: float | None = None
    reduce: Literal["last", "min", "max"] | None = None
    """Which of the values at an evaluation's steps, or of its pattern's matches, is its result."""

    @model_validator(mode="after")
    def _satisfiable(self) -> Self:
        if self.at_most is not None and self.at_least is not None and self.at_least > self.at_most:
            raise ValueError("has at_least above at_most, so no option could meet its limits")
        if self.goal and self.target is not None:
            raise ValueError("has both goal and target; keep the one that says which values are better")
        return self

    @property
    def is_objective(self) -> bool:
        return self.goal is not None or self.target is not None

    @property
    def has_limit(self) -> bool:
        return self.at_most is not None or self.at_least is not None

    @property
    def sign(self) -> int:
        """Multiply a `quantity` by this and more is better."""
        if self.is_objective:
            return 1 if self.goal == "max" else -1
        return 1 if self.at_most is None else -1

    def quantity(self, value: float) -> float:
        """What is minimised or maximised: the value itself, or its distance from the target."""
        if self.target is None:
            return value
        # In decimal, so that 7.3 and 7.5 are equally far from 7.4.
        distance = abs(Decimal(repr(float(value))) - Decimal(repr(self.target)))
        return min(float(distance), sys.float_info.max)

    def score(self, value: float) -> float:
        """A number by which values compare, where more is better."""
        return self.sign * self.quantity(value)

    @property
    def label(self) -> str:
        """The name of its `quantity`."""
        return self.name if self.target is None else f"distance of {self.name} from {self.target:.12g}"

    @property
    def aim(self) -> str:
        """Its part in the search, in a few words."""
        if self.target is not None:
            return f"nearest to {self.target:.12g}"
        return self.goal or ("only a limit" if self.has_limit else "only recorded")

    def allows(self, value: float | None) -> bool:
        """An unknown value is not known to meet a limit."""
        if value is None:
            return not self.has_limit
        return (self.at_most is None or value <= self.at_most) and (
            self.at_least is None or value >= self.at_least
        )


def objectives(metrics: Iterable[Metric]) -> tuple[Metric, ...]:
    return tuple(metric for metric in metrics if metric.is_objective)


def guiding(metrics: Iterable[Metric]) -> tuple[Metric, ...]:
    """The metrics that forecasters and allocators see: all but those that are only recorded."""
    return tuple(metric for metric in metrics if metric.is_objective or metric.has_limit)


class TableFile(Section):
    """A table on disk, with the keys that settle what the file itself leaves ambiguous."""

    file: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    header_row: Annotated[int, Field(ge=1)] | None = None


class Options(TableFile):
    """The search space: the rows of a file, or a grid of lists and ranges."""

    ignore: Names = ()
    grid: Json | None = None
    exclude: tuple[Json, ...] = ()
    constraints: Names = ()
    same_in_batch: Names = ()
    text: Names = ()
    descriptors: Json = {}
    baseline: Json | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.file is None) == (self.grid is None):
            raise ValueError('needs either "file" or "grid", and not both')
        return self


class Confirm(Section):
    """How many finalists are measured again, and how often."""

    top: int = Field(5, ge=1, le=100)
    repeats: int = Field(5, ge=2, le=1000)


class DesignSpec(Section):
    """The keys of `[design]`. `kind` decides which of them a study may have."""

    kind: Literal["rounds", "async"] = "rounds"
    sample: int = Field(10, ge=0, le=100_000)
    batch: int = Field(5, ge=1, le=100_000)
    rounds: int = Field(8, ge=0, le=100_000)
    replicates: int = Field(1, ge=1, le=10_000)
    arms: Names | None = None
    reuse: Literal["per-arm", "per-replicate", "per-run"] = "per-arm"
    notes: bool = False
    candidates: int = Field(2000, ge=1, le=1_000_000)
    confirm: Confirm | None = None
    proposals: int | None = Field(None, ge=1, le=10_000)
    plateau: int | None = Field(None, ge=1)
    retests: int = Field(12, ge=0, le=1000)
    first_stage: int | None = Field(None, ge=1, le=10_000)
    evaluations: int | None = Field(None, ge=1, le=MAX_EVALUATIONS)
    parallel: int | None = Field(None, ge=1, le=MAX_PARALLEL)
    first: tuple[Json, ...] = Field((), max_length=10_000)
    controls: int | None = Field(None, ge=0, le=10_000)
    stop_at: float | None = None
    patience: int | None = Field(None, ge=1)
    minutes: float | None = Field(None, gt=0)
    repeats: bool = False
    failures: int = Field(10, ge=1)

    @field_validator("retests")
    @classmethod
    def _none_or_several(cls, retests: int) -> int:
        if retests == 1:
            raise ValueError("is 1, but should be at least 2, or 0 for an evaluator that is deterministic")
        return retests

    @model_validator(mode="after")
    def _keys_of_its_kind(self) -> Self:
        given = self.model_fields_set
        if self.kind == "async":
            for key in (key for key in _ROUNDS_KEYS if key in given):
                raise ValueError(
                    f'{key} belongs to the rounds design, not to kind = "async"; {_ROUNDS_KEYS[key]}'
                )
        elif stray := [key for key in _ASYNC_KEYS if key in given]:
            raise ValueError(f'{stray[0]} needs kind = "async"')
        elif self.sample < 1:
            raise ValueError('sample is 0, but should be at least 1 unless kind = "async"')
        return self

    @property
    def control_budget(self) -> int:
        """The most evaluations that the async design spends on control picks."""
        if self.controls is not None:
            return self.controls
        return DEFAULT_CONTROLS if self.evaluations is None or self.evaluations >= 2 * DEFAULT_CONTROLS else 0


class Arm(Section):
    """A further arm: what it is shown, and its own forecaster if it has one."""

    evidence: Evidence = "true"
    forecaster: Json | None = None

    @field_validator("evidence", mode="before")
    @classmethod
    def _unquoted(cls, value: object) -> object:
        return "true" if value is True else value


class Budget(Section):
    """Hard limits on what a run may spend. They are not part of its id, so they can be raised."""

    usd: Annotated[Decimal, Field(ge=0)] | None = None
    tokens: Annotated[int, Field(ge=0)] | None = None
    model_calls: Annotated[int, Field(ge=0)] | None = None
    evaluations: Annotated[int, Field(ge=0)] | None = None
    minutes: Annotated[float, Field(ge=0)] | None = None


class EarlierResults(TableFile):
    """Earlier results that enter the evidence: a table, an Optuna study, or runs in the same ledger."""

    runs: Names = ()
    storage: str | None = None
    study_name: str | None = None

    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if self.file is None and self.storage is None and not self.runs:
            raise ValueError('needs "file" or "runs", or the "storage" of an Optuna study')
        if self.study_name is not None and self.storage is None:
            raise ValueError('study_name needs "storage", the address of Optuna\'s database')
        if "://" in (self.file or ""):
            raise ValueError(
                'file is an address; if it is that of an Optuna database, name the key "storage"'
            )
        return self


class StudySpec(Section):
    """A whole study file. Plug-in tables stay raw here; each plug-in validates its own."""

    name: str
    seed: int = 1
    options: Options = Options.model_construct()
    evolve: Evolve | None = None
    proposer: Json | None = None
    metrics: dict[str, Metric] = Field(min_length=1, max_length=MAX_METRICS)
    design: DesignSpec = DesignSpec()
    forecaster: Json = {}
    allocator: Json = {}
    evaluator: Json
    scorer: Json | None = None
    arms: dict[str, Arm] = Field({}, max_length=MAX_ARMS)
    memory: EarlierResults | None = None
    budget: Budget = Budget()
    gateway: Json | None = None
    prune: Prune | None = None
    artifacts: ArtifactSettings = ArtifactSettings()

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        if not NAME.fullmatch(name):
            raise ValueError(f'"{name:.80}" must be 1 to 64 letters, digits, "_", "-" or "."')
        return name

    @field_validator("metrics", mode="before")
    @classmethod
    def _named_metrics(cls, metrics: Any) -> Any:
        if not isinstance(metrics, Mapping):
            return metrics
        return {
            name: {**(value if isinstance(value, Mapping) else {"goal": value}), "name": name}
            for name, value in metrics.items()
        }

    _written_order: tuple[str, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _objectives_first(self) -> Self:
        """Objectives, then limits, then the rest. All code relies on the first being an objective."""
        metrics, written = list(self.metrics.values()), tuple(self.metrics)
        if not objectives(metrics):
            raise ValueError('has no objective in [metrics]; set one to "min", "max" or { target = ... }')
        self.metrics.clear()
        self.metrics.update({one.name: one for one in (*objectives(metrics), *guiding(metrics), *metrics)})
        if written != tuple(self.metrics):
            self._written_order = written
        return self

    @property
    def written_order(self) -> tuple[str, ...]:
        """The metrics' names as the user ordered them, if that is not the order of `metrics`."""
        return self._written_order

    @model_validator(mode="after")
    def _listed_or_proposed(self) -> Self:
        given, design = self.model_fields_set, self.design
        if self.evolve is None:
            if "options" not in given:
                raise ValueError('needs the key "options", or [evolve] to improve a repository')
            keys = sorted(design.model_fields_set & {"proposals", "plateau", "retests", "first_stage"})
            if extra := [f"[design] {key}" for key in keys] + ["[proposer]"] * (self.proposer is not None):
                raise ValueError(f"has {extra[0]}, which needs [evolve]")
        elif self.proposer is None:
            raise ValueError("has [evolve], which needs [proposer]")
        elif "options" in given or design.reuse != "per-arm":
            raise ValueError("has [evolve], which cannot be used with [options] or [design] reuse")
        elif (design.proposals or design.batch) < design.batch:
            raise ValueError("has [design] proposals below batch")
        return self

    @model_validator(mode="after")
    def _tables_of_its_design(self) -> Self:
        if self.design.kind != "async":
            if "version" in self.evaluator:
                raise ValueError('has [evaluator] version, which needs [design] kind = "async"')
            if self.prune:
                raise ValueError('has [prune], which needs [design] kind = "async"')
        elif self.arms:
            raise ValueError(
                f"has [arms.{next(iter(self.arms))}], which belongs to the rounds design; with "
                'kind = "async", set [forecaster] for the search and [design] controls for its verdict'
            )
        return self

    @model_validator(mode="after")
    def _keys_for_a_repository(self) -> Self:
        if self.evolve and self.design.kind != "async":
            self.evolve.check_for_rounds(has_memory=self.memory is not None)
        elif self.evolve:
            memory_keys = self.memory.model_fields_set if self.memory else set()
            self.evolve.check_for_async(
                self.design.model_fields_set, memory_keys, self.metrics, bool(self.prune)
            )
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.arms:
            if name in STANDARD_ARMS or not NAME.fullmatch(name):
                raise ValueError(f"cannot define [arms.{name}]: give it a plain name that is not built in")
        if len({" ".join(name.split()).casefold() for name in self.metrics}) < len(self.metrics):
            raise ValueError("has two [metrics] whose names differ only in case or spaces")
        known = [*STANDARD_ARMS, *self.arms]
        for name in self.arm_names:
            if name not in known:
                raise ValueError(f'has no arm "{name}" for [design] arms{suggestion(name, known)}')
        if not self.arm_names or len(set(self.arm_names)) < len(self.arm_names):
            raise ValueError("must name at least one arm in [design] arms, and each only once")
        design = self.design
        size = design.replicates * (design.sample + design.rounds * design.batch * len(self.arm_names))
        if size > MAX_EVALUATIONS:
            raise ValueError(f"asks for {size:,} evaluations; the limit for one run is {MAX_EVALUATIONS:,}")
        return self

    @property
    def arm_names(self) -> tuple[str, ...]:
        """The arms in `design.arms`, by default the standard three, and then every further arm defined."""
        if self.design.kind == "async":
            return tuple(STANDARD_ARMS) if self.design.control_budget else ("memory",)
        listed = tuple(STANDARD_ARMS) if self.design.arms is None else self.design.arms
        return (*listed, *(name for name in self.arms if name not in listed))
