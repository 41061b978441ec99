"""The candidates of an async search: its own, and those of earlier runs."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from trialfleet_core.designs.asynchronous.picks import InheritedPick, Pick
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.interface import Read
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.space.options import Option

_OPTIONAL = ("second_parent", "comparison", "control_of", "settled", "best_number", "outside")
_NOT_EXPORTED = ("control_of", "settled", "outside")


@dataclass(kw_only=True)
class AsyncCandidate(Candidate, Pick):
    """It exists from the moment that its proposal is asked for, at first with no tree and no hypothesis."""

    settled: int | None = None
    """Its place in the order in which the candidates were decided, counted from 1."""
    best_number: int | None = None
    """If it became the incumbent: its place among those that did, counted from 1."""
    repeats: Evaluation | None = field(default=None, repr=False, compare=False)
    """If it is a tree that had been proposed before, the measurement of that tree."""

    @classmethod
    def awaited(cls, key: str, round: int, arm: str, parent: str | None) -> Self:
        """The candidate that the proposer's task with this key is to give."""
        option = Option(key[:16], {"tree": None})
        return cls(
            "evaluate", 0, round, arm, option, "", name=key[:12], parent=parent, hypothesis="", patch=None
        )

    @property
    def lineage(self) -> tuple[object, ...]:
        """All arms share one population."""
        return ()

    @property
    def precedence(self) -> tuple[bool, int] | None:
        return (self.approved, self.best_number or 0) if self.approved or self.best_number else None

    @property
    def place(self) -> float:
        return self.settled or math.inf

    @property
    def origin(self) -> str:
        return f"decision {self.round}" if self.round else "an earlier run"

    @property
    def proposing(self) -> bool:
        return not (self.key or self.decision or self.withdrawn)

    @property
    def closed(self) -> bool:
        return self.withdrawn or self.first_outcome is not None

    @property
    def first_outcome(self) -> Outcome | None:
        """What a comparison scores. A proposal that was not measured in full ranks last.

        Candidates with the same tree share its outcome, so the score does not depend on which came first.
        """
        if not (self.key or self.repeats):
            return Outcome("failed") if self.decision else None
        outcome = (self.repeats or self).outcome
        return Outcome("failed") if outcome and outcome.status == "pruned" else outcome

    def details(self) -> Json:
        own = {name: value for name in _OPTIONAL if (value := getattr(self, name))}
        return Candidate.details(self) | own | ({"amended": self.amended} if self.amended else {})

    @staticmethod
    def fields_from(details: Json) -> dict[str, Any]:
        own = {name: details[name] for name in (*_OPTIONAL, "amended") if name in details}
        return Candidate.fields_from(details) | own

    def to_json(self) -> Json:
        line = {k: v for k, v in Evaluation.to_json(self).items() if k not in _NOT_EXPORTED}
        return line | {"second_parent": self.second_parent, "comparison": self.comparison, "inherited": None}


@dataclass(kw_only=True)
class InheritedCandidate(AsyncCandidate, InheritedPick):
    def to_json(self) -> Json:
        earlier = {"inherited": self.run, "started": self.times[0], "ended": self.times[1]}
        return AsyncCandidate.to_json(self) | earlier


def to_stored(candidate: AsyncCandidate) -> Json:
    """One that is not an `InheritedCandidate` was proposed in an earlier run, and is still to be measured."""
    pick = candidate.to_stored() if isinstance(candidate, InheritedPick) else candidate.to_pick()
    return pick | {"extra": candidate.details()}


def as_experiment(candidate: Candidate, run: str) -> Json:
    """The stored form of a candidate that another run's proposers are only told of."""
    record = InheritedPick("evaluate", 0, 0, None, candidate.option, "", candidate.outcome, run=run)
    return record.to_stored() | {"extra": candidate.details()}


def read_stored(digest: str | None, read: Read) -> list[AsyncCandidate]:
    return [_from_stored(stored) for stored in json.loads(read(digest))] if digest else []


def inherited_candidates(plan: Plan, read: Read) -> list[AsyncCandidate]:
    return read_stored(plan.inheritance.candidates, read) if plan.inheritance else []


def _from_stored(stored: Json) -> AsyncCandidate:
    fields = AsyncCandidate.fields_from(stored["extra"])
    if "run" in stored:
        return InheritedCandidate.from_stored(stored, **fields)
    return AsyncCandidate(
        "evaluate", 0, 0, stored["arm"], Option(stored["option"], stored["params"]), "", **fields
    )


def link_repeats(picks: Sequence[Evaluation]) -> None:
    """Set `repeats` of each candidate that was not measured because its tree had been."""
    in_space = (one for one in reversed(picks) if not isinstance(one, Pick) or one.in_space)
    measured = {one.option.id: one for one in in_space if one.key}
    for one in picks:
        if isinstance(one, AsyncCandidate) and not one.key:
            one.repeats = measured.get(one.option.id)
