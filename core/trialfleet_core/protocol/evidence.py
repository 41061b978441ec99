"""The observations of a search, and what each kind of arm is shown of them."""

import json
from bisect import insort
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from hashlib import sha256

from trialfleet_core.digests import derive_seed, digest, encode, shuffled
from trialfleet_core.protocol.cases import clipped
from trialfleet_core.protocol.outcomes import MAX_NOTES, Observation, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.steps import STEP, Step, at_rungs, curve
from trialfleet_core.space.options import Option
from trialfleet_core.study.prune import Prune
from trialfleet_core.study.spec import Evidence, Metric, guiding

BLOCK = 128
"""How many items a block holds. It is part of task keys, so changing it needs a new protocol version."""


class Blocks:
    """A growing list of JSON values as blobs. A full block never changes, so adding a value costs little."""

    def __init__(self) -> None:
        self._full: list[tuple[str, bytes]] = []
        self._rest: list[bytes] = []

    def add(self, encoded: bytes) -> None:
        self._rest.append(encoded)
        if len(self._rest) == BLOCK:
            self._full.append(_block(self._rest))
            self._rest = []

    def copy(self) -> "Blocks":
        twin = Blocks()
        twin._full, twin._rest = list(self._full), list(self._rest)
        return twin

    def blobs(self) -> list[tuple[str, bytes]]:
        """Each block's digest and bytes, in order."""
        return [*self._full, _block(self._rest)] if self._rest else list(self._full)


def _block(items: Sequence[bytes]) -> tuple[str, bytes]:
    block = b"[%b]" % b",".join(items)
    return digest(block), block


class EvidenceLog:
    """Observations in the order in which they became known.

    Its blocks, best options and hash each catch up when they are asked for, since many never are.
    """

    def __init__(self, plan: Plan, observations: Iterable[Observation] = ()) -> None:
        self._plan = plan
        self._only_recorded = {metric.name for metric in plan.metrics[len(guiding(plan.metrics)) :]}
        self.observations: list[Observation] = []
        self._blocks, self._hash = Blocks(), sha256()
        self._best: list[tuple[int, float, str, int]] = []
        self._encoded = self._hashed = self._ranked = 0
        for one in observations:
            self.add(one)

    def add(self, observation: Observation) -> None:
        """A failure's reason can name its option, so it is never shown. Notes are, if the study says so."""
        given = observation.outcome
        if given.reason is not None or given.notes is not None or given.steps or given.cases:
            notes = given.notes and clipped(given.notes, MAX_NOTES) if self._plan.design.notes else None
            steps = steps_shown(given, self._plan.metrics[0], self._plan.prune)
            observation = Observation(
                observation.option, Outcome(given.status, given.metrics, notes, steps=steps)
            )
        if not self._only_recorded.isdisjoint(metrics := observation.outcome.metrics):
            # A metric that is only recorded must not affect any pick, not even through a seed.
            shown = {name: value for name, value in metrics.items() if name not in self._only_recorded}
            observation = replace(observation, outcome=replace(observation.outcome, metrics=shown))
        self.observations.append(observation)

    @property
    def blocks(self) -> Blocks:
        for one in self.observations[self._encoded :]:
            self._blocks.add(encode(one.to_json()))
        self._encoded = len(self.observations)
        return self._blocks

    @property
    def best(self) -> list[Option]:
        """The few best options, near which new ones are drawn."""
        for index, one in enumerate(self.observations[self._ranked :], self._ranked):
            grade, value = one.outcome.standing(self._plan.metrics)
            if grade:
                insort(self._best, (-grade, -value, one.option.id, index))
                del self._best[self._plan.rules.drawing.parents :]
        self._ranked = len(self.observations)
        return [self.observations[entry[-1]].option for entry in self._best]

    def secret(self, seed: int) -> int:
        """A seed that cannot be worked out from `seed` without knowing which option had which outcome."""
        for one in self.observations[self._hashed :]:
            # No name enters the hash, so that the case of a column's name does not change a run's result.
            self._hash.update(
                repr((one.option.id, one.outcome.status, sorted(one.outcome.metrics.values()))).encode()
            )
            if one.outcome.steps:
                self._hash.update(encode([[v for k, v in s.items() if k != STEP] for s in one.outcome.steps]))
        self._hashed = len(self.observations)
        return derive_seed(seed, "secret", self._hash.hexdigest())

    def with_running(self, running: Sequence[Observation]) -> "EvidenceLog":
        """This evidence and the evaluations that are running now, for one decision."""
        if not running:
            return self
        # These catch up here, so that the work is kept for the next decision.
        blocks, _, _ = self.blocks, self.best, self.secret(0)
        both = copy(self)
        both.observations, both._best = list(self.observations), list(self._best)
        both._blocks, both._hash = blocks.copy(), self._hash.copy()
        for one in running:
            both.add(one)
        return both

    def shown_to(self, kind: Evidence, seed: int) -> "EvidenceLog":
        """What an arm sees. The placebo gets a uniform permutation of whole outcomes."""
        if kind != "shuffled":
            return self if kind == "true" else EvidenceLog(self._plan)
        ordered = by_id(self.observations)
        outcomes = shuffled(
            [one.outcome for one in ordered], self.secret(seed) if self._plan.rules.secret_shuffles else seed
        )
        return EvidenceLog(self._plan, map(Observation, (one.option for one in ordered), outcomes))


def steps_shown(outcome: Outcome, metric: Metric, prune: Prune | None) -> Sequence[Step]:
    """The steps in evidence: the first metric at each rung, or else at the step where it was pruned."""
    points: list[tuple[float, float | None]] = []
    if prune:
        points = [(at.rung, at.value) for at in at_rungs(outcome.steps, metric, prune)]
    if outcome.status == "pruned" and not points:
        points = list(curve(outcome.steps, metric))[-1:]
    return [{STEP: step, metric.name: value} for step, value in points] or ()


def by_id(observations: Iterable[Observation]) -> list[Observation]:
    """The order in which plug-ins get evidence, which says nothing of when it was measured."""
    return sorted(observations, key=lambda one: one.option.id)


def read_evidence(payload: bytes) -> list[Observation]:
    return [Observation.from_json(item) for item in json.loads(payload)]
