"""A run's evaluations as lines of JSON, and as the rows of a table."""

import json
from collections.abc import Sequence

from trialfleet.results.history import History
from trialfleet_core.digests import Json
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.space.options import fold

_PLACE = ("phase", "replicate", "round", "arm", "option")


def evaluation_lines(history: History) -> list[Json]:
    """The lines of `trialfleet export`."""
    lines = history.design.export_lines(history.picks)
    if len(history.plan.metrics) > 1:
        front = {member["option"] for member in history.findings["pareto"]}
        for line in lines:
            line["pareto"] = line["option"] in front and line["status"] == "ok"
    return lines


def flattened(plan: Plan, lines: Sequence[Json]) -> tuple[list[str], list[Json]]:
    """Column names and rows. A parameter or metric named like another column gets its group as a prefix."""
    fixed = (*_PLACE, "status", "reason", "notes")
    others = [
        key
        for key in dict.fromkeys(k for line in lines for k in line)
        if key not in (*fixed, "params", "metrics")
    ]
    taken = {*fixed, *others}

    def columns(group: str, names: Sequence[str]) -> dict[str, str]:
        return {name: f"{group}.{name}" if fold(name) in taken else name for name in names}

    params = columns("params", list(dict.fromkeys(name for line in lines for name in line["params"])))
    metrics = columns("metrics", [metric.name for metric in plan.metrics])
    rows = [
        line
        | {key: json.dumps(line[key]) for key in others if isinstance(line.get(key), dict)}
        | {params[name]: value for name, value in line["params"].items()}
        | {metrics[name]: value for name, value in line["metrics"].items()}
        for line in lines
    ]
    return [*_PLACE, *params.values(), "status", *metrics.values(), "reason", "notes", *others], rows
