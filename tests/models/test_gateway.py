"""The gateway by itself, with the test in the place of the program."""

import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.gateway import PRICE, chat, http, post, records, replaying
from support.model_server import HANG, Reply, after, completion, error, until
from support.plugins import pinning_for
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.gateway.binding import max_gateway_usage, with_gateway
from trialfleet_workers.gateway.session import serving
from trialfleet_workers.gateway.settings import GatewaySettings
from trialfleet_workers.programs.confinement import Confinement

DOUBLE = {"command": [sys.executable, "-c", "import json, sys; print(2 * json.load(sys.stdin)['n'])"]}


def test_the_official_client_reaches_a_model_whose_key_it_never_has(server, bind, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-the-real-key")
    asked = {"model": "small", "messages": [{"role": "user", "content": "hi"}]}
    with serving(context := bind({"api_key_env": "MY_KEY"}), 1) as gateway, http(gateway) as socket:
        client = openai.OpenAI(base_url="http://gateway/v1", api_key="none", http_client=socket)
        assert [model.id for model in client.models.list()] == ["small"]
        whole = client.chat.completions.create(**asked)
        usage = {"include_usage": True}
        first, last = client.chat.completions.create(**asked, stream=True, stream_options=usage)
    seeds = [request["seed"] for request in server.requests]
    assert [whole.choices[0].message.content, first.choices[0].delta.content] == [
        f"reply to {s}" for s in seeds
    ]
    assert whole.usage.total_tokens + last.usage.total_tokens == context.spent.tokens == server.tokens
    assert gateway.metrics == {
        "tokens": server.tokens,
        "usd": server.usd(PRICE),
        "model_calls": 2,
        "tool_calls": 0,
    }
    streamed = {"stream": True, "stream_options": usage}
    sent = [record["request"] for record in records(context)]
    assert [sent[0], sent[1] | streamed] == server.requests
    assert (server.headers[0]["Authorization"], server.requests[1]["model"]) == (
        "Bearer sk-the-real-key",
        "m",
    )
    assert not gateway.sockets["TRIALFLEET_GATEWAY"].exists()


def test_seeds_follow_the_evaluation_and_the_request_but_not_the_order_of_calls(bind):
    def replies(seed, texts):
        with serving(bind(), seed) as gateway:
            return {(text, chat(gateway, text).json()["choices"][0]["message"]["content"]) for text in texts}

    assert len({reply for _, reply in replies(1, "aab")}) == 3
    assert replies(1, "aab") == replies(1, "baa")
    assert not replies(1, "ab") & replies(2, "ab")


def user(content, **fields):
    return {"messages": [{"role": "user", "content": content, **fields}]}


@pytest.mark.parametrize(
    "parameters",
    [
        {"model": "large"},
        {"model": "m"},
        {"n": 2},
        {"best_of": 5},
        {"n_predict": -1},
        {"max_tokens": -1},
        {"max_completion_tokens": 1e9},
        {"service_tier": "priority"},
        {"modalities": ["audio"]},
        {"web_search_options": {}},
        {"prediction": {"type": "content", "content": "x"}},
        {"tools": [{"type": "web_search"}]},
        {"messages": []},
        {"messages": ["hi"]},
        user([{"type": "image_url", "image_url": {"url": "data:,"}}]),
        user([{"type": "text", "text": "x", "cache_control": {}}]),
        user("x", images=["AAAA"]),
        user("x", audio={"id": "a"}),
    ],
    ids=str,
)
def test_a_request_that_could_cost_more_than_its_reservation_never_leaves(server, bind, parameters):
    with serving(context := bind(), 1) as gateway:
        refused = chat(gateway, **parameters)
    assert refused.status_code in (400, 404) and refused.json()["error"]["message"]
    assert (server.requests, context.spent) == ([], Usage())


def test_a_program_can_lower_the_output_limit_but_not_raise_it(server, bind):
    with serving(bind({"temperature": 0.5}), 1) as gateway:
        chat(gateway, max_tokens=10**6, n=1, user="me")
        chat(gateway, max_tokens=7, temperature=0)
    assert [(r["max_completion_tokens"], r["temperature"]) for r in server.requests] == [(100, 0.5), (7, 0)]
    assert not {"max_tokens", "n", "user"} & set(server.requests[0])


def test_reasoning_details_reach_the_program_and_can_be_sent_back(server, bind):
    details = [{"type": "reasoning.encrypted", "data": "abc", "index": 0}]
    message = {"role": "assistant", "content": "hi", "refusal": None, "reasoning_details": details}
    server.script = lambda request: completion(request, "hi", choices=[{"message": message}])
    with serving(bind(), 1) as gateway:
        received = chat(gateway).json()["choices"][0]["message"]
        assert chat(gateway, messages=[received]).status_code == 200
    assert server.requests[1]["messages"][0]["reasoning_details"] == details


def test_malformed_requests_are_refused_and_the_gateway_carries_on(bind):
    with serving(bind(), 1) as gateway, http(gateway) as client:
        for content in (b"", b"[1]", b'{"a": NaN}', b"\xff", b'{"a":' * 10_000):
            assert client.post("/chat/completions", content=content).status_code == 400
        assert client.post("/chat/completions", content=b" " * (16 * 2**20 + 1)).status_code == 413
        assert client.post("/embeddings", json={}).status_code == 404
        assert chat(gateway).status_code == 200


def test_a_client_that_stops_sending_before_it_reads_gets_its_reply(bind):
    body = json.dumps({"model": "small", "messages": [{"role": "user", "content": "hi"}]})
    with serving(bind(), 1) as gateway, socket.socket(socket.AF_UNIX) as client:
        client.connect(str(gateway.sockets["TRIALFLEET_GATEWAY"]))
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200 OK")


@pytest.mark.parametrize("cap", [{"model_calls": 5}, {"tokens": 2000}, {"usd": 0.006}], ids=str)
def test_caps_hold_under_parallel_calls_that_use_all_they_may(server, bind, cap):
    usage = {"prompt_tokens": 500, "completion_tokens": 100, "total_tokens": 600}
    server.script = lambda request: completion(request, "hi", usage=usage)
    with serving(context := bind(**cap), 1) as gateway, ThreadPoolExecutor(80) as pool:
        statuses = [response.status_code for response in pool.map(lambda _: chat(gateway), range(80))]
    [(name, limit)] = cap.items()
    counted = {"model_calls": len(server.requests), "tokens": server.tokens, "usd": server.usd(PRICE)}
    assert limit / 2 < counted[name] == gateway.metrics[name] <= limit
    assert statuses.count(402) == context.observed["capped_calls"] == 80 - len(server.requests)
    assert getattr(context.spent, name) <= getattr(max_gateway_usage(context.data), name)


def test_calls_run_in_parallel_and_wait_for_room_that_others_only_hold(server, bind):
    together = threading.Barrier(2, timeout=30)
    server.script = lambda request: f"number {together.wait()}"
    with serving(bind(tokens=2000), 1) as gateway, ThreadPoolExecutor(8) as pool:
        assert {response.status_code for response in pool.map(lambda _: chat(gateway), range(8))} == {200}


def test_missing_usage_counts_against_the_caps_as_the_worst_case(server, bind):
    server.script = lambda request: completion(request, "hi", usage=None)
    with serving(bind(tokens=1000), 1) as gateway:
        assert [chat(gateway).status_code for _ in range(2)] == [200, 402]
    assert gateway.metrics["tokens"] > 600


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 3000), st.integers(0, 100)), max_size=6))
def test_no_calls_within_the_caps_cost_more_than_an_evaluation_reserves(calls):
    prices = {"a": {"input": 1, "output": 9}, "b": {"input": 4, "output": 2}}
    models = {name: {"price": price, "max_output_tokens": 100} for name, price in prices.items()}
    settings = GatewaySettings.parse({"models": models, "model_calls": 6, "tokens": 5000})
    spent = sum((settings.models["ab"[which]].cost(*tokens) for which, *tokens in calls), Usage())
    assert spent.exceeds(settings.caps) or spent.usd <= settings.max_usage.usd == Decimal("0.023")


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error(503), FaultKind.TRANSIENT),
        (Reply(200, b"<html>"), FaultKind.TRANSIENT),
        (error(429, headers={"Retry-After": 9}), FaultKind.THROTTLED),
        (error(401), FaultKind.FATAL),
        (error(400, "max_completion_tokens is not permitted"), FaultKind.FATAL),
    ],
)
def test_an_outage_stops_the_program_and_is_a_fault_whatever_it_made_of_it(server, bind, reply, kind):
    server.script = lambda request: reply
    with pytest.raises(Fault) as raised, serving(context := bind(), 1) as gateway:
        assert [chat(gateway).status_code for _ in range(2)] == [503, 503]
        assert gateway.context.stop.is_set() and not context.stop.is_set()
    assert (raised.value.kind, raised.value.retry_seconds) == (kind, 9 * (kind == FaultKind.THROTTLED))
    assert len(server.requests) == len(records(context)) == context.spent.model_calls == 1


