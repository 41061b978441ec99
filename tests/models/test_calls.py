import json
import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.model_server import DROP, HANG, Reply, completion, error, until
from support.plugins import context_for
from trialfleet_core.digests import digest, encode
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.models.calls import CallLog
from trialfleet_workers.models.server_errors import retry_seconds
from trialfleet_workers.models.settings import DEFAULT_URL, TEMPLATE_TOKENS, ModelSettings

KEY = "sk-test/0123456789abcdef"
PRICE = {"input": 0.1, "output": 15.0}
HELLO = {"messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture
def context(tmp_path):
    return context_for(tmp_path)


def settings_for(url, **keys):
    return ModelSettings.parse({"model": "m", "base_url": url, "price": PRICE} | keys, "forecaster")


def call(url, context, **keys):
    settings = settings_for(url, **keys)
    with CallLog(context) as log:
        return log.call(settings, settings.request(HELLO, 7))


def worst(url):
    return settings_for(url).max_usage(settings_for(url).request(HELLO, 7)).as_estimate()


def test_a_call_is_recorded_with_its_exact_cost(server, context):
    usage = {"prompt_tokens": 3, "completion_tokens": 7, "total_tokens": 10}
    server.script = lambda request: completion(request, "hi", usage=usage)
    assert call(server.url, context).fault is None
    assert context.spent == Usage(Decimal("0.0001053"), 3, 7, 1)
    assert context.observed == {"models": {"m": ["m-0001"]}}
    [record] = json.loads(context.attachments["calls"])
    assert [record["request"]] == server.requests
    assert record["digest"] == digest(encode(server.requests[0]))
    assert record["reply"]["choices"][0]["message"]["content"] == "hi"
    assert (record["served"], Usage.from_json(record["usage"])) == ("m-0001", context.spent)


def test_calls_of_one_attempt_add_up_and_every_served_model_is_kept(server, context):
    server.script = lambda request: completion(request, "hi", model=f"v{len(server.requests)}")
    call(server.url, context)
    call(server.url, context)
    assert context.observed["models"] == {"m": ["v1", "v2"]}
    assert len(json.loads(context.attachments["calls"])) == context.spent.model_calls == 2


@pytest.mark.parametrize(
    "usage",
    [
        None,
        {"total_tokens": 5},
        {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        {"prompt_tokens": 5, "completion_tokens": -1, "total_tokens": 4},
        {"prompt_tokens": "5", "completion_tokens": True, "total_tokens": 6},
        {"prompt_tokens": 10**30, "completion_tokens": 1, "total_tokens": 1},
    ],
)
def test_unknown_usage_keeps_the_whole_worst_case(server, context, usage):
    server.script = lambda request: completion(request, "hi", usage=usage)
    made = call(server.url, context)
    assert (made.fault, made.estimated, context.spent) == (None, True, worst(server.url))


def test_an_overrun_is_recorded_as_it_was_with_reasoning_counted_only_in_the_total(server, context):
    usage = {"prompt_tokens": 90_000, "completion_tokens": 10, "total_tokens": 100_000}
    server.script = lambda request: completion(request, "hi", usage=usage)
    call(server.url, context)
    assert (context.spent.input_tokens, context.spent.output_tokens) == (90_000, 10_000)


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (error(401), FaultKind.FATAL, "OPENAI_API_KEY"),
        (error(403), FaultKind.FATAL, "OPENAI_API_KEY"),
        (error(404, code="model_not_found"), FaultKind.FATAL, "check model"),
        (error(400, code="model_not_found"), FaultKind.FATAL, "check model"),
        (error(400, "exceeds the context size"), FaultKind.FATAL, "context_tokens"),
        (error(400, 'Unknown name "seed"'), FaultKind.FATAL, 'unsupported = ["seed"]'),
        (error(429, type="insufficient_quota"), FaultKind.FATAL, "no credit"),
        (error(429, code="project_spend_limit_exceeded"), FaultKind.FATAL, "no credit"),
        (error(429, "slow down"), FaultKind.THROTTLED, "slow down"),
        (error(408), FaultKind.TRANSIENT, "408"),
        (Reply(307, b"", {"Location": "/v1/chat/completions"}), FaultKind.FATAL, "base_url"),
    ],
)
def test_a_refusal_counts_as_one_call_and_costs_nothing(server, context, reply, kind, words):
    server.script = lambda request: reply
    fault = call(server.url, context).fault
    assert (fault.kind, context.spent, len(server.requests)) == (kind, Usage(model_calls=1), 1)
    assert words in str(fault)
    assert json.loads(context.attachments["calls"])[0]["error"] == str(fault)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error(500), FaultKind.TRANSIENT),
        (Reply(502, b"<html>\xff\x1b[2J"), FaultKind.TRANSIENT),
        (error(200, "provider is down"), FaultKind.TRANSIENT),
        (DROP, FaultKind.TRANSIENT),
        (Reply(200, b""), FaultKind.TRANSIENT),
        (Reply(200, {"choices": []}), FaultKind.TRANSIENT),
        (Reply(200, {"choices": {"a": 1}}), FaultKind.TRANSIENT),
        (Reply(200, b'{"choices": [{"x": 1e999}]}'), FaultKind.TRANSIENT),
        (Reply(200, b"[" * 100_000), FaultKind.TRANSIENT),
    ],
)
def test_a_failure_that_may_have_been_charged_keeps_the_worst_case(server, context, reply, kind):
    server.script = lambda request: reply
    fault = call(server.url, context).fault
    assert (fault.kind, context.spent, len(server.requests)) == (kind, worst(server.url), 1)
    assert str(fault).isprintable()


