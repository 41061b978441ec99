"""A run's findings in plain sentences, shared by everything that shows them to people."""

from collections.abc import Mapping

from trialfleet.results.text import count, number, span
from trialfleet_core.designs.rounds.verdict import MIN_REPLICATES
from trialfleet_core.digests import Json
from trialfleet_core.protocol.plan import Plan

_VERDICTS = {
    "helps": "Memory's picks were better on average than both the placebo's and those made without evidence.",
    "harms": "Memory's picks were worse on average than both the placebo's and those made without evidence.",
    "inconclusive": "Memory did not clearly beat, or lose to, both controls.",
}


def metrics(named: Mapping[str, float], plan: Plan) -> str:
    return ", ".join(f"{m.name} = {number(named[m.name])}" for m in plan.metrics if m.name in named)


def best_sentences(best: Json | None, plan: Plan) -> list[str]:
    """How far the best option's figures can be trusted, and whether it beats the baseline."""
    if best is None:
        return ["No option has succeeded within the limits."]
    if "cases" not in best:
        if plan.evaluator.traits.recorded or plan.evolve:
            return []
        return [
            "This is the best single measurement, so noise flatters it; design.confirm measures it again."
        ]
    interval = f" (90% interval {span(best['interval'])})" if best["interval"] else ""
    if best["confirmed"]:
        sentences = [f"Confirmed: the mean of {count(best['n'], 'fresh measurement')}{interval}."]
    else:
        repeats = plan.design.confirm.repeats if plan.design.confirm else 0
        cause = (
            f"only {best['n']} of {repeats} succeeded" if best["n"] < repeats else "their mean breaks a limit"
        )
        sentences = [f"Not confirmed by its fresh measurements: {cause}."]
    if best["cases"] == "sealed":
        sides = [metrics(best[key], plan) or "nothing" for key in ("search_metrics", "metrics")]
        sentences.append(f"On the search cases: {sides[0]}. On the sealed cases: {sides[1]}.")
    if "versus_baseline" in best:
        sentences.append(_baseline_sentence(best, best["versus_baseline"], plan))
    return sentences


def _baseline_sentence(best: Json, versus: Json, plan: Plan) -> str:
    baseline = "the starting tree" if plan.evolve else "the baseline"
    if versus["option"] == best["option"]:
        return f"No change: {baseline} is itself the best option."
    if versus["interval"] is None:
        side = baseline if versus["n"] < 2 else "the winner"
        return f"It cannot be compared with {baseline}: too few measurements of {side} succeeded."
    gain = f"gain in {plan.metrics[0].name} {number(versus['gain'])}, 90% interval {span(versus['interval'])}"
    comparison = f"{baseline} ({metrics(versus['metrics'], plan)}): {gain}."
    if versus["better"]:
        return f"It beats {comparison}"
    answer = "It is worse than" if versus["interval"][1] < 0 else "It is not shown to beat"
    advice = "The advice is no change." if versus["meets_limits"] else f"But {baseline} breaks a limit."
    return f"{answer} {comparison} {advice}"


def verdict_sentences(verdict: Json, plan: Plan, finished: bool) -> list[str]:
    """What the verdict means, and then what limits it."""
    if verdict["result"] != "untested":
        sentences = [_VERDICTS[verdict["result"]]]
        if plan.evolve:
            sentences.append("Every arm keeps its gains, so this is what feedback adds to selection alone.")
    elif not {"memory", "placebo", "neutral"} <= {arm.name for arm in plan.arms}:
        return ["Whether memory helps can be tested only with the memory, placebo and neutral arms."]
    else:
        have = f"this run has {verdict['replicates']} with picks"
        return [f"A verdict needs at least {MIN_REPLICATES} replicates, and {have}; use 10 or more."]
    if not finished:
        sentences.append(
            "Exploratory: the run is unfinished, and only rounds that every arm completed count."
        )
    elif verdict["exploratory"]:
        sentences.append(
            "Exploratory: it reuses outcomes that already gave a verdict, so this is a second look."
        )
    if verdict["recorded_values"]:
        sentences.append("It is about these recorded values, noise included.")
    if verdict["notes"]:
        sentences.append(
            "Notes were part of the evidence; one that names its option can tell the placebo the truth."
        )
    return sentences
