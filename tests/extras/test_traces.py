"""OpenTelemetry traces: what a real receiver gets, and the shape of the spans."""

import os
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.model_server import ModelServer
from support.receiver import HANG
from support.servers import free_port, wait_for
from trialfleet.ledger.records import LedgerWrite
from trialfleet.scheduler.traces import RunTrace
from trialfleet_workers.runtime import tracing

TINY = {"rounds": 1, "arms": ["memory"]}

# A program with a provider of its own, which runs a study and reports what became of that provider.
HOST = """
import sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from trialfleet.cli.main import app
from trialfleet_workers.runtime import otlp
otlp.FLUSH_SECONDS = 60
untouched = trace.get_tracer_provider()
app(["run", "study.toml"], standalone_mode=False)
assert trace.get_tracer_provider() is untouched
provider, kept = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(kept))
trace.set_tracer_provider(provider)
with trace.get_tracer("host").start_as_current_span("mine"):
    app(["run", "other.toml"], standalone_mode=False)
assert [span.name for span in kept.get_finished_spans()] == ["mine"]
"""


def values(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


def received(receiver):
    return [
        SimpleNamespace(
            name=span.name,
            trace=span.trace_id.hex(),
            id=span.span_id.hex(),
            parent=span.parent_span_id.hex() or None,
            started=span.start_time_unix_nano / 1e9,
            ended=span.end_time_unix_nano / 1e9,
            attributes=values(span.attributes),
            service=values(group.resource.attributes)["service.name"],
        )
        for post in list(receiver.posts)
        for group in ExportTraceServiceRequest.FromString(post.body).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def paths(spans):
    """How many spans there are of each line of descent. They must form one whole trace."""
    by_id = {span.id: span for span in spans}
    assert len({span.trace for span in spans}) == 1

    def path(span):
        if span.parent is None:
            return span.name
        parent = by_id[span.parent]
        assert parent.started - 0.01 <= span.started and span.ended <= parent.ended + 0.01, (span, parent)
        return f"{path(parent)}/{span.name}"

    return Counter(map(path, by_id.values()))


def python(desk, script, **env):
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, cwd=desk.folder, env=desk.env | env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def spans(desk, monkeypatch):
    """What runs in this process would send."""
    sent = []
    desk.env["OTEL_TRACES_EXPORTER"] = "otlp"
    monkeypatch.setattr(tracing, "_exporters", {os.getpid(): SimpleNamespace(send=sent.append)})
    return sent


def test_a_trace_has_the_models_usage_and_no_prompt_or_key_and_a_host_keeps_its_provider(desk, receiver):
    with ModelServer() as model:
        forecaster = {"kind": "llm", "model": "m", "base_url": model.url, "instructions": "PRIVATE words"}
        desk.study(forecaster=forecaster, design=TINY)
        desk.study("other.toml", name="other", design=TINY)
        python(desk, HOST, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, OPENAI_API_KEY="sk-PRIVATE")
    every = received(receiver)
    mine = [span for span in every if span.attributes["trialfleet.run"].startswith("small")]
    assert paths(mine)["run small/round/phase reflect/task reflect"] == 1
    assert paths([span for span in every if span not in mine])["run other"] == 1
    assert {span.service for span in every} == {"trialfleet"}
    usage = [span.attributes for span in mine if "gen_ai.usage.input_tokens" in span.attributes]
    assert sum(one["gen_ai.usage.input_tokens"] for one in usage) == sum(
        u["prompt_tokens"] for u in model.usages
    )
    assert (
        sum(one["gen_ai.usage.input_tokens"] + one["gen_ai.usage.output_tokens"] for one in usage)
        == model.tokens
    )
    assert {(one["gen_ai.request.model"], one["gen_ai.response.model"]) for one in usage} == {("m", "m-0001")}
    assert "PRIVATE" in str(model.requests) and not any(b"PRIVATE" in post.body for post in receiver.posts)


def test_one_trace_spans_processes_and_survives_a_killed_coordinator(fleet, receiver):
    fleet.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.url
    fleet.shut_gate(after=2)
    design = {**TINY, "sample": 2, "batch": 1}
    run = fleet.call("submit", fleet.study(evaluator=fleet.program(), design=design)).out.strip()
    fleet.start("worker", "--concurrency", 1, env={"OTEL_SERVICE_NAME": "worker"})
    first = fleet.start("coordinator", env={"OTEL_SERVICE_NAME": "first"})
    wait_for(lambda: len(fleet.starts()) == 3 and any(s.name == "phase allocate" for s in received(receiver)))
    first.signal(signal.SIGKILL)
    fleet.start("coordinator", env={"OTEL_SERVICE_NAME": "second"})
    fleet.open_gate()
    fleet.call("wait", run)
    with fleet.history(run) as history:
        whole = 1 + 2 + len(history.receipts) + sum(bool(attempt.host) for attempt in history.attempts)
    wait_for(lambda: len({span.id for span in received(receiver)}) == whole, "every span")
    every = received(receiver)
    assert paths(every)["run small/round/phase evaluate/task evaluate"] >= 3
    assert {span.service for span in every} == {"first", "second", "worker"}
    assert all((span.service == "worker") == span.name.startswith("task") for span in every)


def test_a_run_ends_and_exits_while_its_receiver_hangs(desk, receiver):
    receiver.answers = [HANG]
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_EXPORTER_OTLP_TIMEOUT": "100000"}
    assert desk.start("run", desk.study(design=TINY), "--json", env=env).finish().json["state"] == "finished"


def test_a_dead_receiver_is_complained_of_once_and_then_not_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(tracing, "_exporters", {})
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.01")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    span, complaints = tracing.Span("run", tracing.trace_id(""), tracing.span_id(""), None, 1, 2, {}), []
    monkeypatch.setattr("trialfleet_workers.runtime.otlp.FLUSH_SECONDS", 60)
    for _ in range(2):
        tracing.span_exporter().send(span)
        tracing.flush()
        complaints.append(len(caplog.records))
    assert complaints[0] == complaints[1] > 0
    monkeypatch.setattr("trialfleet_workers.runtime.otlp.FLUSH_SECONDS", 1e-6)
    monkeypatch.setattr("threading.Thread.join", lambda *_: pytest.fail("it waited"))
    tracing.flush()


def test_nothing_is_imported_when_off_and_a_missing_extra_is_named_once(desk):
    script = """if True:
        import os, sys
        from trialfleet.cli.main import app
        app(["run", "study.toml"], standalone_mode=False)
        assert not [name for name in sys.modules if name.startswith(("opentelemetry", "prometheus", "mcp"))]
        sys.modules["opentelemetry"], os.environ["OTEL_TRACES_EXPORTER"] = None, "otlp"
        app(["run", "other.toml"], standalone_mode=False)
    """
    desk.study(design=TINY)
    desk.study("other.toml", name="other", design=TINY)
    done = python(desk, script)
    assert done.stdout.count("is finished") == 2
    assert done.stderr.count("trialfleet[telemetry]") == 1


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "must be http/protobuf"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "variable is wrong"),
    ],
)
def test_variables_that_forbid_traces_or_are_wrong_switch_them_off(
    monkeypatch, caplog, receiver, name, value, warning
):
    monkeypatch.setattr(tracing, "_exporters", {})
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv(name, value)
    assert tracing.span_exporter() is None
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_a_sampler_keeps_or_drops_whole_traces(monkeypatch, receiver):
    monkeypatch.setattr(tracing, "_exporters", {})
    monkeypatch.setattr("trialfleet_workers.runtime.otlp.FLUSH_SECONDS", 60)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    for scope in map(str, range(20)):
        trace, root = tracing.trace_id(scope), tracing.span_id(scope)
        tracing.span_exporter().send(tracing.Span("run", trace, root, None, 1, 2, {}))
        tracing.span_exporter().send(tracing.Span("task", trace, tracing.span_id(scope, 1), root, 1, 2, {}))
    tracing.flush()
    sizes = Counter(span.trace for span in received(receiver))
    assert set(sizes.values()) == {2} and len(sizes) < 20


