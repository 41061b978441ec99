"""An arm's lineage as it grows: its incumbent, its candidates, and what its proposer and forecaster see."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trialfleet_core.designs.evolve.decisions import RECENT, Ruling
from trialfleet_core.digests import Json, shuffled
from trialfleet_core.protocol.evaluations import Evaluation, average
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import ArmPlan, Plan
from trialfleet_core.protocol.trees import START
from trialfleet_core.protocol.views import View, arm_evidence, drawn_view
from trialfleet_core.space.options import Catalogue, Column, Option

MAX_HISTORY = 200
MAX_DESCRIPTION = 2000
DESCRIPTION = ("hypothesis", "patch")
"""The text parameters by which a forecaster knows a proposal."""


@dataclass
class Candidate:
    line: Evaluation
    excerpt: str
    ruling: Ruling | None = None

    def decide(self, ruling: Ruling) -> None:
        self.ruling = ruling
        self.line.extra |= {"decision": ruling.decision.value, "why": ruling.why}

    @property
    def described(self) -> Option:
        texts = (self.line.extra["hypothesis"][:MAX_DESCRIPTION], self.excerpt[:MAX_DESCRIPTION])
        return Option(self.line.option.id, dict(zip(DESCRIPTION, texts, strict=True)))

    def feedback(self, notes: bool) -> Json:
        """A gain that awaits review only for want of a sandbox is a keep as far as the search goes."""
        outcome, extra = self.line.outcome, self.line.extra
        decided = {"decision": extra["decision"], "why": extra["why"]}
        if self.ruling and self.ruling.advances:
            decided = {"decision": "keep", "why": "it gains beyond noise"}
        said = {"notes": outcome and (outcome.notes or outcome.reason)} if notes else {}
        metrics = extra.get("retest", {}).get("metrics") or (outcome.metrics if outcome else {})
        return {"status": outcome and outcome.status, "metrics": metrics, **decided, **said}


@dataclass
class Lineage:
    arm: ArmPlan
    measurements: list[Outcome]
    """Of the incumbent, apart from the one that made it look like a gain."""
    incumbent: Evaluation | None = None
    candidates: list[Candidate] = field(default_factory=list)
    tried: set[str] = field(default_factory=lambda: {START.id})
    advanced_in: int = 0

    @property
    def option(self) -> Option:
        return self.incumbent.option if self.incumbent else START

    def briefing(self, plan: Plan, seed: int) -> Json:
        """What the proposer is told. The placebo's hypotheses have each other's outcomes and decisions."""
        earlier = self.candidates[-MAX_HISTORY:] if self.arm.evidence != "none" else []
        feedback = [candidate.feedback(plan.design.notes) for candidate in earlier]
        if self.arm.evidence == "shuffled":
            feedback = shuffled(feedback, seed)
        history = [
            {"hypothesis": candidate.line.extra["hypothesis"], **said}
            for candidate, said in zip(earlier, feedback, strict=True)
        ]
        recent = [outcome for outcome in self.measurements if outcome.status == "ok"][-RECENT:]
        return {"history": history, "best": average(recent, plan.metrics).metrics}

    def view(self, plan: Plan, fresh: Sequence[Candidate], seed: int) -> View:
        """The round's proposals as options, and earlier ones as evidence, for a forecaster to choose by."""
        seen = [Observation(one.described, one.line.outcome) for one in self.candidates if one.line.outcome]
        options = sorted((candidate.described for candidate in fresh), key=lambda option: option.id)
        columns = tuple(
            Column(name, "text", tuple(sorted({str(option.params[name]) for option in options})))
            for name in DESCRIPTION
        )
        codes = [
            [column.levels.index(option.params[column.name]) for column in columns] for option in options
        ]
        ids = np.array([int(option.id, 16) for option in options], np.uint64)
        evidence = arm_evidence(self.arm.evidence, seen, plan.design.notes, seed)
        return drawn_view(plan, self.arm, evidence, Catalogue(columns, np.array(codes, np.uint32), ids), seed)
