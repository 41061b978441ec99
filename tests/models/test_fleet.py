"""Budgets and the key on a real fleet: Redis, PostgreSQL and Celery workers that get killed."""

import json
import re
import threading
from base64 import b64encode
from itertools import count
from pathlib import Path

import httpx2
import sqlalchemy as sa

from support.model_server import completion, error, learner
from support.servers import wait_for
from trialfleet.ledger.schema import metadata
from trialfleet_core.digests import digest, encode

EXAMPLES = Path(__file__).parents[2] / "examples"
PRICE = {"input": 3, "output": 15}
KEY = "sk-fleet-4f9a1c7e2b8d6035"


def greedy(request, content):
    """A reply that uses a token for each byte of the messages, and all the output that it may."""
    prompt, written = len(json.dumps(request["messages"])), request["max_completion_tokens"]
    usage = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
    return completion(request, content, usage=usage)


def counted(summary, amount):
    return sum(float(summary[kind][amount]) for kind in ("spent", "reserved", "unaccounted"))


def recorded_requests(fleet, run):
    with fleet.history(run) as history:
        logs = [calls for r in history.results.values() if (calls := r.value.get("blobs", {}).get("calls"))]
        return {record["digest"] for log in history.payloads(logs) for record in json.loads(log)}


def test_kills_and_retries_never_take_the_server_past_a_budget_or_buy_a_recorded_reply_again(fleet, server):
    released, turns = threading.Event(), count()

    def script(request):
        assert released.wait(200)
        turn = next(turns)
        if turn % 11 == 9:
            return error(500 if turn % 2 else 429)
        return greedy(request, "Sorry." if turn % 7 == 5 else learner(request))

    def study(**budget):
        forecaster = {"kind": "llm", "model": "m", "base_url": server.url, "price": PRICE, "shortlist": 20}
        return fleet.study(forecaster=forecaster, design={"sample": 8, "replicates": 5}, budget=budget)

    def sitting(code, **budget):
        """Continue the run, and check that nothing which was recorded before is asked for again."""
        recorded, asked = recorded_requests(fleet, "small"), len(server.requests)
        summary = fleet.call("run", study(**budget), "--json", code=code).json
        assert len(server.requests) > asked
        assert not recorded & {digest(encode(request)) for request in server.requests[asked:]}
        return summary

    server.script = script
    doomed, _ = fleet.worker(slots=4), fleet.worker(slots=4)
    coordinator = fleet.start("run", study(model_calls=20))
    wait_for(lambda: len(server.requests) == 8, "all eight slots to be in a call")
    doomed.kill()
    coordinator.kill()
    released.set()

    paused = sitting(3, model_calls=20)
    assert "model_calls" in paused["reason"] and paused["best"]
    assert 12 <= len(server.requests) <= counted(paused, "model_calls") <= 20
    assert paused["spent"]["model_calls"] < len(server.requests) and paused["unaccounted"]["model_calls"] >= 4
    paused = sitting(3, tokens=200_000)
    assert 110_000 < server.tokens <= counted(paused, "tokens") <= 200_000
    paused = sitting(3, usd=3)
    assert 2 < server.usd(PRICE) <= counted(paused, "usd") <= 3
    finished = sitting(0)
    assert (finished["run"], finished["evaluations"]) == (paused["run"], 5 * (8 + 2 * 3 * 2))

    with fleet.history("small") as history:
        fruitless = sum(
            bool(a.reserved.model_calls and (a.task_errors or not a.spent)) for a in history.attempts
        )
    repeats = len(server.requests) - len(recorded_requests(fleet, "small"))
    assert 4 <= repeats <= fruitless
    fleet.call("verify", finished["run"])


def test_the_key_reaches_the_server_and_nothing_else(fleet, server, redis_server):
    def echoing(request):
        key = server.headers[-1]["Authorization"]
        if len(server.requests) in (1, 4):
            return error(500, f"cannot check {key}")
        return completion(request, learner(request) if "response_format" in request else key, id=key)

    server.script = echoing
    fleet.write(
        "program.py",
        """
        import json, os, score
        print(score.chat("m", [{"role": "user", "content": "hi"}]), os.environ)
        print(json.dumps({"score": 1, "notes": str(os.environ)[::-1]}))
        """,
    )
    fleet.write("score.py", (EXAMPLES / "prompts" / "score.py").read_text())
    model = {"model": "m", "base_url": server.url, "api_key_env": "MY_KEY"}
    program = {"command": ["python3", "program.py"], "files": ["*.py"], "isolation": "bubblewrap"}

    flower = fleet.start("flower", "--port", 0, env={"MY_KEY": KEY})
    address = wait_for(lambda: re.search(r"http://127.0.0.1:\d+", flower.err), "Flower to start")[0]

    def shown(path):
        return httpx2.get(f"{address}/api/{path}", trust_env=False, timeout=60).text

    with redis_server.client.monitor() as monitor:
        worker = fleet.worker(slots=1, env={"MY_KEY": KEY, "OPENAI_LOG": "debug"})
        summary = fleet.run(
            forecaster={"kind": "llm", "shortlist": 4, **model},
            evaluator={"kind": "command", **program},
            gateway={"models": {"m": model}},
            design={"sample": 2, "batch": 1, "rounds": 1, "arms": ["memory"]},
        )
        redis_server.client.echo("the end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO the end"))

    with fleet.history("small") as history:
        rows = [history.source.db.read(sa.select(table)) for table in metadata.tables.values()]
        ledger = str([tuple(row) for table in rows for row in table])
    logs = fleet.call("logs", summary["run"], "--calls").out
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    assert all("Bearer [key]" in place for place in (ledger, str(commands), logs))
    assert "TRIALFLEET_GATEWAY"[::-1] in ledger and any("celeryev" in command for command in commands)
    wait_for(lambda: "trialfleet.evaluate" in shown("tasks"), "Flower to show the tasks")
    dashboard = shown("tasks") + shown("workers?refresh=1")
    # Tasks and events cross Redis in base64.
    spellings = [KEY, KEY[::-1], *(b64encode(KEY[at : at + 18].encode()).decode() for at in range(3))]
    for place in (ledger, str(commands), logs, dashboard, worker.err, flower.err, str(summary)):
        assert not any(spelling in place for spelling in spellings)
