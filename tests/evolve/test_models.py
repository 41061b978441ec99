"""Proposers that use a model, and what no proposer may see or leave behind."""

import json
import subprocess

import pytest

from support.model_server import ModelServer, Reply, completion, error
from support.repos import by_turn, candidates, evolving, git

SECRET = "s3cret-" + "0123456789" * 22


@pytest.fixture
def server(desk):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        desk.env.pop(name, None)
    with ModelServer() as running:
        yield running


def with_llm(desk, server, keys=None, **tables):
    proposer = {"kind": "llm", "model": "m", "base_url": server.url, "max_output_tokens": 200, **(keys or {})}
    return evolving(desk, "", **tables) | {"proposer": proposer}


def edit(*edits):
    keys = ("path", "search", "replace")
    return {"hypothesis": "an idea", "edits": [dict(zip(keys, one, strict=True)) for one in edits]}


def in_turn(*replies):
    replies = iter(replies)
    return lambda request: reply(request) if callable(reply := next(replies)) else reply


def shown(request):
    return json.loads(request["messages"][1]["content"])


def recorded(desk):
    return b"".join(path.read_bytes() for path in (desk.folder / ".trialfleet").rglob("*") if path.is_file())


def test_edits_apply_in_order_and_the_next_prompt_has_their_result(desk, server):
    first = edit(("knobs.txt", "=1", "=2"), ("./knobs.txt", "=2", "=3"), ("extra/new.txt", "", "new"))
    server.script = in_turn(f"<think>Hm.</think>```json\n{json.dumps(first)}\n```", edit())
    summary = desk.run(**with_llm(desk, server, {"instructions": "Turn it up."}, design={"rounds": 2}))
    assert [line["decision"] for line in candidates(desk, summary["run"])] == ["keep", "reject"]
    assert server.requests[0]["messages"][0]["content"].endswith("Turn it up.")
    later = shown(server.requests[1])
    assert later["files"] == {"extra/new.txt": "new", "knobs.txt": "value=3\n"}
    assert later["best"] == {"score": 3} and later["history"][0]["decision"] == "keep"
    assert summary["spent_by_phase"]["propose"]["tokens"] == server.tokens


UNMEASURED = [
    ([("knobs.txt", "value=7", "value=9")], "invalid", "does not apply: its search text occurs 0 times"),
    ([("knobs.txt", "1", "11"), ("knobs.txt", "1", "9")], "invalid", "occurs 2 times"),
    ([("checks/bench.py", "import json", "")], "invalid", "occurs 0 times"),
    ([("knobs.txt", "value=1", "value=1")], "reject", "changes nothing"),
    (
        [("knobs.txt", "1", "9"), ("README", "protected", "mine")],
        "invalid",
        "'README', which is not editable",
    ),
    ([("checks/bench.py", "", "print(9)")], "invalid", "not editable"),
    ([("extra/../README", "", "x")], "invalid", "no patch may touch"),
    ([("extra/" + "a/" * 3000 + "b", "", "x")], "invalid", "no patch may touch"),
    ([("extra/a", "", "x"), ("extra/a/b", "", "x")], "invalid", "both a file and a folder"),
    ([("knobs.txt", "1", "9"), ("extra/long", "", "x" * 20_000)], "invalid", "too long for [proposer]"),
]


def test_an_edit_that_does_not_apply_changes_nothing_or_is_forbidden_is_not_measured(desk, server):
    server.script = in_turn(*(edit(*edits) for edits, _, _ in UNMEASURED))
    study = with_llm(desk, server, {"context_tokens": 20_000}, design={"rounds": len(UNMEASURED)})
    lines = candidates(desk, desk.run(**study)["run"])
    for line, (_, decision, words) in zip(lines, UNMEASURED, strict=True):
        assert (line["decision"], line["status"]) == (decision, None) and words in line["why"]


def test_unreadable_replies_are_retried_and_paid_for_and_cost_at_most_one_candidate(desk, server):
    def cut_off(request):
        return completion(request, '{"hypothesis": "a", "edits": [', "length")

    malformed = {"hypothesis": "a", "edits": [{"path": 1}]}
    server.script = in_turn("No.", cut_off, malformed, error(429), "", edit(("knobs.txt", "1", "2")))
    summary = desk.run(**with_llm(desk, server, design={"rounds": 2}))
    crash, keep = candidates(desk, summary["run"])
    assert (crash["decision"], keep["decision"]) == ("crash", "keep") and "no proposal" in crash["why"]
    assert (summary["spent"]["model_calls"], summary["spent"]["tokens"]) == (6, server.tokens)
    assert len({request["seed"] for request in server.requests[:3]}) == 3


def test_errors_of_the_server_or_the_account_never_become_a_crashed_candidate(desk, server):
    login_page = Reply(200, b"<html>Sign in</html>")
    no_budget = error(422, "Budget has been exceeded!", type="budget_exceeded", code="422")
    server.script = in_turn("No.", "No.", login_page, no_budget, edit(("knobs.txt", "1", "2")))
    study = with_llm(desk, server, design={"rounds": 1})
    assert "no credit" in desk.run(**study, code=3)["reason"]
    assert [line["decision"] for line in candidates(desk, desk.run(**study)["run"])] == ["keep"]


def test_the_budget_pauses_the_run_and_raising_it_buys_no_proposal_again(desk, server):
    server.script = lambda request: edit(("knobs.txt", "", f"value=-{len(server.requests)}"))
    study = with_llm(desk, server, design={"rounds": 3})
    paused = desk.run(code=3, budget={"model_calls": 2}, **study)
    assert "model_calls" in paused["reason"] and len(server.requests) == 2
    shorter = study | {"design": study["design"] | {"rounds": 2}}
    assert desk.run(budget={"model_calls": 2}, **shorter)["best"]["confirmed"] and len(server.requests) == 2
    assert desk.run(budget={"model_calls": 3}, **study)["run"] == paused["run"]
    assert len(server.requests) == 3


