"""What an arm is shown when it picks: its evidence, and the options that it may pick."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evidence import Blocks, EvidenceLog
from trialfleet_core.protocol.plan import ArmPlan, Plan
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_core.space.space import Shared, Space


@dataclass(frozen=True)
class TaskInputs:
    """The part of a task that comes from a view. The fields are those of `Task`."""

    args: Json
    needs: tuple[str, ...]
    payloads: Mapping[str, bytes] = field(default_factory=dict)
    derived: Mapping[str, bytes] = field(default_factory=dict)


class View(ABC):
    arm: ArmPlan
    size: int
    """At most how many options are eligible."""

    @abstractmethod
    def inputs(self, phase: str) -> TaskInputs: ...

    @abstractmethod
    def forecast_part(self, value: Json) -> object:
        """How an allocate task names the result of one of its forecast tasks."""

    @abstractmethod
    def picked(self, value: Json) -> list[Option]:
        """The options in the result of an allocate task."""

    @property
    def parts(self) -> list[list[int]]:
        """The start and end of each forecast task's share of the eligible options."""
        chunk = self.arm.forecaster.traits.chunk or self.size
        return [[start, min(start + chunk, self.size)] for start in range(0, self.size, chunk)]


class Taken:
    """The options that may not be picked again."""

    def __init__(self, space: Space, ids: Iterable[str] = ()) -> None:
        self.ids: set[str] = set()
        self.blocks = Blocks()
        self._listed = None if space.listed is None else space.listed.ids
        self.left = None if space.listed is None else len(space.listed)
        """How many listed options are not taken."""
        for one in ids:
            self.add(one)

    def add(self, option: str) -> None:
        if option not in self.ids:
            self.ids.add(option)
            self.blocks.add(b'"%b"' % option.encode())
            if self._listed is not None and self.left:
                number = np.uint64(int(option, 16))
                row = min(int(self._listed.searchsorted(number)), len(self._listed) - 1)
                self.left -= bool(self._listed[row] == number)


class CompactView(View):
    """A view that the ledger does not store. The worker draws the options, and the result names the picks.

    So the ledger grows with the number of evaluations and not its square, and rebuilding a run draws nothing.
    """

    def __init__(
        self,
        plan: Plan,
        arm: ArmPlan,
        evidence: EvidenceLog,
        taken: Taken,
        seed: int,
        batch: int,
        pending: Iterable[Option] = (),
    ) -> None:
        assert plan.space
        self.arm, traits = arm, arm.forecaster.traits
        draws = max(plan.design.candidates, batch)
        self.size = draws if taken.left is None else taken.left
        if traits.shortlist:
            self.size = min(self.size, max(traits.shortlist, batch))
        blocks, excluded = evidence.blocks.blobs(), taken.blocks.blobs()
        self._blobs = dict([*blocks, *excluded])
        self._index: Json = {
            "protocol": plan.protocol,
            "space": plan.space,
            "evidence": [name for name, _ in blocks],
            "taken": [name for name, _ in excluded],
            "pending": [[one.id, one.params] for one in sorted(pending, key=lambda one: one.id)],
            "near": [] if plan.catalogue else [[one.id, one.params] for one in evidence.best],
            "draws": draws,
            "size": self.size,
            "shuffle": bool(traits.shortlist or traits.chunk),
            "seed": seed,
        }
        self._inputs = self._task_inputs()

    def _task_inputs(self) -> TaskInputs:
        name = digest(payload := encode(self._index))
        derived = self._blobs | {name: payload}
        return TaskInputs({"view": name}, (self._index["space"], *derived), derived=derived)

    def sharing(self, shared: Shared) -> Self:
        """The view with only the options that have these values."""
        return self._with(shared=shared)

    def filling(self, names: Sequence[str], batch: int) -> Self:
        """The view without listed options whose values of `names` too few others share for a batch."""
        return self._with(filling=[names, batch])

    def _with(self, **keys: object) -> Self:
        other = copy(self)
        other._index = self._index | keys
        other._inputs = other._task_inputs()
        return other

    def inputs(self, phase: str) -> TaskInputs:
        return self._inputs

    def forecast_part(self, value: Json) -> object:
        return {"blob": value["blobs"]["forecast"], **value["covers"]}

    def picked(self, value: Json) -> list[Option]:
        return [Option(*pick) for pick in value.get("picks", ())]


def seeded_rows(options: Catalogue, rows: NDArray[np.intp], seed: int, most: int | None) -> NDArray[np.intp]:
    """For a forecaster that sees only some options, or a few at a time: these rows in a seeded order."""
    return rows[np.argsort(options.tie_break_keys(seed)[rows], kind="stable")[:most]]
