"""The `acp` proposer, with a scripted agent in a real sandbox."""

import json

import pytest

from support.agents import MCP_SERVER, only_candidate, texts, with_acp

slow = pytest.mark.slow
SECRET = "made-up-0123456789abcdef"


def gateway(server, **caps):
    return {"models": {"m": {"base_url": server.url, "max_output_tokens": 100}}, **caps}


@pytest.mark.parametrize(
    "isolation", ["bubblewrap", pytest.param("process", marks=slow), pytest.param("podman", marks=slow)]
)
def test_an_agent_edits_checks_and_uses_the_gateway_with_no_glue(desk, server, isolation):
    script = """
        assert "Turn it up." in prompt and '"editable": ["knobs.txt"' in prompt
        assert not os.path.exists("checks")
        say("Let me look.")
        tool("words", use("words", "look.up", word=permitted("edit the knob")))
        for value in (3, 3, 5, 7):
            set_value(model(str(value)))
            tool("check", use("trialfleet", "check"))
        say("Seven is ", "more than one.")
    """
    keys = {
        "instructions": "Turn it up.",
        "checks": 2,
        "mcp": {"words": {"command": ["python3", "words.py"]}},
    }
    files = {"words.py": MCP_SERVER, "holdout/bonus.txt": "100"}
    tables = {"files": files, "gateway": gateway(server), "evaluator": {"sealed": ["holdout/**"]}}
    summary = desk.run(**with_acp(desk, script, keys, isolation, **tables), code=3 * (isolation == "process"))
    line = only_candidate(desk)
    assert (line["hypothesis"], line["metrics"]) == ("Seven is more than one.", {"score": 7})
    words, first, again, second, refused = (text for text in texts(desk, "result") if text != "done")
    assert words == "ALLOW_ONCE" and refused == "All 2 checks have been used."
    assert json.loads(first) == {"checks_left": 1, "passed": True, "status": "ok", "metrics": {"score": 3}}
    assert again == first and json.loads(second)["metrics"] == {"score": 5}  # without the sealed bonus
    spent = summary["spent_by_phase"]["propose"]
    assert (spent["model_calls"], spent["evaluations"]) == (4, 2) and "unmetered" not in summary
    logs = desk.call("logs", "small").out
    assert logs.index("conversation session-") < logs.index("turn 1:") < logs.index("agent: Let me look.")
    assert 'tool edit: {"value": "7"}' in logs
    desk.call("verify", "small")


def test_an_agent_with_its_own_key_is_unmetered_and_its_key_is_never_recorded(desk):
    desk.env["OWN_API_KEY"] = SECRET
    script = """
        key = os.environ["OWN_API_KEY"]
        tool(key, key + "\\0", key=key)
        set_value(2)
        for amount in (0.1, 0.25):
            update("usage_update", used=1, size=2, cost={"amount": amount, "currency": "USD"})
        update("from_a_later_version", what=1)
        say(key[:9], key[9:])
    """
    study = with_acp(desk, script, {"network": True})
    study["proposer"]["env"] = ["OWN_API_KEY"]
    done = desk.call("run", desk.study(**study))
    assert "is unmetered" in done.err and "It reported a cost of 0.25 USD, unchecked" in done.out
    summary = desk.call("status", "small", "--json").json
    assert summary["unmetered"] == {"proposals": 1, "reported_cost": {"USD": "0.25"}}
    assert only_candidate(desk)["hypothesis"] == "*" * len(SECRET)
    stored = (path.read_bytes() for path in (desk.folder / ".trialfleet").rglob("*") if path.is_file())
    assert SECRET[9:].encode() not in b"".join(stored)


@pytest.mark.parametrize(
    ("rest", "keys", "why"),
    [
        ("while True: tool('ls'); wait() if cancelled.wait(0.02) else None", {}, '"ls", made 5 times'),
        pytest.param(
            "raise EndTurn('max_tokens')", {"turns": 3}, "limit of 3 in [proposer] turns", marks=slow
        ),
        pytest.param(
            "[update('tool_call', toolCallId=str(n), title='ls') for n in range(30)]; wait()",
            {},
            '"ls", made 20 times',
            marks=slow,
        ),
        pytest.param("[model(str(n)) for n in range(9)]", {}, "cap of 2 in [gateway", marks=slow),
        pytest.param("time.sleep(600)", {"timeout": 8}, "timeout of 8 s", marks=slow),
        pytest.param("sys.exit('it broke')", {}, "exited with 1: it broke", marks=slow),
    ],
)
def test_what_is_in_the_tree_is_measured_when_an_agent_is_stopped(desk, server, rest, keys, why):
    desk.run(**with_acp(desk, f"set_value(100)\n{rest}", keys, gateway=gateway(server, model_calls=2)))
    assert (only_candidate(desk)["decision"], only_candidate(desk)["metrics"]) == ("keep", {"score": 100})
    assert why in texts(desk, "stopped")[0]


