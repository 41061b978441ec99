"""Sending spans with OpenTelemetry's SDK, through a provider of our own and never the global one."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, StatusCode, TraceFlags, set_span_in_context

from trialfleet_workers.runtime.spans import Span

FLUSH_SECONDS = 1.0
"""The most that a process waits at its end for the receiver."""
_BATCH_MILLISECONDS = 500


class _GivenIds(IdGenerator, threading.local):
    """The SDK takes ids only from a generator. This one repeats those of the span that its thread sends."""

    span: Span

    def generate_span_id(self) -> int:
        return int(self.span.id, 16)

    def generate_trace_id(self) -> int:
        return int(self.span.trace, 16)


class _WatchedExporter(OTLPSpanExporter):
    unanswered_since: float | None = None
    """When the first export began that has not been followed by a success."""
    _hushed_thread: int | None = None

    def __init__(self) -> None:
        super().__init__()
        # The SDK complains of every try. Once for each outage is enough; a host's exporters are not touched.
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(
            lambda _: threading.get_ident() != self._hushed_thread
        )

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._hushed_thread = threading.get_ident() if self.unanswered_since else None
        self.unanswered_since = self.unanswered_since or time.monotonic()
        if (result := super().export(spans)) is SpanExportResult.SUCCESS:
            self.unanswered_since = None
        self._hushed_thread = None
        return result


class SpanExporter:
    def __init__(self) -> None:
        self._ids, self._exporter = _GivenIds(), _WatchedExporter()
        resource = Resource.create({SERVICE_NAME: "trialfleet"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _BATCH_MILLISECONDS
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter, schedule_delay_millis=delay))
        self._tracer = self._provider.get_tracer("trialfleet")
        atexit.register(self.flush)

    def send(self, span: Span) -> None:
        """Queue it for the SDK's thread. This never waits for the receiver."""
        self._ids.span = span
        if not self._is_sampled(span):
            return
        given = {**span.attributes, "error.type": span.error}
        attributes = {name: value for name, value in given.items() if value is not None}
        started = self._tracer.start_span(
            span.name, _within_parent(span), attributes=attributes, start_time=int(span.started * 1e9)
        )
        if span.error:
            started.set_status(StatusCode.ERROR)
        started.end(int(max(span.ended, span.started) * 1e9))

    def flush(self) -> None:
        """The SDK's own flush has no time limit. A receiver that has long been silent gets no time at all."""
        now = time.monotonic()
        deadline = (self._exporter.unanswered_since or now) + FLUSH_SECONDS
        if deadline > now:
            flusher = threading.Thread(target=self._provider.force_flush, daemon=True)
            flusher.start()
            flusher.join(deadline - now)

    def _is_sampled(self, span: Span) -> bool:
        """No decision travels with a task, so each process makes the one that the run's own span gets."""
        sampled = self._provider.sampler.should_sample(Context(), int(span.trace, 16), "")
        return sampled.decision is Decision.RECORD_AND_SAMPLE


def _within_parent(span: Span) -> Context:
    if span.parent is None:
        return Context()
    parent = SpanContext(int(span.trace, 16), int(span.parent, 16), False, TraceFlags(TraceFlags.SAMPLED))
    return set_span_in_context(NonRecordingSpan(parent), Context())
