"""Counting outcomes by status, and grouping failures by cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from trialfleet.results.text import Block, count, first_line
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Status
from trialfleet_core.space.options import Params

_CAUSES_IN_SUMMARY = 3
_CAUSE_CHARACTERS = 200
_DIGIT = re.compile(r"\d")
_WORDS = {"ok": "succeeded", "failed": "failed", "timeout": "timed out"}


@dataclass(frozen=True)
class FailureGroup:
    """`message` is the first of its kind, and `shared` the values that all its options have."""

    kind: str
    message: str
    times: int
    example: Params
    shared: Params


def group_failures(failures: Iterable[tuple[str, str, Params]]) -> list[FailureGroup]:
    """Group by the message's first line, commonest first. Numbers in what it quotes are ignored."""
    groups = defaultdict(list)
    for kind, message, params in failures:
        own, _, quoted = first_line(message).partition(": ")
        groups[kind, own, tuple("0" if _DIGIT.search(word) else word for word in quoted.split())].append(
            (message, params)
        )
    found = []
    for (kind, _, _), members in groups.items():
        message, example = members[0]
        shared = {
            name: value
            for name, value in example.items()
            if all(params.get(name) == value for _, params in members)
        }
        found.append(
            FailureGroup(kind, message, len(members), example, shared if len(shared) < len(example) else {})
        )
    return sorted(found, key=lambda group: -group.times)


def tally(evaluations: Sequence[Evaluation]) -> Json:
    """The summary's fields `outcomes` and `failure_causes`."""
    outcomes = [one.outcome for one in evaluations if one.outcome]
    counts = Counter(outcome.status for outcome in outcomes)
    groups = group_failures(
        (o.status, o.reason or "no reason was recorded", {}) for o in outcomes if o.status != "ok"
    )
    return {
        "outcomes": {status: counts[status] for status in get_args(Status)},
        "failure_causes": [
            {"status": group.kind, "reason": group.message, "count": group.times}
            for group in groups[:_CAUSES_IN_SUMMARY]
        ],
    }


def outcome_counts(summary: Json) -> str:
    """Such as " (8 succeeded, 30 failed)", or nothing if every evaluation succeeded."""
    counts = ", ".join(f"{n:,} {_WORDS[status]}" for status, n in summary["outcomes"].items() if n)
    return f" ({counts})" if summary["failure_causes"] else ""


def cause_rows(causes: Iterable[tuple[int, str]]) -> list[tuple[str, str]]:
    return [(f"{times:,} x", first_line(message)[:_CAUSE_CHARACTERS]) for times, message in causes]


def failure_blocks(summary: Json) -> list[Block]:
    if not (causes := summary["failure_causes"]):
        return []
    rows = cause_rows((cause["count"], cause["reason"]) for cause in causes)
    if others := summary["evaluations"] - summary["outcomes"]["ok"] - sum(cause["count"] for cause in causes):
        rows.append(("", f"and {count(others, 'more failure')} with other causes"))
    return [Block(f"Failures (`trialfleet logs {summary['run']} --failed` shows their output):", rows)]
