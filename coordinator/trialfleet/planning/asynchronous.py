"""Planning the async design."""

import math

from trialfleet.planning.describing import describe_cost, describe_space
from trialfleet.planning.earlier import Flags
from trialfleet.planning.inheritance import SpaceSource
from trialfleet.planning.paced import PacedPlanner
from trialfleet.planning.pruning import check_prune, describe_prune
from trialfleet.planning.searching import SpacePlanner
from trialfleet.results.history import History
from trialfleet.results.text import Block, count, values
from trialfleet_core.designs.asynchronous.comparisons import COMPARED_PICKS, CONTROL_ARMS
from trialfleet_core.designs.asynchronous.design import AsyncDesign
from trialfleet_core.designs.asynchronous.search import PAID_BATCH
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.options import Params, spelling
from trialfleet_core.study.spec import DesignSpec

MANUAL_PARALLEL = 5
"""How many rows of a lab sheet are open at a time, unless the study says."""


class AsyncPlanner(PacedPlanner, SpacePlanner):
    takes_partial_results = True

    def bind_plugins(self) -> Json:
        # Plug-ins size their prompts and estimate their cost by `batch` and `rounds`.
        rounds = math.ceil((self.study.design.evaluations or 100) / PAID_BATCH)
        design = self.study.design.model_copy(update={"batch": PAID_BATCH, "rounds": rounds})
        self.study = self.study.model_copy(update={"design": design})
        return SpacePlanner.bind(self)

    def plan_keys(self) -> DesignSpec:
        return super().plan_keys().model_copy(update={"first": self._first()})

    def _first(self) -> tuple[Params, ...]:
        keys = self._keys
        options = [
            self.space.option(one, f"[design] first, option {n}") for n, one in enumerate(keys.first, 1)
        ]
        for option, inside in zip(options, self.space.contains(options), strict=True):
            if not inside:
                rule = self.space.broken_constraint(option)
                problem = f"breaks [options] constraints, {rule}" if rule else "is not among the [options]"
                raise BadInput(f"[design] first has {values(option.params)}, which {problem}")
        distinct = {option.id: option.params for option in options}
        if len(distinct) < len(options):
            raise BadInput("[design] first has one option twice; keep one")
        if keys.evaluations is not None and len(options) > keys.evaluations:
            raise BadInput(
                f"[design] first has {len(options)} options, but evaluations is {keys.evaluations}"
            )
        return tuple(distinct.values())

    def config(self) -> Json:
        manual = self.study.evaluator.get("kind") == "manual"
        return super().config() | {"parallel": self._keys.parallel or (MANUAL_PARALLEL if manual else None)}

    def source(self, run: History, plan: Plan, flags: Flags) -> SpaceSource:
        return SpaceSource(run, plan, self.binder, self.space, flags)

    def to_pay(self, plan: Plan) -> str:
        if unpaid := self._unpaid(plan) + AsyncDesign(plan).confirm_evaluations:
            return f"At most {count(unpaid, 'evaluation')} will be paid for."
        return "0 evaluations will be paid for; raise [design] evaluations to search on."

    def _unpaid(self, plan: Plan) -> int:
        """How many evaluations of the search are still to be made, or 0 if that has no limit."""
        left = max((plan.design.evaluations or 0) - self._inherited.kept, 0)
        return left if self.space.size is None else min(left, self.space.size)

    def estimate(self, plan: Plan) -> Usage:
        unpaid, cost = self._unpaid(plan), self.binder.cost
        guided = max(unpaid - max(plan.design.sample - self._inherited.kept, 0), 0)
        forecasts = math.ceil(guided / COMPARED_PICKS) * (2 if plan.same_in_batch else 1)
        forecasts += min(len(CONTROL_ARMS) * plan.design.control_budget, len(CONTROL_ARMS) * forecasts)
        measuring = (cost(plan.evaluator) + Usage(evaluations=1)) * (
            unpaid + AsyncDesign(plan).confirm_evaluations
        )
        return cost(plan.arms[0].forecaster) * forecasts + measuring

    def check(self, plan: Plan, estimate: Usage) -> None:
        self.warnings += check_prune(plan)
        self.warnings += self.ending_warnings(plan, runs_out=self.space.listed is not None)
        for name in plan.same_in_batch:
            if len({spelling(one.get(name)) for one in plan.design.first}) > 1:
                self.warnings.append(
                    f'the options of [design] first differ in "{name}", which is in [options] same_in_batch; '
                    "they are measured as written"
                )

    def describe_options(self, plan: Plan) -> Block:
        listed, drawn = (
            self.space.listed,
            f"not listed; {plan.design.candidates:,} are drawn for each decision",
        )
        title = f"Options: {drawn if listed is None else format(len(listed), ',')}"
        return describe_space(plan, self.space, title)

    def describe_design(self, plan: Plan, estimate: Usage) -> list[Block]:
        keys = plan.design
        rows = [
            (
                "starts with",
                f"{count(len(keys.first), 'given option')}, " * bool(keys.first)
                + f"a sample of {keys.sample:,}",
            ),
            ("forecaster", plan.arms[0].forecaster.kind),
            *self.pace_rows(plan),
            *describe_prune(plan),
            ("ends", self.endings(plan) or "when it is finished, or runs out of options"),
        ]
        cost = describe_cost(plan, estimate) if keys.evaluations else ["no limit but the [budget]"]
        return [Block("Design: async", rows), Block("Cost:", paragraphs=cost)]