def test_a_hang_is_a_transient_fault(server, context):
    server.script = lambda request: HANG
    fault = call(server.url, context, timeout=1).fault
    assert (fault.kind, context.spent) == (FaultKind.TRANSIENT, worst(server.url))
    assert "no reply within 1 seconds" in str(fault)


def test_the_worst_case_is_held_while_waiting_and_stop_closes_the_connection(server, context):
    server.script = lambda request: HANG
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(call, server.url, context)
        until(lambda: server.requests)
        held = context.spent
        context.stop.set()
        assert waiting.result(30).fault.kind == FaultKind.STOPPED
    assert held == context.spent == worst(server.url)
    until(lambda: server.hangs_ended)


def test_a_task_that_was_already_stopped_sends_nothing(server, context):
    context.stop.set()
    assert call(server.url, context).fault.kind == FaultKind.STOPPED
    assert (server.requests, context.spent) == ([], Usage())


def test_a_request_that_never_connected_costs_nothing(context):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        fault = call(f"http://127.0.0.1:{closed.getsockname()[1]}/v1", context).fault
    assert (fault.kind, context.spent) == (FaultKind.TRANSIENT, Usage())


def test_a_rate_limit_carries_the_wait_that_the_server_asked_for(server, context):
    server.script = lambda request: error(429, headers={"Retry-After": "17"})
    assert call(server.url, context).fault.retry_seconds == 17
    assert retry_seconds({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert 3000 < retry_seconds({"retry-after": formatdate(time.time() + 3600, usegmt=True)}) <= 3600
    assert [retry_seconds({"retry-after": text}) for text in ("soon", "nan", "-4", "")] == [0] * 4


@pytest.mark.parametrize("status", [200, 401, 500])
def test_a_key_that_the_server_echoes_is_kept_nowhere(server, context, monkeypatch, caplog, status):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    caplog.set_level(logging.DEBUG)

    def echo(request):
        body = completion(request, f"{'x' * 390}{KEY}", model=KEY).body if status == 200 else {KEY: KEY}
        return Reply(status, json.dumps(body).replace("/", r"\/").encode() + b"<" * (status == 500))

    server.script = echo
    made = call(server.url, context, api_key_env="MY_KEY")
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert b"[key]" in context.attachments["calls"]
    assert KEY[-16:] not in f"{made} {made.fault} {context} {caplog.text}"


@pytest.mark.parametrize("path", ["", "/", "/chat/completions"])
def test_an_azure_address_keeps_its_api_version_and_gets_the_key(server, context, monkeypatch, path):
    monkeypatch.setenv("MY_KEY", KEY)
    server.script = lambda request: "hi"
    assert call(f"{server.url}{path}?api-version=2024-10-21", context, api_key_env="MY_KEY").fault is None
    assert server.paths == ["/v1/chat/completions?api-version=2024-10-21"]
    assert server.headers[0]["api-key"] == KEY


def test_a_local_server_needs_no_key_and_can_be_denied_one(server, context, monkeypatch):
    server.script = lambda request: "hi"
    assert call(server.url, context).fault is None
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    call(server.url, context, api_key_env="")
    call(server.url, context)
    assert [headers["Authorization"] for headers in server.headers] == [None, None, f"Bearer {KEY}"]


@pytest.mark.parametrize("value", ["", "two\nlines-of-key"])
def test_a_named_key_that_is_missing_or_mangled_is_fatal_and_free(server, context, monkeypatch, value):
    monkeypatch.setenv("MY_KEY", value)
    fault = call(server.url, context, api_key_env="MY_KEY").fault
    assert (fault.kind, server.requests, context.spent) == (FaultKind.FATAL, [], Usage())
    assert "MY_KEY" in str(fault) and "lines" not in str(fault)


def test_the_default_server_is_the_one_that_the_environment_names_or_needs_a_key(server, monkeypatch):
    for url in (None, DEFAULT_URL):
        with pytest.raises(Fault, match="set OPENAI_API_KEY"):
            settings_for(url).credentials()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert settings_for(None).credentials() == (server.url, "")


@pytest.mark.parametrize(
    "keys",
    [
        {"base_url": "http://me:secret@127.0.0.1/v1"},
        {"base_url": "http://127.0.0.1/v1?key=secret"},
        {"base_url": "http://127.0.0.1/v1?api-version=1&key=secret"},
        {"base_url": "127.0.0.1:8000/secret"},
        {"base_url": "http://127.0.0.1:secret/v1"},
        {"api_key_env": "sk-secret"},
        {"api_key": "secret"},
    ],
)
def test_a_secret_in_the_study_is_refused_without_being_repeated(keys):
    with pytest.raises(BadInput, match=next(iter(keys))) as refusal:
        ModelSettings.parse({"model": "m"} | keys, "forecaster")
    assert "secret" not in str(refusal.value)


def test_a_reasoning_model_works_by_default_and_an_older_server_by_a_setting(server, context):
    def rejecting(*names):
        return lambda request: (
            error(400, f"no {set(names) & set(request)}") if set(names) & set(request) else "hi"
        )

    server.script = rejecting("max_tokens", "temperature", "n")
    assert call(server.url, context).fault is None
    server.script = rejecting("max_completion_tokens")
    assert 'unsupported = ["max_completion_tokens"]' in str(call(server.url, context).fault)
    assert call(server.url, context, unsupported=["max_completion_tokens"], temperature=0).fault is None
    assert (server.requests[-1]["max_tokens"], server.requests[-1]["temperature"]) == (4096, 0)


@given(st.text(), st.text(), st.integers(0, 2**31))
def test_the_worst_case_allows_a_token_for_every_byte_of_prompt_and_schema(text, described, seed):
    settings = ModelSettings(model="m")
    parameters = {"messages": [{"role": "user", "content": text}], "response_format": {"about": described}}
    max_usage = settings.max_usage(settings.request(parameters, seed))
    assert max_usage.input_tokens >= len((text + described).encode()) + TEMPLATE_TOKENS
    assert max_usage == settings.max_usage(settings.request(parameters, 0))