def test_replies_that_an_interrupted_attempt_paid_for_are_not_bought_again(server, bind):
    def attempt(earlier, texts):
        context = after(earlier, bind())
        with suppress(Fault), serving(context, 1) as gateway:
            for text in texts:
                chat(gateway, text)
        return context, gateway

    server.script = lambda request: error(500) if len(server.requests) in (3, 4) else "hi"
    first, _ = attempt(None, "abc")
    second, _ = attempt(first, "ac")
    third, gateway = attempt(second, "abc")
    assert "".join(request["messages"][0]["content"] for request in server.requests) == "abccc"
    assert (third.spent.model_calls, gateway.metrics["tokens"]) == (1, server.tokens)
    assert [record.get("reused") for record in records(third)] == [True, True, None]


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (error(400, "too long for the context"), 400),
        (error(400, "Only the default temperature is supported", param="temperature"), 400),
        (error(200, "no", code=403, metadata={"reasons": ["violence"], "flagged_input": "hi"}), 403),
    ],
)
def test_an_objection_to_one_request_reaches_the_program_and_its_replay(server, bind, reply, status):
    server.script = lambda request: reply
    for context in (live := bind(), None):
        with serving(context or replaying(bind, live), 1) as gateway:
            rejected = chat(gateway, temperature=0)
        assert (rejected.status_code, rejected.json()) == (status, reply.body)


