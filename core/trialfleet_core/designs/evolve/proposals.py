"""An arm's lineage as it grows: its incumbent, its candidates, and what its proposer and forecaster see."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.decisions import RECENT
from trialfleet_core.digests import Json, derive_seed, shuffled
from trialfleet_core.protocol.evaluations import average
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import ArmPlan, Plan
from trialfleet_core.protocol.stored_views import StoredView
from trialfleet_core.protocol.trees import START
from trialfleet_core.protocol.views import View
from trialfleet_core.space.options import Catalogue, Column, Option

MAX_HISTORY = 200
MAX_DESCRIPTION = 2000
DESCRIPTION = ("hypothesis", "patch")
"""The text parameters by which a forecaster knows a proposal."""


@dataclass
class Proposal:
    """A candidate, with what only the running search needs to know of it."""

    candidate: Candidate
    excerpt: str
    """The start of its diff."""
    advances: bool = False
    """Whether it became the incumbent."""

    @property
    def described(self) -> Option:
        texts = (self.candidate.hypothesis[:MAX_DESCRIPTION], self.excerpt[:MAX_DESCRIPTION])
        return Option(self.candidate.option.id, dict(zip(DESCRIPTION, texts, strict=True)))

    def feedback(self, notes: bool) -> Json:
        """A gain that awaits review only because no sandbox confined it is reported as kept."""
        candidate, outcome = self.candidate, self.candidate.outcome
        decided = {"decision": candidate.decision and candidate.decision.value, "why": candidate.why}
        if self.advances:
            decided = {"decision": "keep", "why": "it gains beyond noise"}
        said = {"notes": outcome and (outcome.notes or outcome.cause)} if notes else {}
        metrics = (candidate.retest and candidate.retest.metrics) or (outcome.metrics if outcome else {})
        return {"status": outcome and outcome.status, "metrics": metrics, **decided, **said}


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

    def briefing(self, plan: Plan, seed: int) -> Json:
        """What the proposer is told. The placebo's outcomes are shuffled among its hypotheses."""
        earlier = self.proposals[-MAX_HISTORY:] if self.arm.evidence != "none" else []
        feedback = [one.feedback(plan.design.notes) for one in earlier]
        if self.arm.evidence == "shuffled":
            secret = derive_seed(seed, "secret", feedback) if plan.rules.secret_shuffles else seed
            feedback = shuffled(feedback, secret)
        history = [
            {"hypothesis": one.candidate.hypothesis, **said}
            for one, said in zip(earlier, feedback, strict=True)
        ]
        recent = [outcome for outcome in self.measurements if outcome.status == "ok"][-RECENT:]
        return {"history": history, "best": average(recent, plan.metrics).metrics}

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
