"""Putting the sections together."""

from base64 import b64encode
from collections.abc import Callable
from datetime import datetime
from functools import cache
from hashlib import sha256

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from trialfleet.report import text
from trialfleet.report.data import ReportData, ReportSection, direction
from trialfleet.report.sections import (
    answer,
    arms,
    calibration,
    cards,
    changes,
    evidence,
    failures,
    lineage,
    parameters,
    pareto,
    progress,
    record,
    search,
    timeline,
)
from trialfleet.results.history import History
from trialfleet.results.text import count, duration, number, printable, span
from trialfleet_core.designs.asynchronous.design import AsyncDesign
from trialfleet_core.designs.evolve.design import EvolveDesign
from trialfleet_core.designs.interface import Design
from trialfleet_core.designs.rounds.design import RoundsDesign

Build = Callable[[ReportData], ReportSection | None]
"""It gives `None` when the run has nothing for the section."""

_DESIGN_SECTIONS: dict[type[Design], tuple[Build, ...]] = {
    AsyncDesign: (
        answer.of_one_search,
        search.section,
        evidence.section,
        calibration.section,
        parameters.section,
    ),
    RoundsDesign: (answer.of_rounds, progress.section, arms.section, calibration.section, parameters.section),
    EvolveDesign: (
        answer.of_rounds,
        progress.of_several_lineages,
        lineage.section,
        changes.section,
        arms.section,
        calibration.section,
    ),
}
_LAST_SECTIONS = (pareto.section, timeline.section, cards.section, failures.section, record.section)


def render(history: History) -> str:
    """The whole page. It does not show the present time, so a finished run always gives the same page."""
    run, templates = ReportData(history), _templates()
    builds = (*_DESIGN_SECTIONS[type(history.design)], *_LAST_SECTIONS)
    sections = [section for build in builds if (section := build(run))]
    bodies = [
        Markup(templates.get_template(f"{section.name}.html").render(section.content, run=run))
        for section in sections
    ]
    style = templates.get_template("style.css").render()
    return templates.get_template("page.html").render(
        run=run,
        sections=list(zip(sections, bodies, strict=True)),
        recorded=datetime.fromisoformat(history.receipts[-1].at).strftime("%Y-%m-%d %H:%M UTC"),
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
    )


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("trialfleet.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "clipped": text.clipped,
        "counted": count,
        "direction": direction,
        "duration": duration,
        "grouped": "{:,}".format,
        "number": number,
        "p_value": text.p_value,
        "percent": text.percent,
        "place": "{:.1%}".format,
        "setting": text.setting,
        "span": span,
    }
    return templates


def _visible(value: object) -> object:
    """Escape control and direction characters, with which a name could reorder the words around it."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
