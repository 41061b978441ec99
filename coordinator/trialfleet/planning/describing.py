"""The parts of what `check` prints that designs share."""

from trialfleet.results.text import Block, count, few, number
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.conditions import describe_condition
from trialfleet_core.space.options import Column
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import Metric
from trialfleet_workers.gateway.binding import max_gateway_usage


def describe_space(plan: Plan, space: Space, title: str) -> Block:
    rows = [
        (column.name, kind, values + (f"; when {describe_condition(column)}" if column.when else ""))
        for column in space.columns
        for kind, values in [_describe_values(column)]
    ]
    rules = dict.fromkeys(f"Every option meets {one.rule}." for one in space.constraints)
    shared = f"Picks that are made together have the same {' and '.join(plan.same_in_batch)}."
    return Block(title, rows, [*rules, shared] if plan.same_in_batch else list(rules))


def _describe_values(column: Column) -> tuple[str, str]:
    if (span := column.range) is not None:
        scale = "".join(
            [", log" * span.log, ", integer" * span.integer, f", step {span.step}" * bool(span.step)]
        )
        return "range", f"{number(span.min)} to {number(span.max)}{scale}"
    levels = few(column.levels, lambda level: "(missing)" if level is None else f"{level!s:.24}")
    described = f", {count(len(column.descriptors[0]), 'descriptor')}" if column.descriptors else ""
    return column.kind, f"{count(len(column.levels), 'level')}{described}: {levels}"


def describe_metrics(plan: Plan) -> Block:
    return Block("Metrics:", [_metric(metric, metric is plan.metrics[0]) for metric in plan.metrics])


def _metric(metric: Metric, primary: bool) -> tuple[str, str]:
    limits = {"at least": metric.at_least, "at most": metric.at_most}
    words = [metric.aim, *(f"{word} {limit:g}" for word, limit in limits.items() if limit is not None)]
    return metric.name, ", ".join(words) + " (primary)" * primary


def describe_arms(plan: Plan, forecasts: bool = True) -> Block:
    rows = [
        (arm.name, f"evidence: {arm.evidence}", f"forecaster: {arm.forecaster.kind}") for arm in plan.arms
    ]
    return Block("Arms:", [row if forecasts else row[:2] for row in rows])


def describe_cost(plan: Plan, estimate: Usage, proviso: str = "") -> list[str]:
    lines = [f"at most {count(estimate.evaluations, 'evaluation')} by the {plan.evaluator.kind} evaluator"]
    if estimate.model_calls:
        lines.append(f"at most {_model_use(estimate)}{proviso}, if no reply has to be asked for again")
    if (traits := plan.evaluator.traits).reserves == "once it calls":
        rest = estimate - max_gateway_usage(traits.data) * estimate.evaluations
        lines.append(
            f"at most {_model_use(rest)} if the evaluator calls no model; [gateway.evaluator] "
            "model_calls = 0 makes sure of that"
        )
    return lines


def _model_use(usage: Usage) -> str:
    money = f", ${usage.usd:.2f}" if usage.usd else ""
    return f"{count(usage.model_calls, 'model call')}, {count(usage.tokens, 'token')}{money}"
