"""The templates, in which whatever a user or a model wrote stays text."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from trialfleet.report import text
from trialfleet.report.columns import as_text
from trialfleet.report.data import ReportData, ReportSection, direction
from trialfleet.report.selection import EVERYTHING, Selection
from trialfleet.results.presentation.interface import interval_text
from trialfleet.results.text import count, duration, first_line, number, printable, signed, span


@cache
def templates(*packages: str) -> Environment:
    """The report's templates, and those of these further packages."""
    found = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "trialfleet.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    found.filters |= {
        "as_text": as_text,
        "clipped": text.clipped,
        "counted": count,
        "direction": direction,
        "duration": duration,
        "first_line": first_line,
        "grouped": "{:,}".format,
        "interval": interval_text,
        "number": number,
        "p_value": text.p_value,
        "percent": text.percent,
        "place": "{:.1%}".format,
        "setting": text.setting,
        "signed": signed,
        "span": span,
    }
    return found


def rendered(
    section: ReportSection,
    run: ReportData,
    selection: Selection = EVERYTHING,
    environment: Environment | None = None,
) -> Markup:
    template = (environment or templates()).get_template(f"{section.name}.html")
    return Markup(template.render(section.content, run=run, selection=selection))


def _visible(value: object) -> object:
    """Escape control and direction characters, with which a name could reorder the words around it."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
