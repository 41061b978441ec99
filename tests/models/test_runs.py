"""Whole runs with embedded workers, against the scripted server."""

import json
import re
import sys
from collections import Counter
from itertools import count

import pytest

from support.model_server import HANG, completion, error, ignorer, learner, prompt_of

TINY = {"rounds": 1, "arms": ["memory"]}


def llm(server, **keys):
    return {"kind": "llm", "model": "m", "base_url": server.url, "shortlist": 24, **keys}


@pytest.mark.parametrize(("model", "helps"), [(learner, True), (ignorer, False)])
def test_a_model_helps_only_if_it_uses_its_evidence(desk, server, model, helps):
    server.script = model
    summary = desk.run(
        forecaster=llm(server), design={"sample": 12, "batch": 4, "rounds": 1, "replicates": 10}
    )
    assert (summary["verdict"]["result"] == "helps") == helps
    calls = {arm: spent["model_calls"] for arm, spent in summary["spent_by_arm"].items()}
    assert calls == {"memory": 20, "placebo": 20, "neutral": 10}
    assert (summary["spent"]["model_calls"], summary["spent"]["tokens"]) == (
        len(server.requests),
        server.tokens,
    )
    assert not any(arm in json.dumps(server.requests) for arm in calls)
    assert "card c1" in desk.call("logs", summary["run"]).out
    desk.call("verify", summary["run"])


def test_every_transient_error_is_retried_counted_and_paid_for_and_changes_no_result(desk, server):
    troubles = [
        lambda request: error(429, headers={"Retry-After": 0.2}),
        lambda request: error(500),
        lambda request: completion(request, ""),
        lambda request: completion(request, json.dumps(learner(request))[:-9], "length"),
        lambda request: completion(request, f"```json\n{json.dumps(learner(request))}\n```", usage=None),
        lambda request: HANG,
        lambda request: completion(request, "<think>" + json.dumps(learner(request)), model="another"),
    ]
    calm = desk.run(name="calm", forecaster=llm(server), design=TINY)
    server.script = lambda request: troubles.pop(0)(request)
    server.usages.clear()
    summary = desk.run(forecaster=llm(server, timeout=3), design=TINY)
    assert (troubles, summary["result_digest"]) == ([], calm["result_digest"])
    assert (summary["spent"]["model_calls"], summary["spent_by_arm"]["memory"]["invalid_replies"]) == (7, 2)
    assert summary["spent"]["tokens"] == server.tokens and not summary["reserved"]["tokens"]
    assert summary["unaccounted_by_arm"]["memory"]["output_tokens"] == 3 * 4096
    assert summary["model_changed"] and not calm["model_changed"]


def test_a_model_that_stays_invalid_pauses_the_run_and_nothing_stands_in_for_it(desk, server):
    server.script = lambda request: learner(request) if prompt_of(request)["task"] == "reflect" else "Sorry."
    summary = desk.run(forecaster=llm(server), design=TINY, code=3)
    assert "no whole JSON" in summary["reason"]
    assert {line["round"] for line in desk.export(summary["run"])} == {0}
    seeds = Counter(request["seed"] for request in server.requests[1:])
    assert list(seeds.values()) == [1] * summary["spent_by_arm"]["memory"]["invalid_replies"]


def test_a_bad_key_pauses_at_once_and_a_good_one_continues_the_run(desk, server):
    def guarded(request):
        return learner(request) if server.headers[-1]["Authorization"] == "Bearer good-key" else error(401)

    server.script, desk.env["MY_KEY"] = guarded, "wrong-key"
    study = {"forecaster": llm(server, api_key_env="MY_KEY"), "design": TINY}
    paused = desk.run(**study, code=3)
    assert "MY_KEY" in paused["reason"] and len(server.requests) == 1
    desk.env["MY_KEY"] = "good-key"
    assert desk.run(**study)["run"] == paused["run"]


def test_a_server_that_refuses_length_limits_in_a_schema_still_guides_a_run(desk, server):
    refusal = error(400, "Invalid schema: 'maxItems' is not permitted.", param="response_format")
    server.script = lambda request: refusal if "maxItems" in json.dumps(request) else learner(request)
    summary = desk.run(forecaster=llm(server, model="azure"), design=TINY)
    assert (summary["state"], summary["spent_by_arm"]["memory"]["invalid_replies"]) == ("finished", 0)


CATCHES_ERRORS = """
import http.client, json, os, socket
connection = http.client.HTTPConnection("gateway")
connection.sock = socket.socket(socket.AF_UNIX)
connection.sock.connect(os.environ["TRIALFLEET_GATEWAY"])
try:
    connection.request("POST", "/v1/chat/completions", '{"model": "m", "messages": [{"content": "hi"}]}')
    score = len(json.load(connection.getresponse())["choices"])
except Exception:
    score = 0
print(json.dumps({"score": score}))
"""


@pytest.mark.parametrize("mode", ["desk", "fleet"])
def test_a_spending_limit_pauses_the_run_even_if_the_program_prints_a_score(request, server, mode):
    desk = request.getfixturevalue(mode)
    if mode == "fleet":
        desk.worker(slots=1)
    limit, turns = error(400, "You have reached your specified API usage limits."), count()
    server.script = lambda request: "hi" if next(turns) < 2 else limit
    desk.write("score.py", CATCHES_ERRORS)
    study = {
        "evaluator": {
            "kind": "command",
            "command": [sys.executable, "-S", "score.py"],
            "files": ["score.py"],
        },
        "gateway": {"models": {"m": {"base_url": server.url}}},
        "design": {"sample": 4, "batch": 1, **TINY},
    }
    paused = desk.run(**study, code=3)
    assert "usage limits" in paused["reason"] and paused["evaluations"] <= 2
    server.script = lambda request: "hi"
    lines = desk.export(desk.run(**study)["run"])
    assert [line["metrics"] for line in lines] == [{"score": 1}] * 5


def test_a_model_guides_an_async_search_with_several_picks_a_forecast_and_within_its_estimate(desk, server):
    server.script = learner
    design = {"kind": "async", "evaluations": 30, "sample": 8, "controls": 4, "parallel": 1}
    tables = {"forecaster": llm(server, reflect=False), "design": design}
    most = int(re.search(r"at most (\d+) model calls", desk.call("check", desk.study(**tables)).out)[1])
    assert "budget" in desk.run(code=3, budget={"model_calls": 4}, **tables)["reason"]
    summary = desk.run(**tables)
    calls = {arm: spent["model_calls"] for arm, spent in summary["spent_by_arm"].items()}
    assert summary["evaluations"] == 30 and len(server.requests) == sum(calls.values()) <= most
    assert calls["memory"] <= 7 and calls["placebo"] == calls["neutral"] >= 2
    desk.call("verify", "small", "--recompute")
