"""The record: how the run was set up, and how to check that it has not been altered."""

import shlex

from trialfleet.report.reading import Reading, Section


def section(run: Reading) -> Section:
    row = run.history.row
    command = shlex.join(["trialfleet", "verify", row.id, "--head", row.head])
    return Section("record", "The record", {"command": command})
