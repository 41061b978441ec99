"""The record: how the run was set up, and how to check that it has not been altered."""

import shlex

from trialfleet.report.data import ReportData, ReportSection


def section(run: ReportData) -> ReportSection:
    row = run.history.row
    command = shlex.join(["trialfleet", "verify", row.id, "--head", row.head])
    return ReportSection("record", "The record", {"command": command})
