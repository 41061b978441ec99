"""The gateway's three APIs, whole and streamed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.gateway import PRICE, chat, http, post, records, replaying
from support.model_server import HANG, Reply, Stream, error, until
from trialfleet.dashboard.calls import read_calls
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.gateway.endpoints import ENDPOINTS
from trialfleet_workers.gateway.session import serving
from trialfleet_workers.models.apis.interface import Event

HI = [{"role": "user", "content": "hi"}]
ASKED = {"chat/completions": {"messages": HI}, "responses": {"input": HI}, "messages": {"messages": HI}}
ARGUMENTS = '{"a": 1}'
# Each reply is "Hello" and a call of f, for 100 tokens in (60 of them cached) and 20 out (5 of reasoning).
CHAT_USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 20,
    "prompt_tokens_details": {"cached_tokens": 60},
    "completion_tokens_details": {"reasoning_tokens": 5},
}
CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
CHOICE = {"index": 0, "finish_reason": "tool_calls"}
TEXT = {"type": "output_text", "text": "Hello", "annotations": []}
OUTPUT = [
    {"type": "message", "id": "m", "role": "assistant", "content": [TEXT]},
    {"type": "function_call", "id": "f", "call_id": "c", "name": "f", "arguments": ARGUMENTS},
]
RESPONSE = {
    "id": "r",
    "status": "completed",
    "usage": {
        "input_tokens": 100,
        "output_tokens": 20,
        "input_tokens_details": {"cached_tokens": 60},
        "output_tokens_details": {"reasoning_tokens": 5},
    },
}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
READ = {"input_tokens": 30, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 10}
WRITTEN = {"output_tokens": 20, "output_tokens_details": {"thinking_tokens": 5}}
WHOLE = {
    "chat/completions": {
        "object": "chat.completion",
        "choices": [CHOICE | {"message": {"role": "assistant", "content": "Hello", "tool_calls": [CALL]}}],
        "usage": CHAT_USAGE,
    },
    "responses": RESPONSE | {"output": OUTPUT},
    "messages": {
        "type": "message",
        "content": [{"type": "text", "text": "Hello"}, TOOL_USE | {"input": {"a": 1}}],
        "stop_reason": "tool_use",
        "stop_sequence": None,
        "usage": READ | WRITTEN,
    },
}


def chunk(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


def block_delta(index, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


EVENTS = {
    "chat/completions": [
        chunk(role="assistant", content="Hel"),
        chunk(role="assistant", content="lo"),
        chunk(tool_calls=[CALL | {"function": {"name": "f", "arguments": ARGUMENTS[:3]}}]),
        chunk(tool_calls=[{"index": 0, "function": {"arguments": ARGUMENTS[3:]}}]),
        {"choices": [CHOICE | {"delta": {}}]},
        {"choices": [], "usage": CHAT_USAGE},
        "[DONE]",
    ],
    "responses": [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_text.delta", "delta": "Hel"},
        {"type": "response.output_text.delta", "delta": "lo"},
        *({"type": "response.output_item.done", "item": item} for item in OUTPUT),
        {"type": "response.completed", "response": RESPONSE},
    ],
    "messages": [
        {"type": "message_start", "message": {"type": "message", "usage": READ | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        block_delta(0, type="text_delta", text="Hel"),
        block_delta(0, type="text_delta", text="lo"),
        {"type": "content_block_start", "index": 1, "content_block": TOOL_USE},
        block_delta(1, type="input_json_delta", partial_json=ARGUMENTS[:3]),
        block_delta(1, type="input_json_delta", partial_json=ARGUMENTS[3:]),
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use", "stop_sequence": None},
            "usage": WRITTEN,
        },
        {"type": "message_stop"},
    ],
}
each_api = pytest.mark.parametrize("path", ASKED)


def ask(gateway, path, **parameters):
    return post(gateway, path, {"model": "small"} | ASKED[path] | parameters)


def events_of(lines):
    texts = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    return [text if text == "[DONE]" else json.loads(text) for text in texts]


def assembled(path, response):
    return ENDPOINTS[path].api.assemble([Event(one) for one in events_of(response.text.splitlines())])


@each_api
def test_events_arrive_before_the_server_has_finished_and_the_whole_reply_is_recorded(server, bind, path):
    seen = threading.Event()

    def events():
        yield EVENTS[path][0]
        assert seen.wait(30)
        yield from EVENTS[path][1:]

    server.script = lambda request: Stream(events())
    body = {"model": "small", "stream": True} | ASKED[path]
    with (
        serving(context := bind(), 1) as gateway,
        http(gateway) as client,
        client.stream("POST", path, json=body) as response,
    ):
        lines = response.iter_lines()
        first = next(line for line in lines if line.startswith("data"))
        seen.set()
        received = events_of([first, *lines])
    # The chunk with the usage goes only to a program that asked for it.
    assert received == [one for one in EVENTS[path] if one != {"choices": [], "usage": CHAT_USAGE}]
    [record] = records(context)
    assert (record["reply"], server.paths) == (WHOLE[path], [f"/v1/{path}"])
    assert record["seconds"] > 0 and not record["estimated"]
    [shown], _ = read_calls([record])
    assert shown.cost.startswith("100 tokens in (60 cached), 20 out (5 reasoning), $0.0004, ")
    assert shown.messages[0] == ("user", "hi") and "Hello" in shown.messages[1][1]


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_calls_are_priced_capped_and_replayed(server, bind, path, stream):
    server.script = lambda request: Stream(EVENTS[path]) if stream else Reply(body=WHOLE[path])
    keys = {"model": {"price": PRICE | {"cached_input": 1, "cache_write": 4}}, "model_calls": 1}
    live = bind(**keys)
    for context in (live, None):
        with serving(context or replaying(bind, live, **keys), 1) as gateway:
            options = {"stream_options": {"include_usage": True}} if "chat" in path else {}
            answered, refused = (ask(gateway, path, stream=stream, **options) for _ in range(2))
        assert (assembled(path, answered) if stream else answered.json()) == WHOLE[path]
        assert (refused.status_code, gateway.metrics["tokens"]) == (402, 120)
    assert (len(server.requests), live.spent.cached_tokens, live.spent.reasoning_tokens) == (1, 60, 5)
    assert live.spent.usd * 10**6 == Decimal(60 + 40 * 2 + 200 + (20 if path == "messages" else 0))


def test_openais_client_reads_a_response_that_the_gateway_turned_into_a_stream(server, bind):
    server.script = lambda request: Reply(body=WHOLE["responses"])
    with serving(bind(), 1) as gateway, http(gateway) as socket:
        client = openai.OpenAI(base_url="http://gateway/v1", api_key="none", http_client=socket)
        with client.responses.stream(model="small", input="hi") as stream:
            deltas = [event.delta for event in stream if event.type.endswith(".delta")]
            assert (deltas, stream.get_final_response().output_text) == (["Hello", ARGUMENTS], "Hello")


@each_api
@pytest.mark.parametrize("ending", [[], [{"type": "error", "error": {"type": "overloaded_error"}}]])
def test_a_stream_that_breaks_off_is_an_outage_and_counts_as_its_worst_case(server, bind, path, ending):
    server.script = lambda request: Stream([*EVENTS[path][:3], *ending])
    with pytest.raises(Fault) as raised, serving(context := bind(), 1) as gateway:
        ask(gateway, path, stream=True)
    assert (raised.value.kind, context.spent.estimated_output_tokens) == (FaultKind.TRANSIENT, 100)


def test_a_prompt_that_a_stream_calls_too_long_is_the_programs_to_handle(server, bind):
    failed = {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}
    server.script = lambda request: Stream([EVENTS["responses"][0], failed])
    with serving(bind(), 1) as gateway:
        assert events_of(ask(gateway, "responses", stream=True).text.splitlines())[-1] == failed


def test_anthropics_server_gets_the_real_key_and_no_stream_shows_it(server, bind, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-made-up-canary")
    leak = block_delta(0, type="text_delta", text="sk-made-up-canary")
    server.script = lambda request: Stream([*EVENTS["messages"][:2], leak, *EVENTS["messages"][2:]])
    model = {"api_key_env": "MY_KEY", "base_url": server.url.removesuffix("/v1"), "max_output_tokens": 4000}
    body = {"model": "small", "messages": HI, "stream": True, "max_tokens": 32_000}
    body["thinking"] = {"type": "enabled", "budget_tokens": 31_999}
    with serving(context := bind(model), 1) as gateway, http(gateway) as client:
        text = client.post(
            "messages?beta=true", json=body, headers={"anthropic-beta": "b", "x-own": "x"}
        ).text
    sent = [server.headers[0][name] for name in ("x-api-key", "anthropic-version", "anthropic-beta", "x-own")]
    assert sent == ["sk-made-up-canary", "2023-06-01", "b", None]
    assert (server.requests[0]["max_tokens"], server.requests[0]["thinking"]["budget_tokens"]) == (4000, 2000)
    assert "[key]" in text and "canary" not in f"{text} {context.attachments}"


def test_a_coding_agents_extras_do_not_reach_the_record(server, bind):
    server.script = lambda request: Reply(body=WHOLE["responses"])
    own = {"type": "custom", "name": "apply_patch"}
    with serving(context := bind(), 1) as gateway:
        extras = {"prompt_cache_key": "new each time", "client_metadata": {}, "max_output_tokens": 10**6}
        ask(gateway, "responses", tools=[own, {"type": "web_search"}], **extras)
    recorded = {"model": "m", "input": HI, "tools": [own], "max_output_tokens": 100}
    assert records(context)[0]["request"] == recorded
    assert server.requests == [recorded | {"prompt_cache_key": "new each time"}]


def test_a_request_whose_size_does_not_bound_its_cost_never_leaves(server, bind):
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    refused = [
        ("responses", {"previous_response_id": "r"}),
        ("responses", {"background": True}),
        ("responses", {"input": [{"id": "stored"}]}),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}),
        ("responses", {"input": [{"type": "function_call_output", "output": [{"type": "input_image"}]}]}),
        ("responses", {"tools": [{"type": "web_search"}]}),
        ("responses", {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}),
        ("responses", {"tools": [{"type": "tool_search", "execution": "server"}]}),
        ("responses", {"max_output_tokens": -1}),
        ("messages", {"system": [image]}),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [image]}]}]},
        ),
        ("messages", {"tools": [{"type": "web_search_20250305"}]}),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        ("messages", {"speed": "fast"}),
        ("messages", {"messages": "hi"}),
    ]
    with serving(bind(), 1) as gateway:
        assert {ask(gateway, path, **parameters).status_code for path, parameters in refused} == {400}
    assert server.requests == []


def test_counting_tokens_is_no_model_call(server, bind):
    with serving(bind(), 1) as gateway:
        bodies = [{"model": "small", "messages": HI, "system": "x" * size} for size in (0, 3000)]
        few, many = (post(gateway, "messages/count_tokens?beta=true", body).json() for body in bodies)
    assert many["input_tokens"] - few["input_tokens"] == 1000
    assert (server.requests, gateway.metrics["model_calls"]) == ([], 0)


def test_a_server_that_cannot_stream_is_named_and_can_be_used(server, bind):
    whole = Reply(body=WHOLE["chat/completions"])
    server.script = lambda request: error(422, "no stream_options") if "stream" in request else whole
    with pytest.raises(Fault, match=r'unsupported = \["stream"\]'), serving(bind(), 1) as gateway:
        chat(gateway, stream=True)
    with serving(bind({"unsupported": ["stream"]}), 1) as gateway:
        assert "Hello" in chat(gateway, stream=True).text


def test_resumed_calls_count_once_and_an_abandoned_call_is_no_fault(server, bind):
    journal = []
    with serving(bind(), 1) as gateway:
        gateway.on_call = journal.append
        first = chat(gateway).json()
    server.script = lambda request: HANG
    with ThreadPoolExecutor() as pool, serving(context := bind(), 1) as gateway:
        gateway.resume(journal)
        assert (chat(gateway).json(), gateway.metrics["model_calls"]) == (first, 1)
        pool.submit(chat, gateway)
        until(lambda: len(server.requests) == 2)
        gateway.abandon(0)
    assert [(one.get("reused"), one["estimated"]) for one in records(context)] == [
        (True, False),
        (None, True),
    ]


_JSON = st.sampled_from([None, 1, "x", [], [1], {}, {"index": []}, [{"delta": 1}], [{"index": {}}]])


@each_api
@settings(max_examples=40, derandomize=True)
@given(data=st.data())
def test_no_damaged_stream_makes_the_reader_raise(path, data):
    events = [dict(one) if isinstance(one, dict) else one for one in EVENTS[path]]
    victim = data.draw(st.sampled_from([one for one in events if isinstance(one, dict)]))
    victim[data.draw(st.sampled_from(sorted(victim)))] = data.draw(_JSON)
    api = ENDPOINTS[path].api
    if (reply := api.assemble([Event(one) for one in events])) and api.is_finished(reply):
        assert api.is_last([*api.events(reply)][-1])
