"""Failures grouped by cause: evaluations that did not succeed, and attempts that gave no result."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trialfleet.ledger.records import AttemptState
from trialfleet.report.data import ReportData, ReportSection
from trialfleet_core.designs.evolve.candidates import candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.space.options import Params

_CAUSES_SHOWN = 12
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class FailureGroup:
    """`message` is the first of its kind, and `shared` the values that all its options have."""

    kind: str
    message: str
    times: int
    example: Params
    shared: Params


def section(run: ReportData) -> ReportSection | None:
    failed = causes(
        [
            (
                one.outcome.status,
                one.outcome.reason or "no reason was recorded",
                run.shown.described(one.option.id, one.option.params),
            )
            for one in run.history.picks
            if one.outcome and one.outcome.status != "ok"
        ]
    )
    task_errors: list[tuple[str, str, Params]] = []
    for attempt in run.history.attempts:
        task_errors += ((task_error.kind.value, task_error.message, {}) for task_error in attempt.task_errors)
        if attempt.state == AttemptState.LOST:
            task_errors.append(("lost", "its worker or the broker went silent", {}))
    if not (run.summary["evaluations"] or task_errors):
        return None
    crashes = sum(
        one.decision == Decision.CRASH and (one.outcome is None or one.outcome.status == "ok")
        for one in candidates_in(run.history.picks)
    )
    content = {
        "failed": failed,
        "task_errors": causes(task_errors),
        "most": _CAUSES_SHOWN,
        "crashes": crashes,
    }
    return ReportSection("failures", "Failures", content)


def causes(failures: Sequence[tuple[str, str, Params]]) -> list[FailureGroup]:
    """Commonest first. A message's own words precede its colon; in what it quotes, numbers do not count."""
    groups = defaultdict(list)
    for kind, message, params in failures:
        own, _, quoted = message.partition(": ")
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
    return sorted(found, key=lambda cause: -cause.times)