@pytest.mark.parametrize("reuse", ["per-arm", "per-replicate", "per-run"])
def test_every_receipt_is_a_phase_and_every_task_lies_within_its_own(desk, spans, reuse):
    desk.run(design={"replicates": 3, "reuse": reuse, "confirm": {"top": 2, "repeats": 2}})
    found = paths(spans)
    with desk.history("small") as history:
        assert sum(span.name.startswith("phase") for span in spans) == len(history.receipts)
        assert sum(span.attributes.get("trialfleet.tasks", 0) for span in spans) == len(history.results)
    assert len({span.id for span in spans}) == len(spans) and found["run small/round"] == 9
    assert {path for path in found if "task" in path} == {
        "run small/task evaluate" if reuse == "per-run" else "run small/round/phase evaluate/task evaluate",
        "run small/round/phase forecast/task forecast",
        "run small/round/phase allocate/task allocate",
        "run small/phase confirm/task confirm",
    }


def test_a_pause_is_a_mark_in_a_trace_that_goes_on_and_a_setback_is_an_error_without_its_message(desk, spans):
    once = 'print("PRIVATE", file=sys.stderr); place or sys.exit(75); print(json.dumps({"score": x}))'
    study = {"evaluator": desk.program(once), "design": {**TINY, "sample": 2, "batch": 1}}
    desk.run(**study, budget={"evaluations": 2}, code=3)
    desk.run(**study)
    assert (paths(spans)["run small/pause"], len({span.id for span in spans})) == (1, len(spans))
    assert [span.error for span in spans if span.error] == ["passing"] and "PRIVATE" not in str(spans)


def test_a_cancel_ends_the_spans_that_are_open(desk, spans):
    cancel = """
        import sqlite3
        with sqlite3.connect(folder + "/.trialfleet/ledger.db", timeout=60) as ledger:
            ledger.execute("INSERT INTO inbox (run, kind, body) SELECT id, 'cancel', '{}' FROM runs")
        time.sleep(200)
    """
    desk.run(evaluator=desk.program(cancel), design={**TINY, "sample": 1}, code=1)
    assert paths(spans)["run small/round/phase evaluate"] == 1
    assert [span.attributes["trialfleet.state"] for span in spans if not span.parent] == ["cancelled"]


def test_owners_send_the_same_spans_wherever_one_takes_over(desk):
    desk.run(design={"replicates": 3})
    with desk.history("small") as history:
        row, receipts = history.row, history.receipts

    def sent(before, after, resend):
        trace = RunTrace("ledger", row, (kept := []).append)
        trace.catch_up(before, resend)
        trace.recorded(LedgerWrite(receipts=after))
        return kept

    whole = sent(receipts[:1], receipts[1:], resend=True)

    @given(st.integers(1, len(receipts)))
    def check(cut):
        first, rest = sent(receipts[:1], receipts[1:cut], resend=True), (receipts[:cut], receipts[cut:])
        assert first + sent(*rest, resend=False) == whole
        again = sent(*rest, resend=True)
        assert again == whole[-len(again) :] and first[-1] in again

    check()
