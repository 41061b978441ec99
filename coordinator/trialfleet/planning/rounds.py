"""Planning the rounds design."""

from trialfleet.planning.describing import describe_arms, describe_cost, describe_space
from trialfleet.planning.searching import SpacePlanner
from trialfleet.results.text import Block, count
from trialfleet_core.designs.registry import design_of
from trialfleet_core.designs.rounds.verdict import MIN_REPLICATES
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import STANDARD_ARMS


class RoundsPlanner(SpacePlanner):
    def bind(self) -> Json:
        fields, sample = super().bind(), self.study.design.sample
        if self.space.size is not None and self.space.size < sample:
            raise BadInput(
                f"[design] sample is {sample}, but there are only {self.space.size} options; lower it"
            )
        return fields

    def estimate(self, plan: Plan) -> Usage:
        design, keys, cost = design_of(plan), plan.design, self.binder.cost
        evaluations = design.evaluations
        if keys.reuse != "per-arm" and self.space.size is not None:
            most = self.space.size * (1 if keys.reuse == "per-run" else keys.replicates)
            evaluations -= max(design.search_evaluations - most, 0)
        each_round = sum((cost(arm.forecaster) for arm in plan.arms), Usage())
        measuring = (cost(plan.evaluator) + Usage(evaluations=1)) * evaluations
        forecasts = keys.rounds * keys.replicates * (2 if plan.same_in_batch else 1)
        return each_round * forecasts + measuring

    def check(self, plan: Plan, estimate: Usage) -> None:
        if self.space.listed is None:
            return
        keys, options = plan.design, len(self.space.listed)
        if estimate.evaluations > options and not plan.evaluator.traits.recorded:
            self.warnings.append(
                f"the design makes {estimate.evaluations:,} evaluations, which costs more than measuring "
                f"every one of the {options:,} options once"
            )
        if keys.sample + keys.rounds * keys.batch > options:
            self.warnings.append(f"each arm runs out of the {options:,} options before its last round")

    def describe_options(self, plan: Plan) -> Block:
        listed, drawn = (
            self.space.listed,
            f"not listed; each arm draws {plan.design.candidates:,} in each round",
        )
        title = f"Options: {drawn if listed is None else format(len(listed), ',')}"
        return describe_space(plan, self.space, title)

    def describe_design(self, plan: Plan, estimate: Usage) -> list[Block]:
        blocks = [describe_arms(plan), Block(cost_of_rounds(plan), paragraphs=describe_cost(plan, estimate))]
        if set(STANDARD_ARMS) <= {arm.name for arm in plan.arms} and plan.design.replicates >= MIN_REPLICATES:
            return blocks
        advice = (
            f"In rounds, a verdict needs the memory, placebo and neutral arms and at least {MIN_REPLICATES} "
            'replicates. With [design] kind = "async" and evaluations = 100, one search gives a verdict, and '
            "spends at most 30 of its evaluations on controls."
        )
        return [*blocks, Block("This study can never give a verdict.", paragraphs=[advice])]


def cost_of_rounds(plan: Plan) -> str:
    keys = plan.design
    rounds = f"{count(keys.rounds, 'round')} x {count(len(plan.arms), 'arm')} x {keys.batch} picks"
    confirming = f" + {design_of(plan).confirm_evaluations} to confirm" if keys.confirm else ""
    return f"Cost: {count(keys.replicates, 'replicate')} x ({keys.sample} sampled + {rounds}){confirming}"
