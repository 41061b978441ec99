"""Trace spans. Their ids are derived from the run, so that any process can add to a run's trace."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from trialfleet_core.digests import digest, encode

Attributes = Mapping[str, str | int | float | None]


@dataclass(frozen=True)
class Span:
    """A span that has ended. Times are seconds since 1970; attributes that are `None` are left out."""

    name: str
    trace: str
    id: str
    parent: str | None
    started: float
    ended: float
    attributes: Attributes
    error: str | None = None
    """The kind of error. It is never the message, which can quote a prompt or a program's output."""


def incoming_span(traceparent: str | None) -> tuple[str, str] | tuple[None, None]:
    """The ids of the trace and the span that a W3C `traceparent` names. An invalid one is ignored."""
    found = re.fullmatch(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}", traceparent or "")
    return (found[1], found[2]) if found else (None, None)


def trace_id(scope: str) -> str:
    return digest(encode(["trace", scope]))[:32]


def span_id(scope: str, *position: object) -> str:
    """The id of the span at this position in the run. Without a position, that of the run's root span."""
    return digest(encode(["span", scope, *position]))[:16]
