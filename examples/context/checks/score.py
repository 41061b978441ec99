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


def main():
    lines = Path(CASES[json.load(sys.stdin)["cases"]]).read_text("utf-8").splitlines()
    cases, context = [json.loads(line) for line in lines], Path("context.md").read_text("utf-8")
    with ThreadPoolExecutor(5) as pool:
        marks = list(pool.map(lambda case: route(context, case["ticket"]) == case["queue"], cases))
    print(json.dumps({"accuracy": sum(marks) / len(marks)}))


if __name__ == "__main__":
    main()