@pytest.mark.parametrize(("timeout", "kind"), [(3, FaultKind.TRANSIENT), (300, FaultKind.STOPPED)])
def test_a_program_that_gives_up_on_a_hung_server_gets_no_score(server, bind, timeout, kind):
    server.script = lambda request: HANG
    context = bind({"timeout": timeout})
    with ThreadPoolExecutor() as pool, pytest.raises(Fault) as raised, serving(context, 1) as gateway:
        pool.submit(chat, gateway)
        until(lambda: server.requests)
        if kind == FaultKind.STOPPED:
            context.stop.set()
            until(gateway.context.stop.is_set)
    assert raised.value.kind == kind
    assert context.spent.output_tokens == 100


def test_tools_are_offered_run_counted_capped_and_recorded(bind, tmp_path):
    (tmp_path / "words.txt").write_text("pinned")
    tools = {
        "double": DOUBLE | {"description": "Twice n"},
        "read": {"command": ["cat", "words.txt"], "files": "*.txt"},
    }
    context = bind(tools=tools, tool_calls=3)
    (tmp_path / "words.txt").write_text("edited since")
    with serving(context, 1) as gateway, http(gateway) as client:
        assert client.get("/tools").json()["data"][0]["function"]["description"] == "Twice n"
        assert post(gateway, "/tools/read", {}).json() == {"output": "pinned", "error": None}
        assert "KeyError" in post(gateway, "/tools/double", {}).json()["error"]
        assert post(gateway, "/tools/triple", {}).status_code == 404
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda _: post(gateway, "/tools/double", {"n": 21}), range(4)))
    assert sorted(reply.json().get("output", "capped") for reply in replies) == ["42\n", *["capped"] * 3]
    assert gateway.metrics["tool_calls"] == sum("tool" in record for record in records(context)) == 3
    assert set(context.attachments) == {"gateway"}


def test_a_tool_that_asks_for_another_attempt_is_a_fault(bind):
    context = bind(tools={"flaky": {"command": ["sh", "-c", "exit 75"]}})
    with pytest.raises(Fault, match='the tool "flaky"'), serving(context, 1) as gateway:
        post(gateway, "/tools/flaky", {})


