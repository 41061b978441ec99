"""Evaluations: each sampled or picked option with its outcome. Findings and exports are made of these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Any, ClassVar, Literal, Self

from trialfleet_core.digests import Json
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Metric


@dataclass(slots=True)
class Evaluation:
    """A design that records more about a pick subclasses this, and overrides `details`."""

    is_pick: ClassVar[bool] = True
    """False for a measurement that has no export line and is not counted in a run's evaluations."""

    phase: str
    replicate: int | None
    round: int | None
    arm: str | None
    option: Option
    key: str
    """The key of the task that measures it, which several evaluations share if `design.reuse` allows.
    It is empty for a proposal that is not measured."""
    outcome: Outcome | None = None
    amended: Literal["added", "edited", "corrected", "withdrawn"] | None = field(default=None, kw_only=True)
    """What a lab sheet has last done to it, other than give it its first outcome."""
    earlier_outcomes: tuple[Outcome | None, ...] = field(default=(), kw_only=True)
    """What it was told as before each correction, oldest first. `None` is a skipped row."""

    @property
    def withdrawn(self) -> bool:
        return self.amended == "withdrawn"

    @property
    def closed(self) -> bool:
        """Whether nothing is awaited for it."""
        return self.outcome is not None or self.withdrawn

    @property
    def first_outcome(self) -> Outcome | None:
        return self.earlier_outcomes[0] if self.earlier_outcomes else self.outcome

    @property
    def inherited_from(self) -> str | None:
        """The run that measured it, if this run took the outcome over."""
        return None

    @property
    def public_key(self) -> str:
        """What the id of its row in a lab sheet is derived from."""
        return self.key

    def details(self) -> Json:
        """A subclass's own fields, as they stand in receipts and export lines."""
        return {}

    def to_pick(self) -> Json:
        """The entry for it in the receipt that allows it to be measured."""
        pick = {"arm": self.arm, "option": self.option.id, "params": self.option.params, "key": self.key}
        return {**pick, "extra": details} if (details := self.details()) else pick

    @classmethod
    def from_pick(cls, receipt: Receipt, phase: str, pick: Json, **details: Any) -> Self:
        option = Option(pick["option"], pick["params"])
        return cls(phase, receipt.replicate, receipt.round, pick["arm"], option, pick["key"], **details)

    def to_json(self) -> Json:
        place = {"phase": self.phase, "replicate": self.replicate, "round": self.round, "arm": self.arm}
        outcome = self.outcome.to_json() if self.outcome else {"status": None, "metrics": {}}
        outcome |= {"amended": self.amended} if self.amended else {}
        return {**place, "option": self.option.id, "params": self.option.params, **outcome, **self.details()}


def average(outcomes: Sequence[Outcome], metrics: Sequence[Metric]) -> Outcome:
    """The mean of the successful outcomes, or `failed` if there is none."""
    good = [outcome for outcome in outcomes if outcome.status == "ok"]
    if len(good) < 2:
        return good[0] if good else Outcome("failed")
    values = {m.name: [o.metrics[m.name] for o in good if m.name in o.metrics] for m in metrics}
    return Outcome("ok", {name: mean(known) for name, known in values.items() if known})


def by_option(evaluations: Sequence[Evaluation]) -> list[tuple[Option, list[Outcome]]]:
    """Each option's measurements, in order of option id. One that picks share counts once."""
    found: dict[str, tuple[Option, dict[str, Outcome]]] = {}
    for one in evaluations:
        if one.outcome:
            found.setdefault(one.option.id, (one.option, {}))[1][one.key] = one.outcome
    return [(option, list(outcomes.values())) for _, (option, outcomes) in sorted(found.items())]
