"""What real providers answer, and what follows from each answer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.model_server import DROP, Reply, after, completion, error
from support.plugins import context_for
from trialfleet.scheduler.retries import MAX_ATTEMPTS
from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.models.calls import CallLog
from trialfleet_workers.models.client import Response
from trialfleet_workers.models.failures import diagnose
from trialfleet_workers.models.server_errors import read_error
from trialfleet_workers.models.settings import ModelSettings

PROGRAM = {"messages": [{"role": "user", "content": "hello"}], "top_p": 0.5, "stop": "x"}


@pytest.fixture
def call(server, tmp_path):
    """Makes one call for a program, in a study that sets a temperature."""

    def call(reply, parameters=PROGRAM, context=None, private=False):
        server.script = reply if callable(reply) else lambda request: reply
        settings = ModelSettings(model="m", base_url=server.url, temperature=0.2)
        with CallLog(context or context_for(tmp_path), private) as log:
            return log.call(settings, settings.request(parameters, 7), parameters.keys())

    return call


def relayed(status, raw):
    """As OpenRouter passes on a provider's error."""
    return error(status, "Provider returned error", code=status, metadata={"raw": json.dumps(raw)})


USAGE_LIMIT = "You have reached your specified API usage limits. You will regain access on 2027-01-01."
PAUSES = [
    (error(400, USAGE_LIMIT, type="invalid_request_error"), "no credit"),
    (error(400, "Your credit balance is too low to access the API."), "no credit"),
    (relayed(400, {"error": {"message": USAGE_LIMIT}}), "regain access"),
    *((error(status, type="budget_exceeded", code=str(status)), "no credit") for status in (400, 422, 429)),
    (error(402, "Insufficient credits", code=402), "no credit"),
    (error(200, "Insufficient credits", code=402), "no credit"),
    (error(403, "Budget limit exceeded", code=403), "no credit"),
    (error(403, "Forbidden", code=403), "check the key"),
    (
        Reply(400, [{"error": {"message": "API key not valid.", "status": "INVALID_ARGUMENT"}}]),
        "check the key",
    ),
    (error(400, "acme/large is not a valid model ID", code=400), "check model"),
    (error(400, "Unsupported value: 0.2", param="temperature"), "the study sets temperature = 0.2"),
    (error(400, "`temperature` and `top_p` cannot both be specified"), "the study sets temperature = 0.2"),
    (error(400, "max_tokens is too large: 4096"), "lower max_output_tokens"),
    (error(400, "This model's maximum context length is 4096 tokens."), "no prompt fits"),
    (error(400, "Your organization must be verified to use top_p", param="top_p"), "check the account"),
    (error(400, "We had to stop your messages."), "We had to stop"),
    (error(400, "context deadline exceeded"), "context deadline"),
    (Reply(422, {"detail": "something new"}), "something new"),
    (Reply(400, b"<html>Bad gateway configuration</html>"), "Bad gateway configuration"),
]


@pytest.mark.parametrize(("reply", "words"), PAUSES)
def test_an_error_of_the_account_or_the_study_and_any_unknown_error_pauses(call, reply, words):
    made = call(reply)
    assert (made.fault.kind, made.objection, made.usage) == (FaultKind.FATAL, False, Usage(model_calls=1))
    assert words in str(made.fault)


@pytest.mark.parametrize(
    "reply",
    [
        error(413, "Request too large, please reduce your message size", code="rate_limit_exceeded"),
        error(200, "Provider returned error", code=429),
        error(402, "Insufficient credits for requests in flight", {"Retry-After": 3}, code=402),
        Reply(429, [{"error": {"message": "You exceeded your current quota", "code": 429}}]),
    ],
)
def test_a_rate_limit_under_any_status_is_retried_and_costs_no_tokens(call, reply):
    made = call(reply)
    assert (made.fault.kind, made.objection, made.usage) == (FaultKind.THROTTLED, False, Usage(model_calls=1))
    assert made.fault.retry_seconds == reply.headers.get("Retry-After", 0)