def test_a_private_gateway_records_cost_but_no_words(server, bind):
    server.script = lambda request: error(500, "hush") if len(server.requests) > 1 else "hush"
    context = bind(tools={"echo": {"command": ["cat"]}})
    with pytest.raises(Fault) as raised, serving(context, 1, private=True) as gateway:
        assert "hush" in post(gateway, "/tools/echo", {"say": "hush"}).text
        assert "hush" in chat(gateway, "hush").text
        chat(gateway, "hush")
    assert len(records(context)) == 3 and records(context)[0]["usage"]
    assert "hush" not in f"{context.attachments} {context.observed} {raised.value}"


@pytest.mark.parametrize("unsupported", [[], ["seed"]])
def test_a_replay_gives_the_same_replies_and_metrics_with_no_server(server, bind, unsupported):
    def program(gateway):
        chats = [chat(gateway, text) for text in "aabc"]
        return [(reply.status_code, reply.json()) for reply in (*chats, post(gateway, "/tools/t", {"n": 1}))]

    server.script = lambda request: f"reply {len(server.requests)}"
    keys = {"model": {"unsupported": unsupported}, "model_calls": 3}
    with serving(context := bind(tools={"t": DOUBLE}, **keys), 1) as live:
        replies = program(live)
    again = replaying(bind, context, tools={"t": {"command": ["false"]}}, **keys)
    with serving(again, 1) as replayed:
        assert program(replayed) == replies
    assert [status for status, _ in replies] == [200, 200, 200, 402, 200]
    assert (replayed.metrics, again.spent, len(server.requests)) == (live.metrics, Usage(), 3)
    assert again.recording.unused == []


def test_a_replay_says_where_a_request_differs_from_the_record(server, bind):
    with serving(context := bind(), 1) as gateway:
        for text in ("first", "other", "the time is 10:00"):
            chat(gateway, text)
    with pytest.raises(Fault) as raised, serving(replaying(bind, context), 1) as gateway:
        chat(gateway, "first")
        chat(gateway, "the time is 10:05")
    assert "after 1 matched" in str(raised.value)
    assert 'messages.0.content is "the time is 10:05" but was "the time is 10:00"' in str(raised.value)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_call": 3}, 'did you mean "model_calls"'),
        ({"models": {}}, "has no models or tools"),
        ({"models": ["small"]}, "a table for each model"),
        ({"model": {"base_url": "http://me:pw@127.0.0.1"}}, "must not hold credentials"),
        ({"model": {"price": None}, "usd": 1}, r"\[gateway\] usd needs a price"),
        ({"model": {"price": None}, "study": {"budget": {"usd": 1}}}, r"\[budget\] usd needs a price"),
        ({"model": {"price": None}, "study": {"metrics": {"usd": "min"}}}, r"\[metrics\] usd needs a price"),
        ({"tokens": 200}, "too low for one call"),
        ({"program": {"env": ["OPENAI_API_KEY"]}}, "could bypass the caps"),
        ({"tools": {"a/b": DOUBLE}}, "a name is"),
        ({"tools": {"t": DOUBLE | {"files": ["none.py"]}}}, r"\[gateway.tools.t\] files"),
        ({"tools": {"t": DOUBLE | {"isolation": "podman", "image": "other"}}}, "the same image as"),
    ],
)
def test_a_gateway_that_cannot_work_is_refused_when_the_study_is_read(bind, keys, words):
    with pytest.raises(BadInput, match=words):
        bind(**keys)


@pytest.mark.parametrize(("cap", "warned"), [(5, False), (6, True)])
def test_caps_that_no_budget_could_reserve_are_warned_of(server, tmp_path, cap, warned):
    gateway = {"models": {"m": {"base_url": server.url}}, "model_calls": cap}
    pinning = pinning_for(tmp_path, gateway=gateway, budget={"model_calls": 5})
    with_gateway(Traits(confined=True), Confinement(isolation="bubblewrap"), pinning)
    assert ["lower cap in [gateway] model_calls" in warning for warning in pinning.warnings] == [
        True
    ] * warned
