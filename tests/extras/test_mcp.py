"""`trialfleet mcp`, as a real process, through the SDK's client."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from support.agents import with_acp
from support.desk import Desk
from support.repos import evolving, git
from support.servers import wait_for
from trialfleet.fleet.settings import Settings
from trialfleet.integrations.mcp import answers, tools

TINY = {"sample": 2, "batch": 1, "rounds": 1, "arms": ["memory"]}


class Agent:
    def __init__(self, portal, client, desk):
        self.portal, self.client, self.desk = portal, client, desk

    def __call__(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    def refusal(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert result.is_error
        return result.content[0].text

    def finish(self, run):
        return wait_for(lambda: (answer := self("wait", run=run))["wait"] == "done" and answer)


@contextmanager
def connected(desk):
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "trialfleet", "mcp"], env=desk.env, cwd=desk.folder
    )
    with (
        (desk.folder / ".mcp.err").open("w") as errors,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(stdio_client(server, errors))) as client,
    ):
        yield Agent(portal, client, desk)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with connected(Desk(tmp_path_factory.mktemp("mcp"))) as agent:
        yield agent


def size(answer):
    return len(json.dumps(answer, separators=(",", ":"), ensure_ascii=False).encode())


def test_only_the_tools_that_change_nothing_are_marked_read_only(agent):
    listed = agent.portal.call(agent.client.list_tools).tools
    reading = {tool.name for tool in listed if tool.annotations.read_only_hint}
    assert reading == {"check", "status", "wait", "results", "logs", "diff"}
    assert {tool.name for tool in listed} - reading == {
        "submit",
        "steer",
        "answer",
        "approve",
        "finish",
        "cancel",
    }


def test_a_repository_is_steered_read_approved_and_found_on_its_branch(agent):
    desk = agent.desk
    proposer = """
    print("thinking", file=sys.stderr)
    while not os.path.exists(request["instructions"]):
        time.sleep(0.01)
    save(value=1 + len(request.get("steering", [""])[0]))
    """
    tables = {"proposer": {"instructions": str(desk.folder / "go")}, "design": {"rounds": 2, "retests": 0}}
    study = desk.study("evolve.toml", name="knobs", **evolving(desk, proposer, "process", **tables))
    run = agent("submit", study=study)["run"]
    assert agent("steer", run=run, text="aim high")["state"] == "queued"
    assert "is waiting for an answer" in agent.refusal("answer", run=run, question="q", text="yes")
    (desk.folder / "go").touch()
    [review] = agent.finish(run)["reviews"]
    assert "+value=9\n" in agent("diff", run=run, candidate=review["name"])["text"]
    assert "stderr | thinking" in agent("logs", run=run)["text"]
    assert "either a candidate" in agent.refusal("approve", run=run)
    assert "has no candidate" in agent.refusal("diff", run=run, candidate="nothing")
    agent("approve", run=run, candidate=review["name"])
    done = agent.finish(run)
    assert (done["state"], done["reviews"], done["branch"]["kept"]) == ("finished", [], [review["name"]])
    assert git(done["branch"]["repo"], "show", f"{done['branch']['name']}:knobs.txt") == "value=9"
    assert "+value=9\n" in agent("diff", run=run)["text"]


def test_wait_returns_on_a_question_and_the_answer_reaches_the_agent(agent, monkeypatch):
    script = "set_value(asked('How high?', type='integer')['it'])"
    tables = with_acp(agent.desk, script, {"questions": "ask"}, files={"README": "new"})
    run = agent("submit", study=agent.desk.study("asks.toml", name="asks", **tables))["run"]
    [question] = wait_for(lambda: agent("wait", run=run).get("questions"))
    assert question["text"] == "How high?"
    monkeypatch.setattr(tools, "_POLL_SECONDS", None)  # sleeping would raise
    with agent.desk.history(run) as history:
        assert agent.portal.call(tools.Tools(history.source, Settings()).wait, run)["questions"]
    assert agent("answer", run=run, question=question["id"], text="41")["answer"] == "41"
    done = agent.finish(run)
    assert done["best"]["metrics"] == {"score": 41}
    assert "unmetered" not in done  # it has no network, and so no model


@settings(max_examples=15, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from('a"\n\x01é😀'), st.integers(0, 40_000)), max_size=3))
def test_pages_of_text_fit_and_add_up_to_the_whole(runs):
    pieces, read, offset = [character * times for character, times in runs], "", 0
    history = SimpleNamespace(row=SimpleNamespace(id="run", state="running"))
    while offset is not None:
        page = answers.text_page(history, pieces, offset)
        assert size(page) <= answers.MAX_BYTES
        read, offset = read + page["text"], page["next_offset"]
    assert read == "".join(pieces)


def test_with_no_broker_a_study_goes_from_check_to_the_results_that_the_command_line_gives(agent, desk):
    checked = agent("check", study=(study := agent.desk.study()))
    assert (checked["options"], checked["at_most"]["evaluations"]) == (48, 16)
    assert "has no run" in agent.refusal("status", run=checked["run"])
    run = agent("submit", study=study)["run"]
    done, expected = agent.finish(run), desk.run()
    assert all(done[key] == expected[key] for key in ("run", "state", "best", "verdict", "result_digest"))
    assert {"wait": "done", **agent("status", run="small")} == done
    assert agent("status")["runs"][0]["run"] == run == checked["run"]
    assert agent("results", run=run, order="picked")["rows"] == desk.export(run)
    best = agent("results", run=run, limit=3)
    assert (best["rows"][0]["metrics"], best["total"], best["next_offset"]) == (
        done["best"]["metrics"],
        16,
        3,
    )


def test_wait_is_pending_while_a_run_is_held_up_and_cancel_stops_its_program(agent):
    agent.desk.shut_gate(after=0)
    study = agent.desk.study("held.toml", name="held", evaluator=agent.desk.program(), design=TINY)
    agent("submit", study=study)
    _, program = wait_for(agent.desk.starts)[0]
    pending = agent("wait", run="held", seconds=0.3)
    assert (pending["wait"], pending["state"]) == ("pending", "running")
    assert agent("cancel", run="held")["state"] == "cancelled"
    wait_for(lambda: not psutil.pid_exists(program), "the program to be stopped")
    agent.desk.open_gate()
    agent("submit", study=study)
    assert agent.finish("held")["state"] == "finished"


def test_a_wait_of_any_length_is_pending_at_the_bound(desk, monkeypatch):
    monkeypatch.setattr(tools, "MAX_WAIT_SECONDS", 0.05)
    desk.call("submit", desk.study())
    with desk.history("small") as history, start_blocking_portal() as portal:
        assert portal.call(tools.Tools(history.source, Settings()).wait, "small", 1e9)["wait"] == "pending"


def test_bad_input_is_a_tool_error_with_our_message_and_the_server_goes_on(agent):
    wrong = agent.desk.study("wrong.toml", design={"round": 3})
    assert 'did you mean "rounds"' in agent.refusal("check", study=wrong)
    assert 'did you mean "rounds"' in agent.refusal("submit", study=wrong)
    assert "absent.toml" in agent.refusal("check", study="absent.toml")
    for study in (".", "", "a\0b", "x" * 5000):
        assert agent.refusal("check", study=study).startswith("Error executing tool check: ")
    for tool in ("status", "wait", "results", "cancel"):
        assert 'has no run "absent"' in agent.refusal(tool, run="absent")
    assert "limit" in agent.refusal("results", run="small", limit=10**6)
    assert "runs" in agent("status")


def test_pages_of_large_rows_stay_within_the_bound_and_miss_nothing(agent):
    texts = [f"<script>{index}" + "é" * 1500 for index in range(30)]
    agent.desk.write("texts.csv", "\n".join(["text,score", *(f"{t},{i}" for i, t in enumerate(texts))]))
    files = {"options": {"file": "texts.csv"}, "evaluator": {"kind": "table", "file": "texts.csv"}}
    study = agent.desk.study("texts.toml", name="texts", **files, design={**TINY, "sample": 29})
    agent.finish(agent("submit", study=study)["run"])
    pages = [agent("results", run="texts", limit=200)]
    while offset := pages[-1]["next_offset"]:
        pages.append(agent("results", run="texts", limit=200, offset=offset))
    assert len(pages) > 1 and max(map(size, pages)) <= answers.MAX_BYTES
    assert [row["params"]["text"] for page in pages for row in page["rows"]] == texts[::-1]


@given(st.sampled_from([1, 3, 400]), st.sampled_from([1, 70, 40_000]), st.sampled_from([0, 2]))
def test_any_answer_is_cut_to_fit_and_says_so(width, length, members):
    option = {"params": {f"{index}": "é" * min(length, 80_000 // width) for index in range(width)}}
    answer = {"run": "small", "head": "f" * 64, "best": option, "pareto": [option] * members}
    shown = answers.fitted(answer)
    assert size(shown) <= answers.MAX_BYTES and shown["head"] == answer["head"]
    assert shown == answer or shown["cut"]


def test_with_a_broker_runs_are_left_to_the_fleet(fleet):
    with connected(fleet) as agent:
        run = agent("submit", study=fleet.study())["run"]
        assert agent("wait", run=run, seconds=0.5)["waiting"] == "no coordinator has taken it yet"
        assert agent("cancel", run=run)["state"] == "cancelled"


@pytest.mark.parametrize("ending", ["end of input", "SIGTERM"])
def test_only_protocol_reaches_standard_output_and_no_program_outlives_the_server(desk, ending):
    noisy = """if True:
        import os
        from trialfleet.cli.main import main
        from trialfleet_workers.runtime import runner
        run = runner.Runner.run
        runner.Runner.run = lambda *given: (print("noise", end=""), os.write(1, b"noise"), run(*given))[-1]
        main()
    """
    desk.shut_gate(after=0)
    desk.call("submit", desk.study(evaluator=desk.program(), design=TINY))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", noisy, "mcp"], cwd=desk.folder, env=desk.env, **pipes
    ) as server:
        try:
            server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
            server.stdin.flush()
            assert json.loads(server.stdout.readline())["id"] == 1
            wait_for(desk.starts)
            server.send_signal(signal.SIGTERM) if ending == "SIGTERM" else server.stdin.close()
            assert (server.wait(100), server.stdout.read()) == (0, b"")
            assert b"noise" in server.stderr.read()
        finally:
            server.kill()
    wait_for(lambda: not any(psutil.pid_exists(program) for _, program in desk.starts()))
    desk.open_gate()
    assert desk.run(evaluator=desk.program(), design=TINY)["state"] == "finished"


def test_without_the_extra_the_command_says_what_to_install(desk, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp.server.mcpserver", None)
    monkeypatch.delitem(sys.modules, "trialfleet.integrations.mcp.server", raising=False)
    assert "trialfleet[mcp]" in desk.call("mcp", code=2).err


def test_an_agent_can_change_and_finish_an_async_search(agent):
    def study(**design):
        tables = {"design": {"kind": "async", "controls": 0, **design}, "budget": {"evaluations": 5}}
        return agent.desk.study("async.toml", name="async", **tables)

    run = agent("submit", study=study())["run"]
    assert agent.finish(run)["state"] == "paused"
    agent("finish", run=run)
    assert agent.finish(run)["stopped_by"] == "finish"
    assert any(
        "Kept 5 evaluations" in notice for notice in agent("check", study=study(evaluations=7))["notices"]
    )
    assert agent.finish(agent("submit", study=study(evaluations=7))["run"])["evaluations"] == 7
