"""Failures grouped by cause: evaluations that did not succeed, and attempts that gave no result."""

from collections.abc import Collection

import numpy as np

from trialfleet.ledger.records import Attempt, AttemptState
from trialfleet.report.data import ReportData, ReportSection
from trialfleet.results.failures import group_failures
from trialfleet_core.designs.evolve.candidates import candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.errors import FaultKind
from trialfleet_core.space.options import Params

LISTED_IN_REPORT, LISTED_LIVE = 5000, 300
_OUTPUTS_SHOWN = 300


def section(run: ReportData) -> ReportSection | None:
    table = run.table
    rows = np.flatnonzero(table.failed).tolist()
    outcomes = [outcome for row in rows if (outcome := table.rows[row].outcome)]
    failed = group_failures(
        (outcome.status, outcome.reason or "no reason was recorded", table.params[row])
        for row, outcome in zip(rows, outcomes, strict=True)
    )
    task_errors: list[tuple[str, str, Params]] = [
        (*error, {}) for attempt in run.history.attempts for error in errors_of(attempt)
    ]
    if not (run.summary["evaluations"] or task_errors):
        return None
    crashes = sum(
        one.decision == Decision.CRASH and not (one.outcome and one.outcome.is_failure)
        for one in candidates_in(run.history.picks)
    )
    most = LISTED_LIVE if run.live else LISTED_IN_REPORT
    each = most if len(rows) <= most else max(most // len(failed), 1)
    content = {
        "failed": [(cause, [rows[place] for place in cause.members[:each]]) for cause in failed[:most]],
        "total": len(rows),
        "measured": int((table.succeeded | table.failed | table.pruned).sum()),
        "rarer": sum(cause.times for cause in failed[most:]),
        "all_outputs": len(rows) <= _OUTPUTS_SHOWN,
        "task_errors": group_failures(task_errors)[:LISTED_LIVE],
        "crashes": crashes,
    }
    return ReportSection("failures", "Failures", content)


def errors_of(attempt: Attempt, keys: Collection[str] | None = None) -> list[tuple[str, str]]:
    """The kind and message of each different error of an attempt, or of its tasks with these keys."""
    if attempt.state is AttemptState.LOST:
        said = (error.message for error in attempt.task_errors)
        return [("lost", next(said, "its worker or the broker went silent"))]
    if not attempt.task_errors:
        return []
    names = {FaultKind.TRANSIENT: "transient"}
    errors = (error for error in attempt.task_errors if keys is None or error.key in keys)
    return list(dict.fromkeys((names.get(one.kind, one.kind.value), one.message) for one in errors))
