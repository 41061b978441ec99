"""Grouping failures by cause, and putting a run's outcomes into words."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from trialfleet.results.text import Block, count, first_line
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.space.options import Params

_CAUSES_IN_SUMMARY = 3
_CAUSE_CHARACTERS = 200
_DIGIT = re.compile(r"\d")
_ERROR_CODE = re.compile(
    r"(?:status|code|error|errno|signal|exit|http(?:/[\d.]+)?|returned|answered)\W{0,4}\d+\b(?!\.\d)"
    r"|\b[45]\d\d(?=:? (?-i:[A-Z]))",  # as in "429 Too Many Requests"
    re.IGNORECASE,
)
_WORDS = {"ok": "succeeded", "pruned": "pruned", "failed": "failed", "timeout": "timed out"}


@dataclass(frozen=True)
class FailureGroup:
    """`message` is the first of its kind, and `shared` the values that all its options have."""

    kind: str
    message: str
    members: list[int]
    """Their positions among the failures that were grouped."""
    shared: Params
    varies: bool
    """Whether the first lines of their messages differ, in the numbers that they quote."""

    @property
    def times(self) -> int:
        return len(self.members)


def group_failures(failures: Iterable[tuple[str, str, Params]]) -> list[FailureGroup]:
    """Group by the message's first line, commonest first."""
    given, groups, pattern_of = list(failures), defaultdict(list), cache(_pattern)
    for place, (kind, message, _) in enumerate(given):
        groups[kind, pattern_of(first_line(message))].append(place)
    found = []
    for (kind, _), members in groups.items():
        _, message, example = given[members[0]]
        shared = {
            name: value
            for name, value in example.items()
            if all(given[place][2].get(name) == value for place in members)
        }
        varies = len({first_line(given[place][1]) for place in members}) > 1
        found.append(
            FailureGroup(kind, message, members, shared if len(shared) < len(example) else {}, varies)
        )
    return sorted(found, key=lambda group: -group.times)


def _pattern(line: str) -> tuple[str, ...]:
    """The line without the numbers in what it quotes, apart from those that name the error."""
    own, _, quoted = line.partition(": ")
    words = ("0" if _DIGIT.search(word) else word for word in quoted.split())
    return own, *words, *_ERROR_CODE.findall(quoted)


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
