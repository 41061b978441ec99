"""Watching, steering and answering agents while they work."""

import json

import pytest

from extras.test_traces import received
from support.agents import (
    await_text,
    calling,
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
from support.dashboard import Dashboard
from support.model_server import HANG
from support.receiver import Receiver
from support.repos import candidates, evolving
from support.servers import wait_for
from trialfleet_core.errors import BadInput

slow = pytest.mark.slow


def states(desk):
    return [one["state"] for one in desk.call("status", "small", "--json").json["steering"]]


def test_a_message_reaches_the_next_turn_of_every_arm_and_every_later_proposal(desk):
    script = """
        if "has since added" not in prompt:
            say("Thinking.")
            wait("go")
        else:
            set_value(prompt.split()[-1])
            say(f"Turn {turn}.")
    """
    design = {"arms": ["memory", "neutral"], "rounds": 2}
    process = started(desk, with_acp(desk, script, design=design), "--workers", 2)
    follower = desk.start("logs", "small", "--follow")
    wait_for(lambda: follower.paths[0].read_text().count("agent: Thinking.") == 2, "the agents' messages")
    assert "Message 1 is queued" in desk.call("steer", "small", "Try 8").out
    assert states(desk) == ["queued"]
    open_gate(desk, "go")
    summary = process.finish().json
    assert [line["hypothesis"] for line in candidates(desk, "small")] == ["Turn 2."] * 2 + ["Turn 1."] * 2
    assert summary["best"]["metrics"] == {"score": 8} and summary["verdict"]["steered"]
    assert [(one["state"], one["proposals"]) for one in summary["steering"]] == [("delivered", 4)]
    assert "steering message 1 delivered: Try 8" in follower.finish().out
    assert "the run was steered" in desk.call("status", "small").out
    assert "refused" in desk.call("steer", "small", "Too late", code=2).err
    desk.call("verify", "small", "--recompute")


def test_a_working_agent_counts_as_a_busy_slot(desk):
    design = {"kind": "async", "evaluations": 2, "controls": 0, "parallel": 2}
    study = with_acp(desk, 'say("Thinking."); wait("go"); set_value(8)') | {"design": design}
    process = started(desk, study)
    wait_for(lambda: len(open_run(desk).conversations()) == 2, "both conversations")
    wait_for(lambda: "2/2 slots busy" in desk.call("status", "small").out, "two busy slots")
    open_gate(desk, "go")
    process.finish()


@slow
def test_the_dashboard_interrupts_a_turn_and_answers_questions(desk):
    script = """
        if turn == 1:
            tool("<b>ls</b>")
            wait()
        set_value(asked("How high?", type="integer")["it"] + 1)
        say(f"{permitted('rm -r extra')} {use('trialfleet', 'ask', question='Why?')} {prompt}")
    """
    process = started(desk, with_acp(desk, script, {"permissions": "ask", "questions": "ask"}))
    site, run = Dashboard(desk), open_run(desk)
    await_text(desk, "result", "done")
    for view in ("", "agents"):
        wait_for(lambda: "tool &lt;b&gt;ls&lt;/b&gt;" in site.page(f"/runs/small/{view}"), "the call")  # noqa: B023
    token = {"token": site.token("small")}
    site.post("/runs/small/actions/steer", {**token, "text": "Ask me.", "now": "on"})
    [question] = wait_for(run.questions)
    wait_for(lambda: "How high?</p>" in site.page("/runs/small/"), "the question's form")
    site.post("/runs/small/actions/answer", {**token, "question": question["id"], "text": "41"})
    [permission] = wait_for(run.questions)
    assert "rm -r extra" in desk.call("answer", "small").out
    assert "one of: allow, refuse" in desk.call("answer", "small", permission["id"], "maybe", code=2).err
    desk.call("answer", "small", permission["id"], "no")
    run.answer(wait_for(run.questions)[0]["id"], "Because.")
    process.finish()
    line = only_candidate(desk)
    assert line["hypothesis"] == "reject_once Because. The user has since added: Ask me."
    assert line["metrics"] == {"score": 42} and texts(desk, "answered") == ["41", "refuse", "Because."]
    wait_for(lambda: "by the user: 41" in site.page(f"/runs/small/evaluations/{line['candidate']}"))
    with pytest.raises(BadInput, match="no agent"):
        run.answer(question["id"], "42")


def test_the_study_or_the_time_limit_answers_for_an_absent_user_and_spans_join_the_callers_trace(desk):
    script = """
        set_value(2)
        say(f"{permitted('push')} {asked('Which?', type='string')} {os.environ['TRACEPARENT']}")
    """
    trace, parent = "ab" * 16, "cd" * 8
    with Receiver() as receiver:
        desk.env |= {"TRACEPARENT": f"00-{trace}-{parent}-01", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        started(desk, with_acp(desk, script, {"permissions": "ask", "answer_timeout": 0.2})).finish()
        spans = {span.name: span for span in received(receiver)}
    attempt = spans["task propose"].id
    assert only_candidate(desk)["hypothesis"] == f"reject_once None 00-{trace}-{attempt}-01"
    assert {span.trace for span in spans.values()} == {trace} and spans["run small"].parent == parent
    assert spans["execute_tool execute"].parent == spans["agent message"].parent == attempt
    logs = desk.call("logs", "small").out
    assert "by the time limit: refuse" in logs and "by the study: refuse" in logs


@slow
def test_now_interrupts_a_command_and_a_model_call_of_the_tool_loop(desk, server):
    def second(request):
        said = request["messages"][-1]["content"]
        return HANG if said.endswith("Stop.") else calling(request, set_value(said.split()[-1]))

    server.script = playing([("run", {"command": "echo began; sleep 600"}), set_value(0)], second, "Done.")
    process = started(desk, with_tools(desk, server))
    await_text(desk, "call", "sleep")
    desk.call("steer", "small", "Stop.", "--now")
    wait_for(lambda: len(server.requests) == 2)
    open_run(desk).steer("Try 6", now=True)
    process.finish()
    assert only_candidate(desk)["metrics"] == {"score": 6}
    assert "terminated" in outputs(server.requests[-1])[0] and "Not run" in outputs(server.requests[-1])[1]


@slow
def test_an_answer_outlives_the_worker_that_asked(desk, server):
    held = ("run", {"command": "echo allowed; until [ -e $GATES/go ]; do sleep 0.05; done"})
    server.script = playing([held], "Done.")
    process, run = started(desk, with_tools(desk, server, {"permissions": "ask"})), open_run(desk)
    run.answer(wait_for(run.questions)[0]["id"], "allow")
    await_text(desk, "answered", "allow")
    process.kill()
    open_gate(desk, "go")
    desk.call("run", "study.toml")
    assert outputs(server.requests[-1]) == ["allowed\n"]


def test_a_program_gets_instructions_and_steering_on_its_input(desk):
    agent = 'said = json.dumps([request["instructions"], request["steering"]])'
    desk.call("submit", desk.study(**evolving(desk, agent, proposer={"instructions": "Be brief."})))
    assert "empty" in desk.call("steer", "small", " ", code=2).err
    desk.call("steer", "small", "Try 8")
    desk.call("run", "study.toml")
    assert json.loads(only_candidate(desk)["hypothesis"]) == ["Be brief.", ["Try 8"]]
    assert states(desk) == ["delivered"]
