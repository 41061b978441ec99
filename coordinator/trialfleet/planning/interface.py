"""What planning needs from each design."""

from abc import ABC, abstractmethod
from pathlib import Path

from trialfleet.planning.binding import Binder
from trialfleet.planning.earlier import EarlierRuns, Flags
from trialfleet.planning.versions import Versions
from trialfleet.results.text import Block
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import DesignSpec, StudySpec


class DesignPlanner(ABC):
    """It plans one study. `bind` is called first, and the other methods describe the plan that results."""

    binder: Binder
    space: Space | None = None

    def __init__(
        self, study: StudySpec, folder: Path, file: Path | None, earlier: EarlierRuns, versions: Versions
    ) -> None:
        self.study = study.model_copy(update={"design": study.design.model_copy(update=self.implied(study))})
        self.folder, self.file, self.earlier, self.versions = folder, file, earlier, versions
        self.warnings: list[str] = []
        self.notices: list[str] = []
        """What the user is told of earlier runs, before anything is paid for."""
        self.supersedes: str | None = None
        """A run whose outcomes the plan inherits, and which must not be making more."""
        self.inherited = 0
        """How many evaluations the run starts with."""

    @abstractmethod
    def implied(self, study: StudySpec) -> Json:
        """Keys of `[design]` that follow from the rest of the study."""

    @abstractmethod
    def bind(self) -> Json:
        """Set `binder`, bind the evaluator, and return the plan's fields that depend on the design."""

    def plan_keys(self) -> DesignSpec:
        """The keys of `[design]` as they stand in the plan, and so in the run's id."""
        return self.study.design.model_copy(update={"arms": None})

    def follow(self, plan: Plan, flags: Flags) -> Plan:
        """The plan with what it takes over from the study's earlier runs."""
        if flags:
            raise BadInput(
                '--fresh, --keep-results and --retry-failed need [design] kind = "async". A study in rounds '
                "reuses exactly the results of identical tasks; change its name or seed to start again"
            )
        return plan

    def config(self) -> Json:
        """The fields of the run's `RunConfig` that depend on the design."""
        return {}

    @abstractmethod
    def estimate(self, plan: Plan) -> Usage:
        """The evaluations that the plan needs, and at most what its models cost if nothing is tried twice."""

    @abstractmethod
    def check(self, plan: Plan, estimate: Usage) -> None:
        """Add to `warnings` what the user should know before paying for the plan."""

    @abstractmethod
    def describe_options(self, plan: Plan) -> Block:
        """For `check`: what is searched."""

    @abstractmethod
    def describe_design(self, plan: Plan, estimate: Usage) -> list[Block]:
        """For `check`: who picks, and what it costs."""
