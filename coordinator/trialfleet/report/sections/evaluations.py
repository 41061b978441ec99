"""The table of evaluations: one page of it in the dashboard, and the best rows in the report."""

import math

from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.selection import EVERYTHING, Selection

PAGE_ROWS = 50
_COLUMNS_SHOWN = 60


def section(run: ReportData, selection: Selection = EVERYTHING) -> ReportSection | None:
    table = run.table
    if not len(table):
        return None
    rows = selection.ordered(table)
    pages = max(math.ceil(len(rows) / PAGE_ROWS), 1)
    start = (min(selection.page, pages) - 1) * PAGE_ROWS
    content = {
        "columns": list(table.columns.values())[:_COLUMNS_SHOWN],
        "rows": (rows[start : start + PAGE_ROWS] if run.live else run.listed).tolist(),
        "matching": len(rows),
        "start": start,
        "page": min(selection.page, pages),
        "pages": pages,
    }
    return ReportSection("evaluations", "Evaluations", content)
