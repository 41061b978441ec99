"""The interfaces of forecasters, allocators and evaluators."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trialfleet_core.digests import Json
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.trees import Changes
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Metric
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.pinning import Pinning


@dataclass(frozen=True)
class Card:
    """A lesson in prose, and the ids of the options in the evidence that it rests on."""

    id: str
    text: str
    cites: Sequence[str]


@dataclass(frozen=True)
class ReflectRequest:
    evidence: Sequence[Observation]
    metrics: Sequence[Metric]
    seed: int
    unfinished: Sequence[Observation] = ()
    """As in `ForecastRequest`."""


@dataclass(frozen=True)
class ForecastRequest:
    """`options` are the eligible ones. Evidence is ordered by option id, may be empty, may repeat an
    option, and may hold values that are not among the columns' levels."""

    options: Catalogue
    evidence: Sequence[Observation]
    metrics: Sequence[Metric]
    seed: int
    cards: Sequence[Card] = ()
    pending: Sequence[Option] = ()
    """Picks that are in flight and have no outcome yet. They are never among `options`, and their values
    may not be among the columns' levels."""
    unfinished: Sequence[Observation] = ()
    """Evaluations that were "pruned" or are "running". They are not in `evidence`, and have no metrics. With
    `[prune]`, the `steps` of both lists give the first metric at each rung that was reached."""


@dataclass(frozen=True)
class AllocateRequest:
    """`batch` is at least 1 and at most the number of `options`."""

    options: Catalogue
    forecast: Forecast
    evidence: Sequence[Observation]
    metrics: Sequence[Metric]
    batch: int
    seed: int
    pending: Sequence[Option] = ()
    """Picks that are in flight, as in `ForecastRequest`. The forecast does not cover them."""
    unfinished: Sequence[Observation] = ()
    """As in `ForecastRequest`."""


@dataclass(frozen=True)
class EvaluateRequest:
    """`cases` is "sealed" only for the final measurements of a study that has sealed files."""

    option: Option
    metrics: Sequence[str]
    seed: int
    cases: Literal["search", "sealed"] = "search"
    changes: Changes | None = None
    """How a proposed option's files differ from the pinned ones."""
    first_stage: Json | None = None
    """Its parent's scores on a few "cases", or in the "stages" of a cascade. If it is behind them, the
    evaluator may return a "pruned" outcome instead of measuring it in full."""


class Plugin(Section):
    """A plug-in's fields are its keys in the study file. One instance serves many tasks and threads.

    No request and no context says which arm a task is for. To give no result, raise `Fault`.
    """

    version: ClassVar[str]
    """Change it whenever the same request would get another answer: it is part of every task's key."""
    earlier_versions: ClassVar[Sequence[type["Plugin"]]] = ()
    """Classes that still answer as earlier versions did, so that runs begun with them can continue."""
    takes_unknown_metrics: ClassVar[bool] = False
    """Whether its evidence may hold successes that lack a metric. Otherwise those are left out of it."""

    limit_keys: ClassVar[tuple[str, ...]] = ()
    """Its keys that only say when to give up. With `[evolve]`, changing one repeats no finished task."""

    def bind(self, pinning: Pinning) -> Traits:
        """Check the study and pin what tasks will need. Runs where the study is, and may raise `BadInput`."""
        return Traits()

    def prepare(self, context: Context) -> Json:
        """Resolve on a worker what must stay fixed for the run. Tasks get it as `context.prepared`."""
        return {}

    def worst_case(self, request: Any, context: Context) -> Usage:
        """The most that one attempt at `request` can spend on models. Runs on the coordinator."""
        return Usage()

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        """At most what models cost for one evaluation, or one arm's average round, for `check` to show."""
        return Usage()


class Forecaster(Plugin):
    @abstractmethod
    def forecast(self, request: ForecastRequest, context: Context) -> Forecast:
        """Forecast every one of `request.options`, in their order."""

    def reflect(self, request: ReflectRequest, context: Context) -> Sequence[Card]:
        """Summarise the evidence as cards. It is called, for every arm, only if the traits say `reflects`."""
        return ()


class Allocator(Plugin):
    @abstractmethod
    def allocate(self, request: AllocateRequest, context: Context) -> Sequence[int]:
        """Pick `request.batch` distinct rows of `request.options`, deterministically."""


class Evaluator(Plugin):
    @abstractmethod
    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        """Measure one option. A program that fails is an outcome; a broken sandbox is a `Fault`."""
