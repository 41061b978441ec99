"""Grouping failures by cause, and putting a run's outcomes into words."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trialfleet.results.text import Block, count, first_line
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.space.options import Params

_CAUSES_IN_SUMMARY = 3
_CAUSE_CHARACTERS = 200
_DIGIT = re.compile(r"\d")
_WORDS = {"ok": "succeeded", "pruned": "pruned", "failed": "failed", "timeout": "timed out"}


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


def failure_causes(evaluations: Iterable[Evaluation]) -> list[Json]:
    """The commonest causes, as the summary lists them."""
    failed = (one.outcome for one in evaluations if one.outcome and one.outcome.is_failure)
    groups = group_failures((one.status, one.reason or "no reason was recorded", {}) for one in failed)
    return [
        {"status": one.kind, "reason": one.message, "count": one.times} for one in groups[:_CAUSES_IN_SUMMARY]
    ]


def failure_count(findings: Json) -> int:
    return int(findings["outcomes"]["failed"] + findings["outcomes"]["timeout"])


def outcome_counts(summary: Json) -> str:
    """Such as " (8 succeeded, 30 failed)", or nothing if every evaluation succeeded."""
    found = summary["outcomes"]
    counts = ", ".join(f"{found[status]:,} {word}" for status, word in _WORDS.items() if found.get(status))
    return f" ({counts})" if found["ok"] < summary["evaluations"] else ""


def cause_rows(causes: Iterable[tuple[int, str]]) -> list[tuple[str, str]]:
    return [(f"{times:,} x", first_line(message)[:_CAUSE_CHARACTERS]) for times, message in causes]


def failure_blocks(summary: Json) -> list[Block]:
    if not (causes := summary["failure_causes"]):
        return []
    rows = cause_rows((cause["count"], cause["reason"]) for cause in causes)
    if others := failure_count(summary) - sum(cause["count"] for cause in causes):
        rows.append(("", f"and {count(others, 'more failure')} with other causes"))
    return [Block(f"Failures (`trialfleet logs {summary['run']} --failed` shows their output):", rows)]
