"""The gateway's loopback port, as programs in each kind of sandbox find it."""

import json
import socket
import sys

import pytest

from support.images import base_image
from support.plugins import context_for, pinning_for
from trialfleet_core.space.options import Option
from trialfleet_workers.evaluators.command import CommandEvaluator
from trialfleet_workers.plugins.interfaces import EvaluateRequest

PROGRAM = """
import http.client, json, os, sys
def ask(port, headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        body = {"model": "small", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    except ConnectionRefusedError:
        return None
    return connection.getresponse().status
env = {name: value for name, value in os.environ.items() if name.startswith(("OPENAI_", "ANTHROPIC_"))}
port = int(env["OPENAI_BASE_URL"].split(":")[2].removesuffix("/v1"))
keys = [{"Authorization": "Bearer " + env["OPENAI_API_KEY"]}, {"x-api-key": env["OPENAI_API_KEY"]},
        {"Authorization": "Bearer other"}, {}]
seen = {"env": env, "port": port, "statuses": [ask(port, key) for key in keys]}
print(json.dumps({"score": 1, "notes": json.dumps(seen | {"direct": ask(int(sys.argv[1]), {})})}))
"""


def observe(server, folder, **keys):
    server.script = lambda request: "hello"
    (folder / "program.py").write_text(PROGRAM)
    python = "python3" if "image" in keys else sys.executable
    command = [python, "-S", "program.py", str(server.server_port)]
    evaluator = CommandEvaluator.parse({"command": command, "files": ["program.py"], **keys})
    models = {"small": {"base_url": server.url, "max_output_tokens": 10}}
    pinning = pinning_for(folder, gateway={"models": models})
    context = context_for(folder / "scratch", pinning, evaluator.bind(pinning))
    outcome = evaluator.evaluate(EvaluateRequest(Option.of({}), ["score"], 1), context)
    assert outcome.status == "ok", outcome.reason
    return json.loads(outcome.notes)


@pytest.mark.parametrize(
    "keys",
    [{"isolation": "bubblewrap"}, {"isolation": "bubblewrap", "max_processes": 9}, {"isolation": "podman"}],
)
def test_a_sandbox_has_the_port_but_no_network_and_no_real_key(server, tmp_path, monkeypatch, keys):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-canary")
    image = {"image": base_image()} if keys["isolation"] == "podman" else {}
    seen = observe(server, tmp_path, **keys, **image)
    assert (seen["statuses"], seen["direct"]) == ([200] * 4, None)
    assert seen["env"]["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:28471"
    assert seen["env"]["ANTHROPIC_API_KEY"] == seen["env"]["OPENAI_API_KEY"]
    assert seen["env"]["OPENAI_API_KEY"].startswith("trialfleet-")
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer sk-made-up-canary"}


def test_a_port_that_others_can_reach_needs_the_attempts_own_key_and_closes_with_it(server, tmp_path):
    both = [observe(server, tmp_path, **keys) for keys in ({}, {"isolation": "bubblewrap", "network": True})]
    assert [seen["statuses"] for seen in both] == [[200, 200, 401, 401]] * 2
    assert both[0]["env"]["OPENAI_API_KEY"] != both[1]["env"]["OPENAI_API_KEY"]
    socket.create_server(("127.0.0.1", both[1]["port"])).close()


def test_a_study_that_gives_a_providers_key_gets_none_of_the_gateways_variables_for_it(server, tmp_path):
    env = observe(server, tmp_path, isolation="bubblewrap", env={"ANTHROPIC_API_KEY": "own"})["env"]
    assert (env["ANTHROPIC_API_KEY"], "ANTHROPIC_BASE_URL" in env) == ("own", False)
