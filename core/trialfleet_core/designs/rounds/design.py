"""The rounds design."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import ClassVar

from trialfleet_core.designs.interface import SHARED_PHASES, Design, PhaseOrder, Read, Searched
from trialfleet_core.designs.rounds.replicate import Replicate
from trialfleet_core.designs.rounds.search import search_space
from trialfleet_core.designs.rounds.verdict import completed, judge
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Fork, Lane, Steps
from trialfleet_core.protocol.receipts import Receipt


class RoundsDesign(Design):
    phase_order: ClassVar[PhaseOrder] = {
        **SHARED_PHASES,
        "sample": {None: 0, "hold": 0},
        "evaluate": {"sample": 0, "allocate": 0},
        "hold": {"evaluate": 0},
        "reflect": {"evaluate": 1},
        "forecast": {"evaluate": 1, "reflect": 0},
        "allocate": {"forecast": 0},
    }
    picking_phases = frozenset({"sample", "allocate", "finalists", "choose"})
    reuses_results = True

    def search(self, jobs: Jobs, lane: Lane, read: Read) -> Steps[Searched]:
        plan, (space, earlier) = self.plan, self.read_space(read)
        return self.replicated(lane, lambda own: search_space(Replicate(plan, jobs, own), space, earlier))

    def replicated(self, lane: Lane, steps: Callable[[Lane], Steps[list[Evaluation]]]) -> Steps[Searched]:
        """Run `steps` in a lane of its own for each replicate, and then go on in the run's `lane`."""
        lanes = [Lane(replicate, lane.after) for replicate in range(self.plan.design.replicates)]
        found = yield Fork([steps(each) for each in lanes])
        lane.after = [output for each in lanes for output in each.after]
        evaluations = [evaluation for replicate in found for evaluation in replicate]
        return Searched(evaluations, any(each.second_look for each in lanes))

    @property
    def search_evaluations(self) -> int:
        design = self.plan.design
        return design.replicates * (design.sample + design.rounds * design.batch * len(self.plan.arms))

    def compared(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """The evaluations that the verdict ranks."""
        return completed(evaluations)

    def verdict(self, evaluations: Sequence[Evaluation], ended: Searched | None) -> Json:
        return judge(self.plan, self.compared(evaluations), exploratory=ended is None or ended.second_look)

    def interim_verdict(self, verdict: Json, active: bool) -> Json | None:
        """Its tests are valid for one look only, so a run that is still going shows none."""
        return verdict if verdict["replicates"] and not active else None

    def read_search(self, outputs: Sequence[tuple[Receipt, Json]], read: Read) -> list[Evaluation]:
        replicates: dict[int, list[Evaluation]] = defaultdict(list)
        for receipt, output in outputs:
            own = replicates[receipt.replicate or 0]
            if receipt.phase == "sample":  # a sample that is measured again replaces the one before
                own.clear()
            own += (self.read_pick(receipt, pick) for pick in output.get("picks", ()))
        return [one for replicate in sorted(replicates) for one in replicates[replicate]]

    def read_pick(self, receipt: Receipt, pick: Json) -> Evaluation:
        return Evaluation.from_pick(receipt, "evaluate", pick)