def test_an_agent_may_print_other_things_and_gets_no_reply_to_them(desk):
    script = """
        for noise in ("Welcome!", "42", "[" * 5000, json.dumps({"level": "info", "id": 2})):
            print(noise, flush=True)
        set_value(2)
        say(permitted("edit"))
    """
    desk.run(**with_acp(desk, script))
    assert (only_candidate(desk)["decision"], only_candidate(desk)["hypothesis"]) == ("keep", "allow_once")


def test_a_program_that_is_no_agent_pauses_the_run_and_gives_no_outcome(desk):
    keys = {"command": ["sh", "-c", "echo 'error: unknown command acp' >&2; exit 2"]}
    summary = desk.run(**with_acp(desk, "", keys), code=3)
    assert "Agent Client Protocol: the program exited with 2: error: unknown command" in summary["reason"]
    assert not [line for line in desk.export("small") if "candidate" in line]


@slow
def test_a_check_can_tell_only_whether_the_tree_passes(desk):
    script = """
        Path("README").write_text("mine")
        tool("check", use("trialfleet", "check"))
        Path("README").write_text("protected\\n")
        for knobs in ("crash=1", "value=2"):
            Path("knobs.txt").write_text(knobs)
            tool("check", use("trialfleet", "check"))
    """
    desk.run(**with_acp(desk, script, {"checks": 2, "check_feedback": "pass"}, design={"notes": True}))
    protected, *replies = texts(desk, "result")
    assert "not checked" in protected and "'README', which is not editable" in protected
    assert replies == ['{"checks_left": 1, "passed": false}', '{"checks_left": 0, "passed": true}']


def test_a_check_gives_none_of_the_evaluators_text_unless_the_study_has_notes(desk):
    check = """print('{"score": 1, "notes": "canary", "cases": {"a": {"score": 1, "notes": "canary"}}}')"""
    script = 'set_value(2); tool("check", use("trialfleet", "check"))'
    desk.run(**with_acp(desk, script, {"checks": 1}, files={"checks/bench.py": check}))
    reply = texts(desk, "result")[-1]
    assert json.loads(reply)["metrics"] == {"score": 1} and "canary" not in reply


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"permissions": "yes"}, "should be 'allow', 'refuse' or 'ask'"),
        ({"mcp": {"docs": {}}}, 'needs either "command" or "url"'),
        ({"mcp": {"docs": {"url": "http://127.0.0.1:1/mcp"}}}, "network = true"),
    ],
)
def test_a_wrong_key_is_named(desk, keys, message):
    assert message in desk.call("check", desk.study(**with_acp(desk, "", keys)), code=2).err


def test_the_worst_case_counts_an_agents_checks(desk):
    out = desk.call("check", desk.study(**with_acp(desk, "", {"checks": 4}))).out
    assert "at most 13 evaluations" in out
    assert "python3 -S acp_agent.py" in out and "200 turns and 4 checks" in out and "tree = " not in out


@slow
def test_a_check_goes_through_the_scorer(desk):
    files = {
        "work.py": 'import shutil; shutil.copy("knobs.txt", "answers.txt")',
        "checks/score.py": """print('{"score": %s}' % (10 * int(open("answers.txt").read()[6:])))""",
    }
    scorer = {"command": ["python3", "checks/score.py"], "inputs": ["answers.txt"], "isolation": "bubblewrap"}
    tables = {"files": files, "scorer": scorer, "evaluator": {"command": ["python3", "work.py"]}}
    desk.run(**with_acp(desk, 'set_value(3); say(use("trialfleet", "check"))', {"checks": 1}, **tables))
    assert json.loads(only_candidate(desk)["hypothesis"])["metrics"] == {"score": 30}
