"""The picks of an async search: its own, and those that it inherited."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from trialfleet_core.designs.interface import Read
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.space.options import Option, Params


@dataclass(slots=True, kw_only=True)
class Pick(Evaluation):
    comparison: int | None = None
    """The number of the comparison that it is part of, counted from 1."""
    control_of: list[str] = field(default_factory=list)
    """The control arms whose pick it is in that comparison. Its `arm` is memory if memory picked it too."""
    first_key: str | None = None
    """If an earlier run asked a person for this measurement, the key under which it did.
    For a row that was run at other conditions than were asked, the key of the row that it replaces."""
    outside: bool = False
    """Whether the option is not in the present space, so that it is evidence but never the best."""
    beside: str | None = None
    """If it was told as a second row with another row's id, the public key of that row."""

    def details(self) -> Json:
        details = {"comparison": self.comparison, "control_of": self.control_of, "first_key": self.first_key}
        return {name: value for name, value in details.items() if value}

    @property
    def in_space(self) -> bool:
        return not self.outside

    @property
    def public_key(self) -> str:
        return self.first_key or self.key

    def to_json(self) -> Json:
        line = Evaluation.to_json(self)
        for name in self.details():
            del line[name]
        return line | {"inherited": None, "comparison": self.comparison}


@dataclass(slots=True, kw_only=True)
class InheritedPick(Pick):
    """Unless it is closed, it is an option that the new run is to measure first."""

    run: str
    """The run that measured it."""
    measured_params: Params | None = None
    """Its parameters as they were measured, if the study has since lost one of them."""
    other_values: Json = field(default_factory=dict)
    """Numbers that the evaluator returned, and that are not among the present metrics."""
    times: list[float | None] = field(default_factory=lambda: [None, None])
    """When it started and ended."""
    artifacts: Json | None = None
    """The files that it left, which stay where the run that measured it put them."""

    @property
    def inherited_from(self) -> str | None:
        return None if self.withdrawn else self.run

    def to_json(self) -> Json:
        return Pick.to_json(self) | {"inherited": self.run, "started": self.times[0], "ended": self.times[1]}

    def to_stored(self) -> Json:
        stored = {name: getattr(self, name) for name in _STORED}
        stored |= {"option": self.option.id, "params": self.option.params}
        stored |= {"artifacts": self.artifacts} if self.artifacts and self.outcome else {}
        earlier = [outcome and outcome.to_json() for outcome in self.earlier_outcomes]
        of_lab = {"amended": self.amended, "beside": self.beside, "earlier_outcomes": earlier}
        stored |= {name: value for name, value in of_lab.items() if value}
        return stored | {"outcome": self.outcome and self.outcome.to_json()}

    @classmethod
    def from_stored(cls, stored: Json, **more: Any) -> Self:
        option, outcome = Option(stored["option"], stored["params"]), stored["outcome"]
        fields = {name: stored[name] for name in _STORED}
        fields["artifacts"] = stored.get("artifacts")
        earlier = tuple(one and Outcome.from_json(one) for one in stored.get("earlier_outcomes", ()))
        fields |= {
            "amended": stored.get("amended"),
            "beside": stored.get("beside"),
            "earlier_outcomes": earlier,
            **more,
        }
        return cls("evaluate", 0, 0, option=option, outcome=outcome and Outcome.from_json(outcome), **fields)


_STORED = (
    "arm",
    "key",
    "comparison",
    "first_key",
    "run",
    "outside",
    "measured_params",
    "other_values",
    "times",
)


def read_inherited(plan: Plan, read: Read) -> list[InheritedPick]:
    if not (plan.inheritance and plan.inheritance.picks):
        return []
    return [InheritedPick.from_stored(stored) for stored in json.loads(read(plan.inheritance.picks))]
