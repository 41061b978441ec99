"""An arm's lineage as it grows: its incumbent, its candidates, and what its forecaster sees."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import ArmPlan, Plan
from trialfleet_core.protocol.stored_views import StoredView
from trialfleet_core.protocol.trees import START
from trialfleet_core.protocol.views import View
from trialfleet_core.space.options import Catalogue, Column, Option

MAX_DESCRIPTION = 2000
DESCRIPTION = ("hypothesis", "patch")
"""The text parameters by which a forecaster knows a proposal."""


@dataclass
class Proposal:
    """A candidate, with what only the running search needs to know of it."""

    candidate: Candidate
    excerpt: str
    """Its diff, shortened to `feedback.MAX_DIFF` characters."""
    advances: bool = False
    """Whether it became the incumbent."""
    parent_outcome: Outcome | None = None
    """A measurement of its parent. History leaves out the cases in which it does not differ from that."""

    @property
    def described(self) -> Option:
        texts = (self.candidate.hypothesis[:MAX_DESCRIPTION], self.excerpt[:MAX_DESCRIPTION])
        return Option(self.candidate.option.id, dict(zip(DESCRIPTION, texts, strict=True)))


@dataclass
class Lineage:
    arm: ArmPlan
    measurements: list[Outcome]
    """The incumbent's measurements, without its first, which was selected for being good."""
    incumbent: Candidate | None = None
    proposals: list[Proposal] = field(default_factory=list)
    tried: set[str] = field(default_factory=lambda: {START.id})
    advanced_in: int = 0

    @property
    def option(self) -> Option:
        return self.incumbent.option if self.incumbent else START

    def view(self, plan: Plan, fresh: Sequence[Proposal], seed: int) -> View:
        """The round's proposals as options, and earlier ones as evidence, for a forecaster to choose by."""
        seen = [
            Observation(one.described, one.candidate.outcome)
            for one in self.proposals
            if one.candidate.outcome
        ]
        options = sorted((one.described for one in fresh), key=lambda option: option.id)
        columns = tuple(
            Column(name, "text", tuple(sorted({str(option.params[name]) for option in options})))
            for name in DESCRIPTION
        )
        codes = [
            [column.levels.index(option.params[column.name]) for column in columns] for option in options
        ]
        ids = np.array([int(option.id, 16) for option in options], np.uint64)
        evidence = EvidenceLog(plan, seen).shown_to(self.arm.evidence, seed)
        return StoredView(plan, self.arm, evidence, Catalogue(columns, np.array(codes, np.uint32), ids), seed)
