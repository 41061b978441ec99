"""Route each ticket with context.md as the system prompt, and print the share that reach the right queue.

The candidate is only ever text in a prompt, and the model never sees a label.
"""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

CASES = {"search": "checks/validation.jsonl", "sealed": "holdout/sealed.jsonl"}


def route(context, ticket):
    messages = [{"role": "system", "content": context}, {"role": "user", "content": ticket}]
    connection = HTTPConnection("gateway")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(os.environ["TRIALFLEET_GATEWAY"])
    connection.request("POST", "/v1/chat/completions", json.dumps({"model": "router", "messages": messages}))
    response = connection.getresponse()
    reply = json.load(response)
    if response.status != 200:
        sys.exit(f"the gateway answered {response.status}: {reply}")
    return (reply["choices"][0]["message"]["content"] or "").strip(" \n.*`\"'").lower()


def marked(case, queue):
    """The notes do not quote the ticket, so the proposer cannot copy it."""
    if queue == case["queue"]:
        return {"score": 1}
    return {"score": 0, "notes": f"a ticket for {case['queue']} was sent to {queue!r:.60}"}


def main():
    request, context = json.load(sys.stdin), Path("context.md").read_text("utf-8")
    lines = Path(CASES[request["cases"]]).read_text("utf-8").splitlines()
    cases = {f"ticket {number:02}": json.loads(line) for number, line in enumerate(lines, 1)}
    names = request.get("only", list(cases))
    with ThreadPoolExecutor(5) as pool:
        queues = pool.map(lambda name: route(context, cases[name]["ticket"]), names)
        marks = {name: marked(cases[name], queue) for name, queue in zip(names, queues, strict=True)}
    print(json.dumps({"accuracy": sum(one["score"] for one in marks.values()) / len(marks), "cases": marks}))


if __name__ == "__main__":
    main()
