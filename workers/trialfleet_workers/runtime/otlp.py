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
"""How long an exiting process waits for the receiver."""
_BATCH_MILLISECONDS = 500


class _GivenIds(IdGenerator, threading.local):
    """The SDK takes ids only from a generator. This one returns those of the span being sent."""

    span: Span

    def generate_span_id(self) -> int:
        return int(self.span.id, 16)

    def generate_trace_id(self) -> int:
        return int(self.span.trace, 16)


class _OutageAwareExporter(OTLPSpanExporter):
    unanswered_since: float | None = None
    """When the present series of unsuccessful exports began."""
    _silenced_thread: int | None = None

    def __init__(self) -> None:
        super().__init__()
        # The SDK logs every failed export. This filter lets only the first of an outage through. It goes by
        # thread, so that the exporters of a host program are not affected.
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(
            lambda _: threading.get_ident() != self._silenced_thread
        )

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._silenced_thread = threading.get_ident() if self.unanswered_since else None
        self.unanswered_since = self.unanswered_since or time.monotonic()
        if (result := super().export(spans)) is SpanExportResult.SUCCESS:
            self.unanswered_since = None
        self._silenced_thread = None
        return result


class SpanExporter:
    def __init__(self) -> None:
        self._ids, self._exporter = _GivenIds(), _OutageAwareExporter()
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
        """Flush with a time limit, which the SDK lacks. Do not wait for a receiver that is already down."""
        now = time.monotonic()
        deadline = (self._exporter.unanswered_since or now) + FLUSH_SECONDS
        if deadline > now:
            flusher = threading.Thread(target=self._provider.force_flush, daemon=True)
            flusher.start()
            flusher.join(deadline - now)

    def _is_sampled(self, span: Span) -> bool:
        """Messages carry no sampling decision, so each process derives the same one from the trace's id."""
        sampled = self._provider.sampler.should_sample(Context(), int(span.trace, 16), "")
        return sampled.decision is Decision.RECORD_AND_SAMPLE


def _within_parent(span: Span) -> Context:
    if span.parent is None:
        return Context()
    parent = SpanContext(int(span.trace, 16), int(span.parent, 16), False, TraceFlags(TraceFlags.SAMPLED))
    return set_span_in_context(NonRecordingSpan(parent), Context())
