"""How the evaluator, the proposer and the forecaster share `[gateway]`."""

import sys

import pytest

from support.plugins import pinning_for
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.gateway.binding import with_gateway
from trialfleet_workers.gateway.settings import GatewaySettings
from trialfleet_workers.programs.confinement import Confinement

FORECASTER = """
import http.client, json, os, sys
connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].split("/")[2])
body = json.dumps({"model": "small", "messages": [{"role": "user", "content": "Guess"}]})
connection.request("POST", "/v1/chat/completions", body, {"x-api-key": os.environ["ANTHROPIC_API_KEY"]})
guess = float(json.load(connection.getresponse())["choices"][0]["message"]["content"])
asked = json.load(sys.stdin)
metrics = {metric["name"]: [guess - 1, guess, guess + 1] for metric in asked["metrics"]}
print(json.dumps({"forecasts": [{"option": one["option"], "metrics": metrics} for one in asked["options"]]}))
"""


def settings_of(folder, role, **keys):
    table = {"models": {"m": {"price": {"input": 1, "output": 10}}}, "tools": {"t": {"command": ["cat"]}}}
    pinning = pinning_for(folder, gateway=table | keys)
    programs = {"proposer": {"kind": "command"}, "forecaster": {"kind": "command"}}
    pinning.place, pinning.study = role, pinning.study.model_copy(update=programs)
    data = with_gateway(Traits(), Confinement(), pinning, agent=role == "proposer").data
    return GatewaySettings.parse(data["gateway"]["settings"]) if data else None


def test_each_program_has_its_own_caps_and_an_agent_has_room_by_default(tmp_path):
    keys = {"usd": 1, "proposer": {"usd": 9}, "evaluator": {"model_calls": 0}}
    evaluator, agent, forecaster = (
        settings_of(tmp_path, role, **keys) for role in ("evaluator", "proposer", "forecaster")
    )
    assert (evaluator.models, [*evaluator.tools], evaluator.max_usage.usd) == ({}, ["t"], 0)
    assert (agent.usd, agent.tokens, agent.models["m"].max_output_tokens) == (9, 20_000_000, 16_384)
    assert (forecaster.usd, forecaster.tokens, forecaster.tools) == (1, 200_000, {})
    assert settings_of(tmp_path, "proposer", usd=0.1).models["m"].max_output_tokens == 4096
    assert settings_of(tmp_path, "evaluator", evaluator={"model_calls": 0, "tool_calls": 0}) is None


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"evaluator": {"token": 1}}, r'\[gateway.evaluator\].*"tokens"'), ({"proposer": {}}, "no effect")],
)
def test_caps_that_would_do_nothing_are_refused(bind, keys, words):
    with pytest.raises(BadInput, match=words):
        bind(**keys)


def test_a_command_forecaster_calls_a_model_and_pays_for_its_arm(desk, server):
    server.script = lambda request: "3"
    desk.write("guess.py", FORECASTER)
    summary = desk.run(
        forecaster={"kind": "command", "command": [sys.executable, "-S", "guess.py"], "files": ["guess.py"]},
        design={"sample": 2, "batch": 1, "rounds": 2, "arms": ["memory"]},
        gateway={"models": {"small": {"base_url": server.url}}},
    )
    assert summary["spent_by_arm"]["memory"]["tokens"] == summary["spent"]["tokens"] == server.tokens > 0
