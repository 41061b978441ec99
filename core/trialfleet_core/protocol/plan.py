"""The plan: a study with everything resolved that decides its results. It is a run's first payload."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.study.artifacts import ArtifactSettings
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.prune import Prune
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Budget, DesignSpec, Evidence, Metric
from trialfleet_core.versions import Rules, rules_of

Reserves = Literal["worst case", "what is left", "once it calls"]


class Record(BaseModel):
    """A stored value. Defaults are left out, so a key added in a later release changes no digest."""

    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True, by_alias=True)

    def encode(self) -> bytes:
        return encode(self.to_json())

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls.model_validate_json(payload)


class Traits(Record):
    """What a plug-in says about itself once it has seen the study. The protocol acts on these alone."""

    data: Json = {}
    """Anything that the plug-in wants on the worker, where it is `context.data`."""
    cheap: bool = False
    """A task takes well under a millisecond and calls no model, so many may travel in one message."""
    metered: bool = False
    """Tasks call models, so each attempt reserves the plug-in's `worst_case` first."""
    reserves: Reserves = "worst case"
    """An attempt may instead reserve "what is left" of the budget if that is less, or nothing until the
    plug-in is seen to use a model ("once it calls"). It must then keep within `context.allowance`."""
    prepares: bool = False
    """`prepare` runs on a worker once, at the start of the run."""
    manual: bool = False
    """No worker does its tasks: a person enters their results."""
    recorded: bool = False
    """Outcomes are looked up, not measured."""
    confined: bool = False
    """Its programs run in a sandbox that confines them."""
    reflects: bool = False
    """The forecaster draws cards from the evidence before it forecasts."""
    shortlist: int | None = None
    """The forecaster sees at most this many eligible options, drawn by seed."""
    chunk: int | None = None
    """One forecast task covers at most this many options."""
    stores_files: bool = False
    """Its tasks keep artifacts or checkpoints, through `context.storage`."""
    checks: int = 0
    """How many times one proposal may have a tree scored, through `context.check`."""


class Binding(Record):
    """A plug-in, its settings, and the blobs that its tasks may read."""

    kind: str
    version: str
    settings: Json = {}
    traits: Traits = Traits()
    needs: tuple[str, ...] = ()
    sealed: Manifest = {}
    identity: str | None = None
    """The digest of its settings and traits without `limits`. If set, tasks' keys depend on it instead."""
    limits: Json = {}
    """Its timeouts and caps, by key. One that has its default is null."""


class ArmPlan(Record):
    name: str
    evidence: Evidence
    forecaster: Binding


class EvolvePlan(Record):
    commit: str
    tree: str
    """The digest of the starting tree's manifest, which has no sealed file."""
    proposer: Binding
    parents: str = "best"
    features: tuple[str, ...] = ()
    cells: int = 10


class Inheritance(Record):
    """What an async run takes over from the run before it."""

    after: str
    """The id of that run. It makes this run's id a new one even if nothing is taken over."""
    fresh: bool = False
    """The user asked to start again, so no later run inherits from before this one."""
    picks: str | None = None
    """The digest of a list of the earlier picks that are kept."""
    candidates: str | None = None
    """The digest of a list of the earlier changes to a repository that are kept."""
    unconfined: bool = False
    """Some of those were proposed or measured without a confining sandbox."""
    scores: dict[str, tuple[float, ...]] = {}
    """For each control arm, the scores of its comparisons so far."""
    comparisons: int = 0
    control_evaluations: int = 0
    exploratory: bool = False
    """Earlier comparisons had to be dropped, so this run's verdict is a second one."""


class Plan(Record):
    protocol: int
    """The version of the protocol. See `versions.py`."""
    name: str
    seed: int
    metrics: tuple[Metric, ...]
    design: DesignSpec
    arms: tuple[ArmPlan, ...]
    allocator: Binding
    evaluator: Binding
    space: str | None = None
    """The digest of the search space, unless options are proposed."""
    evolve: EvolvePlan | None = None
    catalogue: str | None = None
    """The digest of the space's options, if they are listed. They hold no metric column."""
    written_order: tuple[str, ...] = ()
    """The metrics' names as the user ordered them, if that is not the order of `metrics`."""
    same_in_batch: tuple[str, ...] = ()
    """The parameters that have one value for all picks that are made together."""
    secrets: dict[str, bool] = {}
    """For `Context.secrets`. They are kept out of jobs, so that changing a model repeats no evaluation."""
    baseline: Json | None = None
    earlier_results: str | None = Field(None, alias="memory")
    """The digest of the observations, or with `evolve` the candidates, that the study's `[memory]` names."""

    evaluator_version: str | None = None
    """The user's own version of the evaluator. While it is unchanged, outcomes are inherited."""
    inheritance: Inheritance | None = None
    prune: Prune | None = None

    @property
    def run_id(self) -> str:
        return f"{self.name}-{digest(self.encode())[:8]}"

    def as_written(self, names: Sequence[str]) -> list[str]:
        """Metrics' names in the order in which values without names are read."""
        return sorted(names, key=self.written_order.index) if self.written_order else list(names)

    @property
    def plugins(self) -> list[tuple[str, Binding]]:
        """Each plug-in with its role."""
        forecasters = [("forecaster", arm.forecaster) for arm in self.arms]
        proposer = [("proposer", self.evolve.proposer)] if self.evolve else []
        return [*forecasters, ("allocator", self.allocator), *proposer, ("evaluator", self.evaluator)]

    @property
    def pinned(self) -> set[str]:
        """The digests of all payloads that the run starts with, apart from sealed files."""
        own = (self.space, self.catalogue, self.earlier_results, self.evolve.tree if self.evolve else None)
        inherited = (self.inheritance.picks, self.inheritance.candidates) if self.inheritance else ()
        return {
            *filter(None, (*own, *inherited)),
            *(name for _, plugin in self.plugins for name in plugin.needs),
        }

    @property
    def rules(self) -> Rules:
        return rules_of(self.protocol)


class RunConfig(Record, Section):
    """Settings that do not decide a run's results. They are not part of its id, and may change on resume."""

    budget: Budget = Budget()
    queue: str | None = Field(None, pattern=r"^[A-Za-z0-9][\w.-]{0,63}$")
    concurrency: int | None = Field(None, ge=1)
    parallel: int | None = None
    failures: int | None = None
    """The keys of the async design with these names."""
    finish: bool = False
    """The user has asked for the search to end."""
    repo: str | None = None
    """Where the branch of an evolved repository goes."""
    artifacts: ArtifactSettings = ArtifactSettings()
    study_folder: str | None = None
    """Set if the run stores files. With a PostgreSQL ledger, the default store is in this folder."""
    remembers: tuple[str, ...] = ()
    """The runs that `[memory]` names. Deleting one leaves its outcomes, so the study can still be run."""
    imported: bool = False
    """The run came from a bundle, so nothing of it is run until the user submits the same study."""
    traceparent: str | None = Field(None, pattern=r"^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$")
    """The span, in the W3C's format, under which the run's own spans go."""
