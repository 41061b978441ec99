"""What an arm is shown in a round: its evidence, and the options that it may pick."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trialfleet_core.digests import Json, digest, encode, shuffled
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import ArmPlan, Plan
from trialfleet_core.space.options import Catalogue
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import Evidence


def arm_evidence(kind: Evidence, seen: Sequence[Observation], notes: bool, seed: int) -> list[Observation]:
    """Evidence in order of option id. Shuffling is a uniform permutation of whole outcomes.

    A failure's reason can name its option, as notes can, and is never shown.
    """
    if kind == "none":
        return []
    ordered = sorted(seen, key=lambda one: one.option.id)
    outcomes = [
        Outcome(o.status, o.metrics, o.notes if notes else None) for o in (one.outcome for one in ordered)
    ]
    if kind == "shuffled":
        outcomes = shuffled(outcomes, seed)
    return [Observation(one.option, outcome) for one, outcome in zip(ordered, outcomes, strict=True)]


@dataclass(frozen=True)
class View:
    arm: ArmPlan
    evidence: bytes
    eligible: bytes
    drawn: tuple[bytes, ...]
    """The catalogue that `eligible` refers to, if it was drawn for this view."""
    catalogue: Catalogue
    size: int

    @property
    def parts(self) -> list[list[int]]:
        """The start and end of each forecast task's share of the eligible options."""
        chunk = self.arm.forecaster.traits.chunk or self.size
        return [[start, min(start + chunk, self.size)] for start in range(0, self.size, chunk)]

    def options(self, rows: Sequence[int]) -> Catalogue:
        """The options at these rows of the eligible ones."""
        return _select(self.catalogue, json.loads(self.eligible)).take(rows)


def arm_view(
    plan: Plan, space: Space, arm: ArmPlan, evidence: Sequence[Observation], taken: Sequence[str], seed: int
) -> View:
    """All of it follows from the arm's own evidence, so what is eligible tells the placebo nothing."""
    if space.listed is not None:
        return _view(plan, arm, evidence, space.listed, {"without": taken}, (), seed)
    good = [one for one in evidence if one.outcome.status == "ok"]
    good.sort(key=lambda one: one.outcome.standing(plan.metrics), reverse=True)
    count = max(plan.design.candidates, plan.design.batch)
    return drawn_view(
        plan, arm, evidence, space.draw(count, seed, [one.option for one in good], set(taken)), seed
    )


def drawn_view(
    plan: Plan, arm: ArmPlan, evidence: Sequence[Observation], drawn: Catalogue, seed: int
) -> View:
    """A view of options that were drawn or proposed for this arm and round alone."""
    payload = drawn.encode()
    return _view(plan, arm, evidence, drawn, {"catalogue": digest(payload), "without": []}, (payload,), seed)


def _view(
    plan: Plan,
    arm: ArmPlan,
    evidence: Sequence[Observation],
    catalogue: Catalogue,
    eligible: Json,
    drawn: tuple[bytes, ...],
    seed: int,
) -> View:
    rows = catalogue.rows_without(eligible["without"])
    traits = arm.forecaster.traits
    if traits.shortlist or traits.chunk:
        most = traits.shortlist and max(traits.shortlist, plan.design.batch)
        rows = rows[np.argsort(catalogue.tie_break_keys(seed)[rows], kind="stable")[:most]]
        eligible = {**eligible, "without": [], "rows": rows.tolist()}
    return View(
        arm, encode([one.to_json() for one in evidence]), encode(eligible), drawn, catalogue, len(rows)
    )


def read_evidence(payload: bytes) -> list[Observation]:
    return [Observation.from_json(item) for item in json.loads(payload)]


def read_eligible(payload: bytes, listed: str | None, load: Callable[[str], Catalogue]) -> Catalogue:
    """The options that an `eligible` payload stands for. `listed` is the catalogue of the task's job."""
    eligible = json.loads(payload)
    return _select(load(eligible.get("catalogue", listed)), eligible)


def _select(catalogue: Catalogue, eligible: Json) -> Catalogue:
    return catalogue.take(
        eligible["rows"] if "rows" in eligible else catalogue.rows_without(eligible["without"])
    )
