"""Planning the async design for a repository."""

from trialfleet.planning.describing import describe_cost
from trialfleet.planning.earlier import Flags
from trialfleet.planning.earlier_candidates import TreeSource
from trialfleet.planning.evolve import TreePlanner
from trialfleet.planning.paced import PacedPlanner
from trialfleet.results.history import History
from trialfleet.results.presentation.async_evolve import describe_parents
from trialfleet.results.text import Block, count
from trialfleet_core.designs.async_evolve.design import AsyncEvolveDesign
from trialfleet_core.designs.async_evolve.selection import DRIFT_EVERY
from trialfleet_core.digests import Json, encode
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.usage import Usage


class AsyncEvolvePlanner(PacedPlanner, TreePlanner):
    unit = "candidate"

    def bind_plugins(self) -> Json:
        fields = TreePlanner.bind(self)
        if self.study.memory:
            found = [one for run in self.study.memory.runs for one in self.earlier.experiments(run)]
            fields["earlier_results"] = self.binder.keep(encode(found))
        return fields

    def source(self, run: History, plan: Plan, flags: Flags) -> TreeSource:
        return TreeSource(run, plan, self.binder, flags)

    def _unpaid(self, plan: Plan) -> int:
        return max((plan.design.evaluations or 0) - self._inherited.kept, 0)

    def to_pay(self, plan: Plan) -> str:
        if unpaid := self._unpaid(plan):
            return (
                f"At most {count(unpaid, 'more candidate')} will be paid for, and retests and confirmation."
            )
        return "No more candidates will be proposed; raise [design] evaluations to search on."

    def estimate(self, plan: Plan) -> Usage:
        """It leaves out the retests, whose number depends on what is proposed."""
        design, unpaid = AsyncEvolveDesign(plan), self._unpaid(plan)
        start = not (plan.inheritance and plan.inheritance.picks)
        incumbents = unpaid // DRIFT_EVERY if plan.design.retests else 0
        return self.cost_of(plan, unpaid, start + unpaid + incumbents + design.confirm_evaluations)

    def check(self, plan: Plan, estimate: Usage) -> None:
        super().check(plan, estimate)
        self.warnings += self.ending_warnings(plan, runs_out=False)
        for table in sorted(self.study.model_fields_set & {"forecaster", "allocator"}):
            self.warnings.append(f'[{table}] has no effect: with kind = "async", every proposal is measured')

    def describe_design(self, plan: Plan, estimate: Usage) -> list[Block]:
        rows = [
            ("parents", describe_parents(plan)),
            *self.pace_rows(plan),
            ("ends", self.endings(plan) or "when it is finished"),
        ]
        cost = describe_cost(plan, estimate, ", before retests")
        if plan.design.retests:
            cost.insert(1, f"and up to {2 * plan.design.retests} more for each apparent gain")
        return [
            Block("Design: async", rows),
            Block("Cost:", paragraphs=cost if plan.design.evaluations else ["no limit but the [budget]"]),
        ]
