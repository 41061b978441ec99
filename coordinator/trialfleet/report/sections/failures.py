"""Failures grouped by cause: evaluations that did not succeed, and attempts that gave no result."""

from trialfleet.ledger.records import AttemptState
from trialfleet.report.data import ReportData, ReportSection
from trialfleet.results.failures import group_failures
from trialfleet_core.designs.evolve.candidates import candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.space.options import Params

_CAUSES_SHOWN = 12


def section(run: ReportData) -> ReportSection | None:
    failed = group_failures(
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
        "task_errors": group_failures(task_errors),
        "most": _CAUSES_SHOWN,
        "crashes": crashes,
    }
    return ReportSection("failures", "Failures", content)
