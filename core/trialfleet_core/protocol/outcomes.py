"""What measuring an option gave, and how outcomes compare."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal, Self

from trialfleet_core.digests import Json
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Metric

Status = Literal["ok", "failed", "timeout"]
MAX_NOTES = 4000


@dataclass(frozen=True)
class Outcome:
    """Only an `ok` outcome has metrics, and then it has all of them: a failure never becomes a number."""

    status: Status
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: str | None = None
    reason: str | None = None

    @classmethod
    def measured(cls, values: Mapping[str, object], names: Sequence[str], notes: str | None = None) -> Self:
        """`ok` if `values` has a finite number for every name, and otherwise `failed`, with the reason."""
        notes = notes and notes[:MAX_NOTES]
        metrics = {}
        for name in names:
            value = values.get(name)
            if value is None:
                return cls("failed", notes=notes, reason=f'the metric "{name}" is missing')
            if (number := _finite(value)) is None:
                return cls(
                    "failed", notes=notes, reason=f'the metric "{name}" is {value!r:.60}, not a finite number'
                )
            metrics[name] = number
        return cls("ok", metrics, notes)

    def feasible(self, metrics: Sequence[Metric]) -> bool:
        """Whether it succeeded and meets every limit."""
        return self.status == "ok" and all(metric.allows(self.metrics[metric.name]) for metric in metrics)

    def standing(self, metrics: Sequence[Metric]) -> tuple[int, float]:
        """A sort key where higher is better.

        Failures come lowest, then outcomes that break a limit, then the rest. The first metric orders each
        group.
        """
        if self.status != "ok":
            return 0, 0.0
        return 2 if self.feasible(metrics) else 1, metrics[0].sign * self.metrics[metrics[0].name]

    def to_json(self) -> Json:
        return {key: value for key, value in vars(self).items() if value is not None}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(data["status"], data["metrics"], data.get("notes"), data.get("reason"))


def _finite(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, float | Real):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


@dataclass(frozen=True)
class Observation:
    """One piece of evidence: an option and an outcome."""

    option: Option
    outcome: Outcome

    def to_json(self) -> Json:
        return {"option": self.option.id, "params": self.option.params, **self.outcome.to_json()}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(Option(data["option"], data["params"]), Outcome.from_json(data))
