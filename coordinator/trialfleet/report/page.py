"""The report: a run's sections, put together as one self-contained page."""

from base64 import b64encode
from collections.abc import Callable, Collection
from datetime import datetime
from hashlib import sha256

from markupsafe import Markup

from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.rendering import rendered, templates
from trialfleet.report.sections import (
    answer,
    arms,
    calibration,
    cards,
    cases,
    changes,
    curves,
    evaluations,
    evidence,
    failures,
    lineage,
    parallel,
    parameters,
    pareto,
    progress,
    ranking,
    record,
    search,
    slots,
    timeline,
)
from trialfleet.results.history import History
from trialfleet_core.designs.async_evolve.design import AsyncEvolveDesign
from trialfleet_core.designs.asynchronous.design import AsyncDesign
from trialfleet_core.designs.evolve.design import EvolveDesign
from trialfleet_core.designs.interface import Design
from trialfleet_core.designs.rounds.design import RoundsDesign

Build = Callable[..., ReportSection | None]
"""It takes the `ReportData`, and gives `None` when the run has nothing for the section."""

_OF_OPTIONS: dict[str, Build] = {
    "curves": curves.section,
    "parameters": parameters.section,
    "parallel": parallel.section,
}
_DESIGN_SECTIONS: dict[type[Design], dict[str, Build]] = {
    AsyncDesign: {
        "answer": answer.of_one_search,
        "search": search.section,
        "ranking": ranking.section,
        "evidence": evidence.section,
        "calibration": calibration.section,
        **_OF_OPTIONS,
    },
    RoundsDesign: {
        "answer": answer.of_rounds,
        "progress": progress.section,
        "ranking": ranking.section,
        "arms": arms.section,
        "calibration": calibration.section,
        **_OF_OPTIONS,
    },
    EvolveDesign: {
        "answer": answer.of_rounds,
        "progress": progress.of_several_lineages,
        "lineage": lineage.section,
        "changes": changes.section,
        "arms": arms.section,
        "calibration": calibration.section,
        "curves": curves.section,
    },
    AsyncEvolveDesign: {
        "answer": answer.of_one_search,
        "lineage": lineage.section,
        "changes": changes.section,
        "evidence": evidence.section,
        "curves": curves.section,
    },
}
_LAST_SECTIONS: dict[str, Build] = {
    "cases": cases.section,
    "pareto": pareto.section,
    "slots": slots.section,
    "timeline": timeline.section,
    "cards": cards.section,
    "failures": failures.section,
    "evaluations": evaluations.section,
    "record": record.section,
}


def builds(history: History) -> dict[str, Build]:
    """What builds each section that a run of this design can have, by name, in the report's order."""
    return _DESIGN_SECTIONS[type(history.design)] | _LAST_SECTIONS


def section_names(history: History) -> list[str]:
    return list(builds(history))


def render(history: History, only: Collection[str] | None = None) -> str:
    """The whole page, or just the sections named in `only`.

    It does not show the present time, so a finished run always gives the same page.
    """
    run = ReportData(history)
    wanted = (build for name, build in builds(history).items() if only is None or name in only)
    style = templates().get_template("style.css").render()
    return (
        templates()
        .get_template("page.html")
        .render(
            run=run,
            sections=[(section, rendered(section, run)) for build in wanted if (section := build(run))],
            whole=only is None,
            recorded=datetime.fromisoformat(history.receipts[-1].at).strftime("%Y-%m-%d %H:%M UTC"),
            style=Markup(style),
            style_hash=b64encode(sha256(style.encode()).digest()).decode(),
        )
    )
