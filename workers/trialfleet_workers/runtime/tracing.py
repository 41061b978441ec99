"""Sending the trace spans of this process.

Nothing of OpenTelemetry is imported unless its standard variables ask for traces.
"""

import logging
import os
import threading
from collections import Counter
from typing import TYPE_CHECKING

from trialfleet_core.protocol.conversations import AGENT
from trialfleet_core.protocol.messages import AttemptMessage, Report, Update
from trialfleet_workers.runtime.spans import Attributes, Span, span_id, trace_id

if TYPE_CHECKING:
    from trialfleet_workers.runtime.otlp import SpanExporter

log = logging.getLogger("trialfleet.telemetry")

NEEDS_EXTRA = 'needs more packages: pip install "trialfleet[telemetry]"'

_opening = threading.Lock()
_exporters: dict[int, "SpanExporter | None"] = {}
"""The key is the process id, because a forked slot needs threads and connections of its own."""


def span_exporter() -> "SpanExporter | None":
    """Where this process sends its spans, if anywhere."""
    if not _traces_enabled():
        return None
    with _opening:
        if os.getpid() not in _exporters:
            _exporters[os.getpid()] = _open()
        return _exporters[os.getpid()]


def flush() -> None:
    """Send what is queued. A process that ends without running its exit handlers must call this."""
    if exporter := _exporters.get(os.getpid()):
        exporter.flush()


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _traces_enabled() -> bool:
    exporters = _setting("TRACES_EXPORTER")
    addressed = _setting("EXPORTER_OTLP_TRACES_ENDPOINT") or _setting("EXPORTER_OTLP_ENDPOINT")
    wanted = "otlp" in map(str.strip, exporters.split(",")) if exporters else bool(addressed)
    return wanted and _setting("SDK_DISABLED") != "true"


def _open() -> "SpanExporter | None":
    """The variables may be meant for another program, so a mistake in them only gives a warning."""
    protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("EXPORTER_OTLP_PROTOCOL")
    try:
        from trialfleet_workers.runtime.otlp import SpanExporter

        if protocol in ("", "http/protobuf"):
            return SpanExporter()
        log.warning("no traces are sent: OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, not %s", protocol)
    except ImportError:
        log.warning("no traces are sent: OpenTelemetry %s", NEEDS_EXTRA)
    except Exception as error:
        log.warning("no traces are sent: an OTEL_* variable is wrong: %s", error)
    return None


def trace_attempt(message: AttemptMessage, report: Report) -> None:
    """Send a span for the attempt under each phase that it served. A cheap batch can serve several."""
    if (exporter := span_exporter()) is None:
        return
    parents = message.parents or [span_id(message.scope)] * len(message.tasks)
    parent_of = dict(zip((task.key for task in message.tasks), parents, strict=True))
    errors = {parent_of[task_error.key]: task_error.kind.value for task_error in report.task_errors}
    attributes: Attributes = {
        "trialfleet.run": message.run,
        "trialfleet.phase": message.phase,
        "trialfleet.arm": message.arm,
        "trialfleet.attempt": message.attempt,
        "trialfleet.worker": report.host,
        **_model_usage(report),  # a task that calls a model is never batched, so this is counted once
    }
    for parent, tasks in Counter(parents).items():
        ids = (*_attempt_span(message, parent), parent)
        counted = {**attributes, "trialfleet.tasks": tasks}
        exporter.send(
            Span(f"task {message.phase}", *ids, report.started, report.ended, counted, errors.get(parent))
        )


def _attempt_span(message: AttemptMessage, parent: str | None = None) -> tuple[str, str]:
    """The ids of the trace and of the attempt's span, by default the one under its first task's phase."""
    parent = parent or next(iter(message.parents), span_id(message.scope))
    trace = message.trace or trace_id(message.scope)
    return trace, span_id(message.scope, "attempt", message.attempt, parent)


def traceparent_of(message: AttemptMessage) -> str | None:
    """What a program needs to put its own spans under the attempt's."""
    return "00-{}-{}-01".format(*_attempt_span(message)) if message.trace or _traces_enabled() else None


def trace_agent(message: AttemptMessage, update: Update) -> None:
    """Send a span for each of an agent's messages and finished tool calls. None has any of their text."""
    if (exporter := span_exporter()) is None:
        return
    trace, parent = _attempt_span(message)
    for number, (_, name, event) in enumerate(update.records, update.first):
        if name != AGENT or event["event"] not in ("message", "result"):
            continue
        attributes = {"trialfleet.run": message.run, "gen_ai.conversation.id": event["conversation"]}
        title = "agent message"
        if event["event"] == "result":
            title = f"execute_tool {event['name']}"
            attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": event["name"]}
        ids = (trace, span_id(message.scope, "event", message.attempt, number), parent)
        error = "failed" if event.get("failed") else None
        exporter.send(Span(title, *ids, event["since"], event["at"], attributes, error))


def _model_usage(report: Report) -> Attributes:
    if not report.spent.model_calls:
        return {}
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",  # the conventions' name for the API, whoever serves it
        "gen_ai.request.model": _only(set(report.models)),
        "gen_ai.response.model": _only({name for served in report.models.values() for name in served}),
        "gen_ai.usage.input_tokens": report.spent.input_tokens,
        "gen_ai.usage.output_tokens": report.spent.output_tokens,
        "trialfleet.model_calls": report.spent.model_calls,
        "trialfleet.usd": float(report.spent.usd),
    }


def _only(names: set[str]) -> str | None:
    return names.pop() if len(names) == 1 else None
