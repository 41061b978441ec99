"""A candidate: one proposed change to a repository, and what was decided about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome


@dataclass(frozen=True)
class Retest:
    """The result of measuring a candidate and the incumbent `n` more times each."""

    n: int
    metrics: Json
    incumbent: Json
    """The mean metrics of the candidate, and of the incumbent."""
    gain: float | None
    interval: list[float] | None

    def to_json(self) -> Json:
        sides = {"metrics": self.metrics, "incumbent": self.incumbent}
        return {"n": self.n, **sides, "gain": self.gain, "interval": self.interval}


@dataclass(kw_only=True)
class Candidate(Evaluation):
    name: str
    parent: str | None
    """The name of the candidate that it was built on, or `None` for the starting tree."""
    second_parent: str | None = None
    """In an async search, the name of the candidate whose changes were merged into its parent."""
    hypothesis: str
    patch: str | None
    """The digest of its diff."""
    decision: Decision | None = None
    why: str | None = None
    chosen: bool = True
    """False if a forecaster chose other proposals to be measured."""
    approved: bool = False
    retest: Retest | None = None

    @property
    def parents(self) -> list[str]:
        """Without the starting tree."""
        return [name for name in (self.parent, self.second_parent) if name]

    @property
    def lineage(self) -> tuple[object, ...]:
        """It is equal for the candidates that compete for one incumbent's place."""
        return self.replicate, self.arm

    @property
    def precedence(self) -> tuple[bool, int] | None:
        """Of a lineage's kept candidates, the highest is its present tree. `None` if it never can be."""
        return self.approved, self.round or 0

    @property
    def place(self) -> float:
        """A number by which candidates sort in the order in which they are decided."""
        return self.round or 0

    def decide(self, ruling: Ruling) -> None:
        self.decision, self.why = ruling.decision, ruling.why

    @property
    def retested(self) -> Outcome:
        """The mean of its retest, which unlike its first measurement was not selected for being good."""
        assert self.retest
        return Outcome("ok", self.retest.metrics)

    @property
    def estimate(self) -> Outcome:
        """Of a candidate that was measured: its retest, or if it had none its first measurement."""
        assert self.outcome
        return self.retested if self.retest else self.outcome

    @property
    def origin(self) -> str:
        """When it was proposed, in words."""
        return f"round {self.round}"

    def details(self) -> Json:
        details: Json = {
            "candidate": self.name,
            "parent": self.parent,
            "hypothesis": self.hypothesis,
            "patch": self.patch,
            "decision": self.decision and self.decision.value,
            "why": self.why,
        }
        details |= {} if self.chosen else {"chosen": False}
        details |= {"approved": True} if self.approved else {}
        return details | ({"retest": self.retest.to_json()} if self.retest else {})

    @staticmethod
    def fields_from(details: Json) -> dict[str, Any]:
        """The inverse of `details`."""
        plain = ("parent", "hypothesis", "patch", "why", "chosen", "approved")
        return {
            **{name: details[name] for name in plain if name in details},
            "name": details["candidate"],
            "decision": details["decision"] and Decision(details["decision"]),
            "retest": Retest(**details["retest"]) if "retest" in details else None,
        }


@dataclass(slots=True)
class Repeat(Evaluation):
    """A further measurement of a candidate or the incumbent, made in order to judge a candidate."""

    is_pick: ClassVar[bool] = False


def candidates_in(evaluations: Iterable[Evaluation]) -> list[Candidate]:
    return [one for one in evaluations if isinstance(one, Candidate)]
