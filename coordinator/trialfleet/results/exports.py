"""A run's evaluations as lines of JSON, and as the rows of a table."""

import json
from collections.abc import Iterable, Sequence

from trialfleet.ledger.records import ACTIVE
from trialfleet.results.history import History
from trialfleet_core.designs.asynchronous.picks import InheritedPick
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import Json
from trialfleet_core.protocol.cases import CASES
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import WALL_SECONDS
from trialfleet_core.space.options import fold
from trialfleet_core.study.spec import objectives

OTHER_VALUES = "other_values"
_PLACE = ("phase", "replicate", "round", "arm", "option")


def evaluation_lines(history: History, after: int = 0) -> list[Json]:
    """The lines of `trialfleet export`, skipping the first `after`.

    While a paced search is active, its lines are only ever appended. So they do not yet say whether they are
    on the Pareto front.
    """
    design = history.design
    arrival = {key: number for number, key in enumerate(history.results)}
    picks = design.exported(history.picks, arrival, active=history.row.state in ACTIVE)
    lines = [
        design.export_line(one, history.times(one.key)) | _other_values(one, history) for one in picks[after:]
    ]
    if design.paced or history.plan.evaluator.settings.get("artifacts"):
        for line, one in zip(lines, picks[after:], strict=True):
            line["artifacts"] = artifacts.listed() if (artifacts := history.artifacts(one)) else []
    if len(objectives(history.plan.metrics)) > 1:
        if design.paced and history.row.state in ACTIVE:
            return [line | {"pareto": None} for line in lines]
        front = {member["option"] for member in history.findings["pareto"]}
        for line in lines:
            line["pareto"] = line["option"] in front and line["status"] == "ok"
    return lines


def _other_values(pick: Evaluation, history: History) -> Json:
    """The field for what the evaluator returned besides the metrics, unless that is nothing."""
    given: Json = {}
    if isinstance(pick, InheritedPick):
        given = pick.other_values
    elif (result := history.results.get(pick.key)) and OTHER_VALUES.encode() in result.body:
        given = result.value.get(OTHER_VALUES, {})
    values = {name: value for name, value in given.items() if name != WALL_SECONDS}
    return {OTHER_VALUES: values} if values else {}


def flattened(history: History, lines: Sequence[Json]) -> tuple[list[str], list[Json]]:
    """Column names and rows.

    A parameter or metric that is named like another column gets its group as a prefix, unless that column is
    one of the design's `added_fields`, which then gets the prefix "trialfleet.". The evaluator's other
    values come last, and give way to every other column.
    """
    # Scores by case do not fit in a cell, and have a table of their own.
    lines = [{k: v for k, v in line.items() if k != CASES or isinstance(v, str)} for line in lines]
    plan = history.plan
    fixed, added = (*_PLACE, "status", "reason", "notes"), design_of(plan).added_fields
    others = [
        key
        for key in dict.fromkeys(k for line in lines for k in line)
        if key not in (*fixed, "params", "metrics", OTHER_VALUES)
    ]
    taken = {*fixed, *others}.difference(added)

    def columns(group: str, names: Iterable[str]) -> dict[str, str]:
        return {name: f"{group}.{name}" if fold(name) in taken else name for name in names}

    # A parameter has its column even if no line has it yet, as when its condition has never held.
    declared = history.design.read_space(history.payload)[0].columns if plan.space else ()
    found = (name for line in lines for name in line["params"])
    params = columns("params", dict.fromkeys([*found, *(column.name for column in declared)]))
    metrics = columns("metrics", (metric.name for metric in plan.metrics))
    users = {fold(name) for name in (*params.values(), *metrics.values())}
    own = {key: f"trialfleet.{key}" if key in users else key for key in others}
    used = users | {fold(name) for name in (*fixed, *own.values())}
    returned = dict.fromkeys(name for line in lines for name in line.get(OTHER_VALUES, ()))
    extra = {name: f"{OTHER_VALUES}.{name}" if fold(name) in used else name for name in returned}
    rows = [
        {key: line[key] for key in fixed if key in line}
        | {own[key]: _cell(line[key]) for key in others if key in line}
        | {params[name]: value for name, value in line["params"].items()}
        | {metrics[name]: value for name, value in line["metrics"].items()}
        | {extra[name]: value for name, value in line.get(OTHER_VALUES, {}).items()}
        for line in lines
    ]
    names = [*_PLACE, *params.values(), "status", *metrics.values(), "reason", "notes", *own.values()]
    return [*names, *extra.values()], rows


def _cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict | list) else value
