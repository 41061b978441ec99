"""A scripted agent that speaks the Agent Client Protocol, with the standard library alone.

It runs `turn.py` for each prompt, with the names of this file. `turn` counts the prompts of the conversation,
which it keeps in its home folder. With the argument "forgetful" it cannot load a conversation.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import urllib.request
from itertools import count
from pathlib import Path

SCRIPT = Path("turn.py").read_text()
inbox, replies, cancelled, numbers = queue.Queue(), queue.Queue(), threading.Event(), count(1)
session, servers, prompts = None, {}, []


class EndTurn(Exception):
    pass


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, /, **fields):
    send(method="session/update", params={"sessionId": session, "update": {"sessionUpdate": kind, **fields}})


def say(*pieces):
    for text in pieces:
        update("agent_message_chunk", content={"type": "text", "text": text})


def tool(title, output="done", **arguments):
    name = f"call-{next(numbers)}"
    update("tool_call", toolCallId=name, title=title, kind="execute", status="pending", rawInput=arguments)
    content = [{"type": "content", "content": {"type": "text", "text": output}}]
    update("tool_call_update", toolCallId=name, status="completed", content=content)


def set_value(value):
    Path("knobs.txt").write_text(f"value={value}\n")
    tool("edit", value=value)


def request(method, **parameters):
    send(id=next(numbers), method=method, params={"sessionId": session, **parameters})
    return replies.get()["result"]


def permitted(title):
    kinds = ("allow_always", "allow_once", "reject_once")
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
    call = {"toolCallId": f"call-{next(numbers)}", "title": title}
    return request("session/request_permission", toolCall=call, options=options)["outcome"].get("optionId")


def asked(message, **field):
    form = {"type": "object", "properties": {"it": field}}
    return request("elicitation/create", mode="form", message=message, requestedSchema=form).get("content")


def use(server, name, **arguments):
    """Start an MCP server, and call one of its tools."""
    command = [servers[server]["command"], *servers[server]["args"]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        calls = {
            "initialize": {"protocolVersion": "2025-03-26"},
            "tools/call": {"name": name, "arguments": arguments},
        }
        for method, parameters in calls.items():
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
            print(json.dumps(message), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
    return reply["result"]["content"][0]["text"]


def model(text):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    call = urllib.request.Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def wait(gate="never"):
    """Wait until the test makes this file, or the turn is cancelled."""
    while not Path(os.environ["GATES"], gate).exists():
        if cancelled.wait(0.02):
            raise EndTurn("cancelled")


def prompt(text):
    prompts.append(text)
    Path.home().joinpath(session).write_text(json.dumps(prompts))
    try:
        exec(SCRIPT, globals() | {"turn": len(prompts), "prompt": text})
    except EndTurn as end:
        return str(end)
    return "end_turn"


def answer(method, parameters):
    global session
    servers.update((server["name"], server) for server in parameters.get("mcpServers", ()))
    if method == "initialize":
        return {"protocolVersion": 1, "agentCapabilities": {"loadSession": "forgetful" not in sys.argv}}
    if method == "session/new":
        session = f"session-{time.time_ns()}"
        return {"sessionId": session}
    if method == "session/load":
        session = parameters["sessionId"]
        prompts[:] = json.loads(Path.home().joinpath(session).read_text())
        say("This is a replay of the conversation.")
        return {}
    return {"stopReason": prompt(parameters["prompt"][0]["text"])}


def listen():
    for message in map(json.loads, sys.stdin):
        if message.get("method") == "session/cancel":
            cancelled.set()
        elif message.get("method") == "session/prompt":
            cancelled.clear()
            inbox.put(message)
        elif "id" in message:
            (inbox if "method" in message else replies).put(message)
    os._exit(0)


threading.Thread(target=listen, daemon=True).start()
while message := inbox.get():
    try:
        send(id=message["id"], result=answer(message["method"], message["params"]))
    except OSError as error:
        send(id=message["id"], error={"code": -32603, "message": str(error)})
