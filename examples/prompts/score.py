"""Ask one model eight date questions with one prompt, and print the share that it gets right."""

import json
import os
import random
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from http.client import HTTPConnection

STYLES = {
    "bare": "Write dates as YYYY-MM-DD.",
    "terse": "Reply with the date alone, as YYYY-MM-DD.",
    "steps": "Count month by month, then end with the date as YYYY-MM-DD.",
    "check": "Work it out, check it by counting backwards, then end with the date as YYYY-MM-DD.",
}


def cases(name, count):
    """Questions with computed answers. Every option gets the same ones."""
    draw = random.Random(name)
    for _ in range(count):
        start, days = date(2000, 1, 1) + timedelta(draw.randrange(9000)), draw.randrange(40, 400)
        yield f"What date is {days} days after {start}?", str(start + timedelta(days))


def chat(model, messages):
    connection = HTTPConnection("gateway")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(os.environ["TRIALFLEET_GATEWAY"])
    connection.request("POST", "/v1/chat/completions", json.dumps({"model": model, "messages": messages}))
    response = connection.getresponse()
    reply = json.load(response)
    if response.status != 200:
        sys.exit(f"the gateway answered {response.status}: {reply}")
    return reply["choices"][0]["message"]["content"] or ""


def main():
    params = json.load(sys.stdin)["params"]
    prompt = [{"role": "system", "content": STYLES[params["style"]]}]
    for question, answer in cases("examples", params["examples"]):
        prompt += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    def mark(case):
        reply = chat(params["model"], [*prompt, {"role": "user", "content": case[0]}])
        is_right = re.findall(r"\d{4}-\d\d-\d\d", reply)[-1:] == [case[1]]
        return case[0], {"score": int(is_right), "notes": reply}

    with ThreadPoolExecutor(8) as pool:
        marks = dict(pool.map(mark, cases("test", 8)))
    print(json.dumps({"accuracy": sum(one["score"] for one in marks.values()) / len(marks), "cases": marks}))


if __name__ == "__main__":
    main()
