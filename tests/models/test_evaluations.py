"""Programs that use the gateway from inside real sandboxes."""

import json
import re
from pathlib import Path

import pytest

from support.images import base_image
from support.model_server import HANG, error
from support.plugins import context_for, pinning_for
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.registry import find

KEY = "sk-gateway-0123456789"
CLIENT = """
import http.client, json, os, socket, sys, time

def post(path, body):
    connection = http.client.HTTPConnection("gateway")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(os.environ["TRIALFLEET_GATEWAY"])
    connection.request("POST", path, json.dumps(body))
    return json.load(connection.getresponse())

def chat(text):
    return post("/v1/chat/completions", {"model": "m", "messages": [{"role": "user", "content": text}]})
"""


class Evaluation:
    def __init__(self, folder, server, source, tables=None, model=None, tools=None, **keys):
        (folder / "program.py").write_text(CLIENT + source)
        kind = "python" if "function" in keys else "command"
        if kind == "command":
            keys |= {"command": ["python3", "program.py"], "files": ["program.py"]}
        self.evaluator = find("evaluator", kind).parse({"isolation": "bubblewrap"} | keys, "evaluator")
        gateway = {"models": {"m": {"base_url": server.url} | (model or {})}, "tools": tools or {}}
        self.pinning = pinning_for(folder, gateway=gateway, **(tables or {}))
        self.traits = self.evaluator.bind(self.pinning)
        self.context = context_for(folder / "scratch", self.pinning, self.traits, sealed=self.pinning.sealed)

    def __call__(self):
        cases = "sealed" if self.context.sealed else "search"
        request = EvaluateRequest(Option.of({"x": 1}), list(self.pinning.study.metrics), 7, cases)
        return self.evaluator.evaluate(request, self.context)


@pytest.mark.parametrize("isolation", ["process", "bubblewrap", "podman"])
def test_a_program_reaches_models_and_tools_but_no_key_and_cannot_misreport_its_cost(
    tmp_path, server, monkeypatch, isolation
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = lambda request: f"you sent {server.headers[-1]['Authorization']}"
    source = f"""
seen = str([chat("hi"), post("/v1/tools/env", {{}}), os.environ])
assert "you sent Bearer" in seen and "TRIALFLEET_SEED" in seen, seen
print(json.dumps({{"score": seen.count("".join(reversed({KEY[::-1]!r}))), "tokens": 0, "model_calls": 0}}))
"""
    keys = {"isolation": isolation} | ({"image": base_image()} if isolation == "podman" else {})
    metrics = dict.fromkeys(["score", "tokens", "model_calls", "tool_calls"], "min")
    evaluate = Evaluation(
        tmp_path, server, source, {"metrics": metrics}, tools={"env": {"command": ["env"]}}, **keys
    )
    assert evaluate() == Outcome(
        "ok", {"score": 0, "tokens": server.tokens, "model_calls": 1, "tool_calls": 1}
    )
    assert evaluate.context.spent.tokens == server.tokens
    assert (
        evaluate.traits.metered and evaluate.evaluator.worst_case(None, evaluate.context).model_calls == 100
    )
    assert bool(evaluate.pinning.warnings) == (isolation == "process")


def test_a_confined_program_cannot_go_round_the_gateway(tmp_path, server):
    source = (
        f"print(json.dumps({{'score': socket.socket().connect_ex(('127.0.0.1', {server.server_port}))}}))"
    )
    assert Evaluation(tmp_path, server, source)().metrics["score"] != 0


def test_a_function_runs_the_documented_client_and_returns_only_its_own_metric(tmp_path, server):
    page = (Path(__file__).parents[2] / "docs" / "gateway.md").read_text()
    documented = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace('"small"', '"m"')
    source = f"{documented}\ndef score(params):\n    return len(reply.choices[0].message.content)\n"
    server.script = lambda request: "four"
    tables = {"metrics": {"tokens": "min", "score": "max"}}
    outcome = Evaluation(tmp_path, server, source, tables, function="program:score")()
    assert outcome == Outcome("ok", {"tokens": server.tokens, "score": 4})


@pytest.mark.parametrize("ending", ["print('{\"score\": 0}')", "sys.exit(1)", "time.sleep(1000)"])
def test_an_outage_is_a_fault_however_the_program_takes_it(tmp_path, server, ending):
    server.script = lambda request: error(500)
    with pytest.raises(Fault, match="answered 500") as raised:
        Evaluation(tmp_path, server, f"chat('hi'); {ending}")()
    assert raised.value.kind == FaultKind.TRANSIENT


def test_a_program_that_ends_while_the_server_hangs_gets_no_score(tmp_path, server):
    arrived = tmp_path / "arrived"
    server.script = lambda request: arrived.touch() or HANG
    source = f"""
import threading
threading.Thread(target=chat, args=["hi"], daemon=True).start()
while not os.path.exists("{arrived}"):
    time.sleep(0.01)
print(json.dumps(dict(score=0)))
"""
    with pytest.raises(Fault, match="no reply"):
        Evaluation(tmp_path, server, source, model={"timeout": 3}, isolation="process")()


def test_a_sealed_evaluation_records_no_prompt_and_its_tools_see_no_sealed_file(tmp_path, server):
    (tmp_path / "held.txt").write_text("the sealed question")
    server.script = lambda request: request["messages"][0]["content"]
    source = """
chat(open("held.txt").read())
print(json.dumps({"score": post("/v1/tools/ls", {})["output"].count("held")}))
"""
    tables, tools = {"design": {"confirm": {}}}, {"ls": {"command": ["ls"], "files": "*"}}
    evaluate = Evaluation(tmp_path, server, source, tables, tools=tools, sealed="held.txt")
    assert evaluate() == Outcome("ok", {"score": 0})
    assert json.loads(evaluate.context.attachments["calls"])[0]["usage"]["model_calls"] == 1
    assert "sealed question" in str(server.requests) and "sealed question" not in str(
        evaluate.context.attachments
    )
