"""Studies whose proposer is a scripted ACP agent, or the built-in tool loop with a scripted model."""

import json
import os
import sys
from pathlib import Path

import trialfleet
from support.images import base_image
from support.model_server import completion
from support.repos import candidates, evolving
from support.servers import wait_for

MCP_SERVER = """
import json, sys
for message in map(json.loads, sys.stdin):
    tools = [{"name": "look.up", "inputSchema": {"type": "object"}}]
    word = message.get("params", {}).get("arguments", {}).get("word", "")
    if "id" in message:
        result = {"tools": tools, "content": [{"type": "text", "text": word.upper()}]}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


def _sandbox(desk, isolation):
    (gates := desk.folder.parent / "gates").mkdir(exist_ok=True)
    keys = {"isolation": isolation, "mounts": [gates], "env": {"GATES": str(gates)}}
    if isolation == "podman":
        keys["image"] = base_image()
        desk.env["CONTAINERS_CONF"] = os.environ["CONTAINERS_CONF"]
    return keys


def open_gate(desk, name):
    (desk.folder.parent / "gates" / name).touch()


def with_acp(desk, script, keys=None, isolation="bubblewrap", arguments=(), **tables):
    desk.write("turn.py", script)
    desk.write("acp_agent.py", Path(__file__).with_name("acp_agent.py").read_text())
    command = [sys.executable if isolation == "process" else "python3", "-S", "acp_agent.py", *arguments]
    proposer = {"kind": "acp", "command": command, "files": ["acp_agent.py", "turn.py"]}
    return evolving(desk, "", **tables) | {"proposer": proposer | _sandbox(desk, isolation) | (keys or {})}


def with_tools(desk, server, keys=None, isolation="bubblewrap", **tables):
    proposer = {"kind": "tools", "model": "m", "base_url": server.url, "max_output_tokens": 500}
    return evolving(desk, "", **tables) | {"proposer": proposer | _sandbox(desk, isolation) | (keys or {})}


def calling(request, *calls):
    """A model's reply that asks for these tools, each given as a name and its arguments."""
    reply = completion(request, None, "tool_calls")
    reply.body["choices"][0]["message"]["tool_calls"] = [
        {"id": f"call_{len(request['messages'])}_{n}", "type": "function", "function": _function(*call)}
        for n, call in enumerate(calls)
    ]
    return reply


def _function(name, arguments):
    return {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}


def playing(*turns):
    """A model that answers with each of these in turn: a text, or a list of calls. It keeps no state."""

    def script(request):
        turn = turns[sum(message["role"] == "assistant" for message in request["messages"])]
        turn = turn(request) if callable(turn) else turn
        return calling(request, *turn) if isinstance(turn, list) else turn

    return script


def outputs(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def set_value(value):
    return "write", {"path": "knobs.txt", "content": f"value={value}\n"}


def open_run(desk):
    return trialfleet.open_run("small", ledger=desk.env["TRIALFLEET_LEDGER"], broker="")


def texts(desk, *kinds):
    """The texts of these kinds of event, in all conversations."""
    events = (event for one in open_run(desk).conversations() for event in one["events"])
    return [event["text"] for event in events if event["event"] in kinds]


def await_text(desk, kind, text, count=1):
    wait_for(lambda: sum(text in one for one in texts(desk, kind)) >= count, f'the {kind} "{text}"')


def started(desk, study, *flags):
    """Run the study in a process of its own. The run is in the ledger when this returns."""
    desk.call("submit", desk.study(**study))
    return desk.start("run", "study.toml", "--json", *flags)


def only_candidate(desk):
    [line] = candidates(desk, "small")
    return line
