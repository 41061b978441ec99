"""Planning the async design."""

import math

from trialfleet.planning.describing import describe_cost, describe_space
from trialfleet.planning.earlier import Flags
from trialfleet.planning.inheritance import Inherited, inherit
from trialfleet.planning.pruning import check_prune, describe_prune
from trialfleet.planning.searching import SpacePlanner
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
_FEWEST_COMPARISONS = 6
"""With fewer, no e-value can reach 20, even if memory wins them all."""


class AsyncPlanner(SpacePlanner):
    takes_partial_results = True
    _inherited: Inherited

    def bind(self) -> Json:
        version = self.study.evaluator.get("version")
        if isinstance(version, bool) or not isinstance(version, str | int | float | None):
            raise BadInput(f"[evaluator] version is {version!r:.60}, but should be text or a number")
        evaluator = {key: value for key, value in self.study.evaluator.items() if key != "version"}
        # Plug-ins size their prompts and estimate their cost by `batch` and `rounds`.
        rounds = math.ceil((self.study.design.evaluations or 100) / PAID_BATCH)
        design = self.study.design.model_copy(update={"batch": PAID_BATCH, "rounds": rounds})
        self._keys, self.study = (
            self.study.design,
            self.study.model_copy(update={"evaluator": evaluator, "design": design}),
        )
        return super().bind() | {"evaluator_version": None if version is None else str(version)}

    def plan_keys(self) -> DesignSpec:
        outside_id = {key: DesignSpec.model_fields[key].default for key in ("parallel", "failures")}
        return self._keys.model_copy(update={**outside_id, "first": self._first()})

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
        return {
            "parallel": self._keys.parallel or (MANUAL_PARALLEL if manual else None),
            "failures": self._keys.failures,
        }

    def follow(self, plan: Plan, flags: Flags) -> Plan:
        self._inherited = found = inherit(plan, self.binder, self.space, self.earlier.named(plan.name), flags)
        self.supersedes = found.supersedes
        plan = plan.model_copy(update={"inheritance": found.inheritance})
        self.notices += found.notices
        if found.notices and not found.continues:
            self.notices.append(self._to_pay(plan))
        return plan

    def _to_pay(self, plan: Plan) -> str:
        if plan.design.evaluations is None:
            return "It goes on until it is stopped, and every further evaluation will be paid for."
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
        keys = plan.design
        if (
            not (keys.evaluations or keys.patience or keys.minutes or keys.stop_at is not None)
            and self.space.listed is None
        ):
            self.warnings.append(
                "[design] has none of evaluations, patience, minutes and stop_at, so the search goes on "
                "until `trialfleet finish` ends it"
            )
        for name in plan.same_in_batch:
            if len({spelling(one.get(name)) for one in keys.first}) > 1:
                self.warnings.append(
                    f'the options of [design] first differ in "{name}", which is in [options] same_in_batch; '
                    "they are measured as written"
                )
        first = plan.metrics[0]
        if first.target and keys.stop_at is not None and abs(keys.stop_at) < first.quantity(keys.stop_at):
            self.warnings.append(
                f"[design] stop_at is a value of {first.name}, so the search ends within "
                f"{first.quantity(keys.stop_at):g} of its target; to end within {abs(keys.stop_at):g}, "
                f"write {first.target + keys.stop_at:.12g}"
            )
        needed = _FEWEST_COMPARISONS * len(CONTROL_ARMS)
        room = keys.sample + _FEWEST_COMPARISONS * COMPARED_PICKS + needed
        if 0 < keys.control_budget < needed or (keys.control_budget and (keys.evaluations or room) < room):
            self.warnings.append(
                f"a verdict needs [design] controls of at least {needed} and evaluations of at least {room}, "
                "and usually 30 and 100; set controls = 0 to spend nothing on it"
            )

    def describe_options(self, plan: Plan) -> Block:
        listed, drawn = (
            self.space.listed,
            f"not listed; {plan.design.candidates:,} are drawn for each decision",
        )
        title = f"Options: {drawn if listed is None else format(len(listed), ',')}"
        return describe_space(plan, self.space, title)

    def describe_design(self, plan: Plan, estimate: Usage) -> list[Block]:
        keys, parallel, first = plan.design, self.config()["parallel"], plan.metrics[0]
        ends = [
            keys.evaluations and f"after {count(keys.evaluations, 'evaluation')}",
            keys.stop_at is not None and f"when {first.label} reaches {first.quantity(keys.stop_at):g}",
            keys.patience and f"after {count(keys.patience, 'evaluation')} without a new best",
            keys.minutes and f"after {keys.minutes:g} minutes",
        ]
        controls = (
            f"at most {count(keys.control_budget, 'evaluation')}"
            if keys.control_budget
            else "none, so no verdict"
        )
        rows = [
            (
                "starts with",
                f"{count(len(keys.first), 'given option')}, " * bool(keys.first)
                + f"a sample of {keys.sample:,}",
            ),
            ("forecaster", plan.arms[0].forecaster.kind),
            ("at once", f"at most {parallel:,}" if parallel else "as many as there are slots"),
            ("controls", controls),
            *describe_prune(plan),
            (
                "ends",
                ", or ".join(end for end in ends if isinstance(end, str))
                or "when it is finished, or runs out of options",
            ),
        ]
        cost = describe_cost(plan, estimate) if keys.evaluations else ["no limit but the [budget]"]
        return [Block("Design: async", rows), Block("Cost:", paragraphs=cost)]
