"""A conversation goes on after its worker is killed, and nothing that was recorded is bought again."""

import pytest

from support.agents import (
    await_text,
    only_candidate,
    open_gate,
    open_run,
    outputs,
    playing,
    set_value,
    started,
    texts,
    with_acp,
    with_tools,
)
from support.model_server import error
from support.servers import wait_for

slow = pytest.mark.slow
SCRIPT = """
    first = model("2")
    if "interrupted" not in prompt:
        os.remove("extra/old.txt")
        set_value(first)
        wait()
    assert Path("knobs.txt").read_text() == "value=2\\n" and not os.path.exists("extra/old.txt")
    set_value(model("3"))
    say(f"Turn {turn}, {'with' if 'tool edit' in prompt else 'without'} a transcript.")
"""


def acp_study(desk, server, **how):
    gateway = {"models": {"m": {"base_url": server.url}}}
    return with_acp(desk, SCRIPT, gateway=gateway, files={"extra/old.txt": "old"}, **how)


def asked(server):
    return [request["messages"][-1]["content"] for request in server.requests]


def test_another_worker_loads_the_conversation(fleet, server):
    fleet.call("submit", fleet.study(**acp_study(fleet, server)))
    fleet.start("coordinator")
    worker = fleet.start("worker", "--concurrency", 1)
    await_text(fleet, "result", "done")
    worker.kill()
    fleet.start("worker", "--concurrency", 1)
    fleet.call("wait", "small", "--timeout", 200)
    line = only_candidate(fleet)
    assert (line["hypothesis"], line["metrics"]) == ("Turn 2, without a transcript.", {"score": 3})
    assert asked(server) == ["2", "3"] and "replay" not in str(texts(fleet, "message"))
    [conversation] = open_run(fleet).conversations()
    first, second = (event["conversation"] for event in conversation["events"] if event["event"] == "started")
    assert first == second
    wait_for(lambda: not list(fleet.folder.glob(".trialfleet/artifacts/**/*.json")), "checkpoints to go")


@slow
@pytest.mark.parametrize("isolation", ["process", "podman"])
def test_an_agent_that_cannot_load_is_given_its_transcript(desk, server, isolation):
    process = started(desk, acp_study(desk, server, arguments=["forgetful"], isolation=isolation))
    await_text(desk, "result", "done")
    process.kill()
    desk.call("run", "study.toml", code=3 * (isolation == "process"))
    assert only_candidate(desk)["hypothesis"] == "Turn 1, with a transcript."
    assert asked(server) == ["2", "3"]


def test_the_tool_loop_goes_on_within_its_turn(desk, server):
    once = ("run", {"command": "mkdir -p extra; echo ran >> extra/log"})
    held = ("run", {"command": "until [ -e $GATES/go ]; do sleep 0.05; done; cat extra/log"})
    server.script = playing(
        [set_value(5), ("check", {})], [once, held], [set_value(6), ("check", {})], "Six."
    )
    process = started(desk, with_tools(desk, server, {"checks": 1}, budget={"tokens": 100_000}))
    await_text(desk, "call", "until")
    process.kill()
    open_gate(desk, "go")
    summary = desk.call("run", "study.toml", "--json").json
    assert summary["spent"]["tokens"] + summary["unaccounted"]["tokens"] == server.tokens
    assert only_candidate(desk)["metrics"] == {"score": 6} and len(server.requests) == 4
    *_, log, _, check = outputs(server.requests[-1])
    assert log == "ran\n" and "have been used" in check
    assert desk.call("logs", "small", "--calls").out.count('"reused"') == 2


@slow
def test_a_servers_outage_costs_one_call_and_no_work(desk, server):
    replies = iter([error(503), "Five."])
    server.script = playing([set_value(5)], lambda request: next(replies))
    desk.run(**with_tools(desk, server))
    assert only_candidate(desk)["metrics"] == {"score": 5} and len(server.requests) == 3


@slow
def test_an_agent_outlives_its_coordinator_and_gets_a_message_sent_meanwhile(fleet, server):
    script = 'tool("look"); wait("go"); set_value(model(prompt.split()[-1] if turn > 1 else "2"))'
    study = with_acp(fleet, script, gateway={"models": {"m": {"base_url": server.url}}})
    fleet.call("submit", fleet.study(**study))
    coordinator = fleet.start("coordinator")
    fleet.start("worker", "--concurrency", 1)
    await_text(fleet, "result", "done")
    coordinator.kill()
    fleet.call("steer", "small", "Try 4")
    open_gate(fleet, "go")
    fleet.start("coordinator")
    fleet.call("wait", "small", "--timeout", 200)
    assert asked(server) == ["2", "4"] and texts(fleet, "started") == ["began"]