def test_no_prompt_holds_hidden_or_sealed_text_or_what_the_checker_said(desk, server):
    server.script = in_turn(edit(("knobs.txt", "", "crash=1")), edit())
    files = {"checks/answers.txt": "the hidden answers", "holdout/bonus.txt": "424242"}
    study = with_llm(desk, server, files=files, evaluator={"sealed": ["holdout/**"]}, design={"rounds": 2})
    desk.run(**study)
    assert shown(server.requests[1])["reference"] == {"README": "protected\n"}
    assert shown(server.requests[1])["history"][0]["status"] == "failed"
    sent = json.dumps(server.requests)
    assert not [word for word in ("answers", "checks/", "424242", "holdout", "is broken") if word in sent]


def test_a_prompt_keeps_to_context_tokens_with_the_latest_history(desk, server):
    server.script = lambda request: {"hypothesis": f"{len(server.requests)}" * 500, "edits": []}
    files = {"big.txt": "x" * 5000}
    desk.run(**with_llm(desk, server, {"context_tokens": 6000}, files=files, design={"rounds": 6}))
    last = shown(server.requests[-1])
    turns = [entry["hypothesis"][0] for entry in last["history"]]
    assert turns in (["4", "5"], ["3", "4", "5"]) and [*last["reference"]] == ["README"]
    assert max(len(json.dumps(request)) for request in server.requests) < 6000


def test_a_study_that_a_model_cannot_serve_is_refused(desk, server):
    study = with_llm(desk, server, {"context_tokens": 6000}, files={"extra/quotes": '"' * 2000})
    assert "raise it to at least" in desk.call("run", desk.study(**study), code=2).err
    assert "needs a price" in desk.call("run", desk.study(budget={"usd": 1}, **study), code=2).err


ASKING = """
import http.client, socket
connection = http.client.HTTPConnection("gateway")
connection.sock = socket.socket(socket.AF_UNIX)
connection.sock.connect(os.environ["TRIALFLEET_GATEWAY"])
body = {"model": "coder", "messages": [{"role": "user", "content": "Which value?"}]}
connection.request("POST", "/v1/chat/completions", json.dumps(body))
save(value=json.load(connection.getresponse())["choices"][0]["message"]["content"])
said = f"the key is {os.environ.get('MODEL_KEY')}"
"""


def test_a_sandboxed_agent_reaches_a_model_through_the_gateway_without_its_key(desk, server):
    server.script = in_turn(error(503), "7")
    desk.env["MODEL_KEY"] = SECRET
    gateway = {"models": {"coder": {"base_url": server.url, "api_key_env": "MODEL_KEY"}}}
    summary = desk.run(**evolving(desk, ASKING, gateway=gateway))
    [line] = candidates(desk, summary["run"])
    assert (line["decision"], line["metrics"], line["hypothesis"]) == (
        "keep",
        {"score": 7},
        "the key is None",
    )
    assert server.headers[-1]["Authorization"] == f"Bearer {SECRET}"
    assert summary["spent_by_phase"]["propose"]["model_calls"] == summary["spent"]["model_calls"] == 2


def test_a_secret_that_an_agent_writes_down_never_reaches_the_ledger(desk):
    desk.env |= {"TOKEN": SECRET, "MODE": "value"}
    moves = [
        "save(value=2, token=token)",
        "write('README', token)",
        "write('extra/' + token)",
        "os.symlink('/nowhere', token)",
        "save(value=3); said = token; print(token); print(token, file=sys.stderr)",
    ]
    agent = "token = os.environ['TOKEN']\n" + by_turn(*moves)
    study = evolving(desk, agent, proposer={"env": ["TOKEN", "MODE"]}, design={"rounds": len(moves)})
    run = desk.run(**study)["run"]
    lines = candidates(desk, run)
    assert [line["decision"] for line in lines] == ["invalid"] * 4 + ["keep"]
    assert all("writes a secret" in line["why"] for line in lines[:3])
    with desk.history(run) as history:
        blobs = [
            name for result in history.results.values() for name in result.value.get("blobs", {}).values()
        ]
        stored = b"".join(history.payloads(blobs)) + json.dumps(lines).encode() + recorded(desk)
    assert b"+value=3" in stored and SECRET[:20].encode() not in stored


def test_another_seed_for_a_well_known_generator_is_not_measured(desk, server):
    calls = ["default_rng(1)", "random.Random(1)", "setSeed(1)", "SEED: int = 1", "manual_seed(1)"]
    server.script = in_turn(edit(*(("extra/train", call, call.replace("1", "2")) for call in calls)))
    [line] = candidates(
        desk, desk.run(**with_llm(desk, server, files={"extra/train": "\n".join(calls)}))["run"]
    )
    assert (line["status"], line["why"]) == (None, "it changes only a random seed")


def test_git_applies_a_rejected_patch(desk):
    agent = "save(value=0); write('extra/new'); write('extra/empty', ''); os.remove('extra/old')"
    run = desk.run(**evolving(desk, agent + "; os.chmod('extra/new', 0o755)", files={"extra/old": "old\n"}))[
        "run"
    ]
    with desk.history(run) as history:
        patch = history.payload(candidates(desk, run)[0]["patch"])
    subprocess.run(["git", "apply", "--index"], cwd=desk.folder, input=patch, check=True)
    assert git(desk.folder, "diff", "--cached", "--summary").split("\n ") == [
        "create mode 100644 extra/empty",
        "create mode 100755 extra/new",
        "delete mode 100644 extra/old",
    ]
