"""The manual's recipes, with the real agents that `make agent-check` installs in the folder `AGENTS`.

Each runs in Bubblewrap with no network and an empty home folder. The model is scripted, and its key made up.
"""

import json
import os
import re
import tomllib
from pathlib import Path

import pytest

from support.agents import await_text, calling, only_candidate, open_gate, started, texts, with_acp
from support.model_server import Reply

KEY = "made-up-key-0123456789"
SHELLS = {"bash": "command", "exec_command": "cmd", "shell_command": "command"}
STEPS = (
    "echo value=5 > knobs.txt; git status --short",
    "check",
    "echo waiting; until [ -e {gates}/go ]; do sleep 0.1; done",
)


def recipe(heading):
    page = (Path(__file__).parents[2] / "docs/agents.md").read_text().partition(f"### {heading}\n")[2]
    block = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    return tomllib.loads(block.replace("/opt/agents", os.environ["AGENTS"]))["proposer"]


def tools_of(request):
    """Each tool's name, and its namespace if it has one."""
    for tool in request.get("tools", ()):
        for inner in tool.get("tools", [tool]):
            yield inner.get("function", inner).get("name", ""), tool["name"] if "tools" in tool else None


def scripted(gates):
    def script(request):
        said, tools = json.dumps(request.get("messages") or request["input"]), dict(tools_of(request))
        done = said.count('"role": "tool"') + said.count('"function_call_output"')
        if not (shell := next(filter(tools.__contains__, SHELLS), None)):
            return answer(request, "A title")
        if "Try 7" in said:
            step = None if "value=7" in said else "echo value=7 > knobs.txt"
        else:
            step = STEPS[min(done, len(STEPS) - 1)].format(gates=gates)
        if step == "check":
            name = next(name for name in tools if name.endswith("check"))
            return answer(request, (name, {}), tools[name])
        return answer(request, (shell, {SHELLS[shell]: step}) if step else "Seven is more.")

    return script


def answer(request, what, namespace=None):
    if "messages" in request:
        return what if isinstance(what, str) else calling(request, what)
    name = f"item_{len(request['input'])}"
    if isinstance(what, str):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": what}]}
    else:
        item = {"type": "function_call", "call_id": name, "name": what[0], "arguments": json.dumps(what[1])}
        item |= {"namespace": namespace} if namespace else {}
    usage = {"input_tokens": len(json.dumps(request)) // 4, "output_tokens": 20}
    usage["total_tokens"] = sum(usage.values())
    return Reply(body={"id": name, "status": "completed", "output": [item | {"id": name}], "usage": usage})


@pytest.mark.parametrize("agent", ["opencode", "Codex"])
def test_a_real_agent_edits_checks_is_resumed_and_is_steered(desk, server, agent):
    gates, proposer = desk.folder.parent / "gates", recipe(agent)
    server.script, desk.env["OPENAI_API_KEY"] = scripted(gates), KEY
    gateway = {"models": {"coder": {"base_url": server.url, "max_output_tokens": 32000}}}
    study = with_acp(desk, "", gateway=gateway)
    study["proposer"] = proposer | {"checks": 1, "mounts": [*proposer["mounts"], gates]}
    try:
        process = started(desk, study)
        await_text(desk, "call", "waiting")
        process.kill()
        process = desk.start("run", "study.toml", "--json")
        await_text(desk, "call", "waiting", count=2)
        desk.call("steer", "small", "Try 7", "--now")
        await_text(desk, "steered", "Try 7")
        summary = process.finish().json
    finally:
        open_gate(desk, "go")
        print(desk.call("logs", "small").out, desk.call("status", "small").out)
    line = only_candidate(desk)
    assert (line["decision"], line["metrics"]) == ("keep", {"score": 7})
    assert line["hypothesis"] == "Seven is more." and "unmetered" not in summary
    assert texts(desk, "started") == ["began", "was loaded from its checkpoint"]
    assert "M knobs.txt" in texts(desk, "result")[0] and "checks_left" in texts(desk, "result")[1]
    assert sum("value=5" in text for text in texts(desk, "call")) == 1
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
