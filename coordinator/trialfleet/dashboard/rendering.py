"""The dashboard's templates, which can use the report's."""

import time
from functools import cache
from urllib.parse import quote

from jinja2 import Environment, Template
from markupsafe import Markup

from trialfleet.report.rendering import templates
from trialfleet.results.text import duration, printable, size
from trialfleet_core.protocol.conversations import describe

PACKAGE = "trialfleet.dashboard"


@cache
def environment() -> Environment:
    found = templates(PACKAGE)
    found.filters |= {
        "ago": _ago,
        "in_words": describe,
        "in_path": _in_path,
        "moment": _moment,
        "size": size,
        "with_code": _with_code,
    }
    return found


def template(name: str) -> Template:
    return environment().get_template(name)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _ago(moment: float) -> Markup:
    seconds = time.time() - moment
    words = "just now" if seconds < 10 else f"{duration(seconds)} ago"
    return Markup('<time title="{}">{}</time>').format(_moment(moment), words)


def _in_path(text: str) -> str:
    return quote(text, safe="", errors="replace")


def _with_code(text: str) -> Markup:
    """A message's commands stand between backticks."""
    parts = printable(text).split("`")
    if len(parts) % 2 == 0:
        return Markup.escape(printable(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts)
    )
