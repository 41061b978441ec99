"""Views that the ledger stores whole: those of protocol 1, and those of options that were proposed."""

import json
from collections.abc import Callable, Collection

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evidence import EvidenceLog, by_id
from trialfleet_core.protocol.plan import ArmPlan, Plan
from trialfleet_core.protocol.views import TaskInputs, View, seeded_rows
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_core.space.space import Space


class StoredView(View):
    def __init__(
        self,
        plan: Plan,
        arm: ArmPlan,
        evidence: EvidenceLog,
        options: Catalogue,
        seed: int,
        taken: Collection[str] | None = None,
    ) -> None:
        """With `taken`, the options are the plan's listed ones. Otherwise they are this view's own."""
        self.arm, self._options = arm, options
        self._own = [options.encode()] if taken is None else []
        self._eligible: Json = {"without": sorted(taken or ())}
        if self._own:
            self._eligible["catalogue"] = digest(self._own[0])
        rows, traits = options.rows_without(self._eligible["without"]), arm.forecaster.traits
        if traits.shortlist or traits.chunk:
            rows = seeded_rows(
                options, rows, seed, traits.shortlist and max(traits.shortlist, plan.design.batch)
            )
            self._eligible |= {"without": [], "rows": rows.tolist()}
        self.size = len(rows)
        self._evidence = encode([one.to_json() for one in by_id(evidence.observations)])

    @classmethod
    def of_space(
        cls, plan: Plan, arm: ArmPlan, evidence: EvidenceLog, space: Space, taken: Collection[str], seed: int
    ) -> "StoredView":
        if space.listed is not None:
            return cls(plan, arm, evidence, space.listed, seed, taken)
        drawn = space.draw(max(plan.design.candidates, plan.design.batch), seed, evidence.best, taken)
        return cls(plan, arm, evidence, drawn, seed)

    def inputs(self, phase: str) -> TaskInputs:
        named, own = {"evidence": self._evidence}, []
        if phase != "reflect":
            named["eligible"], own = encode(self._eligible), self._own
        payloads = {digest(payload): payload for payload in (*named.values(), *own)}
        return TaskInputs({key: digest(payload) for key, payload in named.items()}, tuple(payloads), payloads)

    def forecast_part(self, value: Json) -> object:
        return value["blobs"]["forecast"]

    def picked(self, value: Json) -> list[Option]:
        return list(_select(self._options, self._eligible).take(value["rows"]))


def read_eligible(payload: bytes, listed: str | None, load: Callable[[str], Catalogue]) -> Catalogue:
    """The options that an `eligible` payload stands for. `listed` is the catalogue of the task's job."""
    eligible = json.loads(payload)
    return _select(load(eligible.get("catalogue", listed)), eligible)


def _select(catalogue: Catalogue, eligible: Json) -> Catalogue:
    return catalogue.take(
        eligible["rows"] if "rows" in eligible else catalogue.rows_without(eligible["without"])
    )
