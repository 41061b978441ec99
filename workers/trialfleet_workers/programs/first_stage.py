"""Measuring a candidate on a few cases, to save the full evaluation if it is worse than its parent."""

import math
from collections.abc import Callable
from dataclasses import replace

from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.programs.program import Invocation

Measure = Callable[[Invocation, EvaluateRequest, Context], Outcome]


def settled_by_first_stage(
    measure: Measure, call: Invocation, request: EvaluateRequest, context: Context
) -> Outcome | None:
    """The evaluation's outcome, or `None` if the full measurement is still to be made."""
    if not (before := (request.first_stage or {}).get("cases")):
        return None
    outcome = measure(replace(call, input={**call.input, "only": sorted(before)}), request, context)
    # A program that ignores `only` has made the full measurement. A scorer that ignores it may have counted
    # the cases that the program left out as wrong.
    if "scorer" not in context.data and outcome.cases.keys() > before.keys():
        return outcome
    if outcome.status != "ok" and not outcome.cases:
        return outcome
    scores = outcome.case_scores
    if not scores.keys() >= before.keys():
        return None
    ours, theirs = math.fsum(scores[name] for name in before), math.fsum(before.values())
    if ours >= theirs or math.isclose(ours, theirs):
        return None
    reason = f"it scored {ours:.6g} on the first stage's cases, and its parent {theirs:.6g}"
    return Outcome("pruned", {}, outcome.notes, reason, cases={name: outcome.cases[name] for name in before})
