"""The sections that the dashboard has and the report has not."""

from itertools import islice, takewhile

import numpy as np

from trialfleet.lab.measurements import ManualRun
from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.evaluations import IN_PROGRESS
from trialfleet.report.page import builds
from trialfleet.report.selection import Selection
from trialfleet.results.conversations import conversations

_RUNNING_LISTED = 32
_CONVERSATIONS_LISTED = 16
_SHEET_ROWS_SHOWN = 400


def running(run: ReportData) -> ReportSection | None:
    """The evaluations that are out, the oldest first."""
    table, steps = run.table, run.steps
    if not (rows := np.flatnonzero(table.having(table.status, IN_PROGRESS)).tolist()):
        return None
    listed = [
        (row, table.open_attempts[table.rows[row].key], steps[row][-1] if steps.get(row) else None)
        for row in rows[:_RUNNING_LISTED]
    ]
    return ReportSection("running", "In progress", {"listed": listed, "total": len(rows)})


def agents_at_work(run: ReportData) -> ReportSection | None:
    found = conversations(run.history, newest_first=True) if run.plan.evolve else iter(())
    listed = list(islice(takewhile(lambda one: one["running"], found), _RUNNING_LISTED))
    return ReportSection("agents", "Agents at work", {"listed": listed}) if listed else None


def recent_conversations(run: ReportData) -> ReportSection | None:
    listed = list(islice(conversations(run.history, newest_first=True), _CONVERSATIONS_LISTED))
    return ReportSection("conversations", "Conversations", {"listed": listed}) if listed else None


def verdict(run: ReportData) -> ReportSection:
    answer = builds(run.history)["answer"](run)
    assert answer
    return ReportSection("verdict", "The verdict", {"reply": answer.content["verdict"]})


def sheet(run: ReportData) -> ReportSection | None:
    if not run.plan.evaluator.traits.manual:
        return None
    assert run.history.ledger
    manual = ManualRun(run.history.ledger, run.history.row.id)
    rows = manual.pending_rows()
    headings = [heading for heading in manual.columns.headings if any(heading in row for row in rows)]
    content = {"rows": rows[:_SHEET_ROWS_SHOWN], "total": len(rows), "headings": headings}
    return ReportSection("sheet", "Rows to measure", content)


def status_counts(run: ReportData, selection: Selection) -> dict[str, int]:
    """How many rows of each status pass the other filters."""
    status = run.table.status
    codes = status.values[selection.matching(run.table, except_for=status.key)].astype(int)
    levels = status.levels or ()
    return dict(zip(levels, np.bincount(codes, minlength=len(levels)).tolist(), strict=True))