@pytest.mark.parametrize(
    "reply",
    [
        error(403, "Your input was flagged", code=403, metadata={"reasons": ["x"], "flagged_input": "hello"}),
        error(400, "The response was filtered", code="content_filter", param="prompt"),
        error(400, "This model's maximum context length is 8192 tokens.", code="context_length_exceeded"),
        relayed(400, {"error": {"message": "prompt is too long: 210000 tokens > 200000 maximum"}}),
        Reply(400, {"object": "error", "message": "The input is longer than the model's context length"}),
        Reply(413, b"Request Entity Too Large"),
        error(400, "Unsupported value", param="top_p"),
        error(400, "Invalid value: 'robot'.", param="messages[0].role"),
        error(400, "messages.1: roles must alternate"),
        error(400, "Failed to call a function.", code="tool_use_failed"),
    ],
)
def test_an_objection_to_one_request_is_recognised_and_does_not_blame_the_key(call, reply):
    made = call(reply)
    assert made.objection and "key" not in str(made.fault)


def test_a_sealed_call_shows_neither_the_message_nor_its_cause(call):
    assert "canary" not in str(call(relayed(400, {"error": "canary"}), private=True).fault)


def test_an_error_after_the_model_began_to_write_may_have_been_charged(call):
    choice = {"message": {"content": "par"}, "finish_reason": "error", "error": {"code": 429}}
    made = call(Reply(200, {"choices": [choice]}))
    assert (made.fault.kind, made.estimated) == (FaultKind.THROTTLED, True)


@pytest.mark.parametrize("reply", [error(503), error(200, code=502), DROP])
def test_retries_start_promptly_and_outlast_an_outage_of_a_minute(call, tmp_path, reply):
    context, waits = None, []
    for _ in range(MAX_ATTEMPTS[FaultKind.TRANSIENT] - 1):
        fault = call(reply, context=(context := after(context, context_for(tmp_path)))).fault
        assert fault.kind is FaultKind.TRANSIENT
        waits.append(fault.retry_seconds)
    assert waits[0] == 0 and sum(waits) >= 60


def test_an_unavailable_server_uses_up_no_token_budget(call):
    assert call(error(503)).usage == call(error(529)).usage == Usage(model_calls=1)


@pytest.mark.parametrize(
    ("role", "words", "reported", "cut"),
    [
        ("user", 4500, 4096, True),
        ("user", 4500, 4095, True),
        ("user", 4200, 2050, True),
        ("user", 9000, 5000, True),
        ("user", 4000, 4096, False),
        ("user", 4500, 4300, False),
        ("user", 9000, 12, False),
        ("assistant", 9000, 4096, False),
    ],
)
def test_a_prompt_that_the_server_cut_pauses_and_names_the_setting(call, role, words, reported, cut):
    usage = {"prompt_tokens": reported, "completion_tokens": 1}
    parameters = {"messages": [{"role": role, "content": "the cat " * (words // 2)}]}
    made = call(lambda request: completion(request, "hi", usage=usage), parameters)
    assert (made.fault is not None, made.objection, made.usage.input_tokens) == (cut, False, reported)
    if cut:
        assert made.fault.kind is FaultKind.FATAL and "OLLAMA_CONTEXT_LENGTH" in str(made.fault)


FIELDS = st.sampled_from(["error", "message", "code", "type", "param", "metadata", "raw", "choices"])
BODIES = st.recursive(
    st.none() | st.integers(0, 600) | st.text("0123456789 {}[]\n", max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=4),
)


@given(st.sampled_from([200, 400, 403, 404, 422, 500]), BODIES)
def test_a_body_of_any_shape_that_names_no_known_cause_is_never_an_objection(status, body):
    settings = ModelSettings(model="m")
    if found := read_error(Response(status, body, {})):
        assert not diagnose(found, 0, settings.request(PROGRAM, 0), settings, PROGRAM.keys()).objection
        assert found.message.isprintable()
    else:
        assert status == 200 and isinstance(body["choices"][0], dict)
