"""Checking and describing a study's `[prune]` table."""

from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import WALL_SECONDS
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.steps import STEP
from trialfleet_core.study.spec import objectives


def check_prune(plan: Plan) -> list[str]:
    """Refuse a table that could never prune anything, and return warnings."""
    if plan.prune is None:
        return []
    evaluator, first = plan.evaluator, plan.metrics[0].name
    if evaluator.traits.manual or evaluator.traits.recorded or evaluator.traits.cheap:
        raise BadInput(f'[prune] needs steps, and an evaluator of kind "{evaluator.kind}" reports none')
    if first in (WALL_SECONDS, STEP):
        raise BadInput(f'[prune] judges by the first metric, which cannot be "{first}"; put another first')
    if len(objectives(plan.metrics)) > 1:
        return [f"[prune] judges by {first} alone, so it may stop options that are best on another metric"]
    return []


def describe_prune(plan: Plan) -> list[tuple[str, str]]:
    """The row that `check` prints, if the study prunes."""
    if (prune := plan.prune) is None:
        return []
    second = prune.rung_after(prune.grace)
    rungs = f"{prune.grace:,}, {second:,}, {prune.rung_after(second):,}, ..."
    return [("prunes", f"by {plan.metrics[0].name} at steps {rungs}; about 1 in {prune.factor:g} goes on")]
