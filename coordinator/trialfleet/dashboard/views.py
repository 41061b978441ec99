"""The views of a run. Each has its own address and tab, and is a list of sections.

To add one, write a function from `ReportData` to a `ReportSection`, and a template of the section's name.
Name the function in `report/page.py` if the report is to have it too, or else in `_OWN_SECTIONS`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from markupsafe import Markup

from trialfleet.dashboard import sections
from trialfleet.dashboard.rendering import environment, template
from trialfleet.report.data import ReportData
from trialfleet.report.page import Build, builds
from trialfleet.report.rendering import rendered
from trialfleet.report.sections.cases import has_cases
from trialfleet.report.selection import Selection


@dataclass(frozen=True)
class View:
    name: str
    """The last part of its address."""
    title: str
    sections: tuple[str, ...]
    """Those that the run's design lacks, or that have nothing to show, are left out."""
    applies: Callable[[ReportData], object] | None = None
    """Whether a run has its tab. By default every run has."""

    @property
    def filters(self) -> bool:
        return "evaluations" in self.sections


VIEWS = {
    view.name: view
    for view in (
        View("", "Overview", ("search", "progress", "lineage", "running", "agents", "ranking", "answer")),
        View("sheet", "Lab sheet", ("sheet",), lambda run: run.plan.evaluator.traits.manual),
        View("evaluations", "Evaluations", ("evaluations",)),
        View("cases", "Cases", ("cases",), has_cases),
        View("curves", "Curves", ("curves", "evaluations"), lambda run: run.plan.prune or run.steps),
        View(
            "parameters", "Parameters", ("parallel", "parameters", "evaluations"), lambda run: run.plan.space
        ),
        View("pareto", "Pareto front", ("pareto", "evaluations"), lambda run: "pareto" in run.summary),
        View("changes", "Changes", ("changes",), lambda run: run.plan.evolve),
        View("agents", "Agents", ("conversations",), lambda run: run.plan.evolve),
        View("verdict", "Verdict", ("verdict", "evidence", "arms")),
        View(
            "forecasts", "Forecasts", ("calibration", "cards"), lambda run: "forecaster" in run.shown.roles()
        ),
        View("timeline", "Timeline", ("slots", "timeline")),
        View("failures", "Failures", ("failures",)),
        View("record", "Record", ("record",)),
    )
}
_OWN_SECTIONS: dict[str, Build] = {
    "running": sections.running,
    "agents": sections.agents_at_work,
    "conversations": sections.recent_conversations,
    "verdict": sections.verdict,
    "sheet": sections.sheet,
}
_TAKE_SELECTION = {"curves", "parallel", "pareto", "evaluations"}


def views_of(run: ReportData | None) -> list[View]:
    return [view for view in VIEWS.values() if view.applies is None or (run and view.applies(run))]


def render_view(view: View, run: ReportData, selection: Selection) -> Markup:
    known = builds(run.history) | _OWN_SECTIONS
    built = (
        known[name](run, selection) if name in _TAKE_SELECTION else known[name](run)
        for name in view.sections
        if name in known
    )
    bodies = [(section, rendered(section, run, selection, environment())) for section in built if section]
    statuses = sections.status_counts(run, selection) if view.filters else {}
    page = template("view.html").render(
        view=view, run=run, selection=selection, sections=bodies, statuses=statuses
    )
    return Markup(page)
