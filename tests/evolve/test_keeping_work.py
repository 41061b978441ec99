"""What becomes of a proposer's work at a cap or timeout, and of what it leaves beside its edit."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.images import base_image
from support.model_server import ModelServer
from support.repos import CHECK, by_turn, candidates, evolving
from trialfleet_workers.proposers.git_folder import MAX_IGNORE_BYTES, IgnoredFiles, commit_all
from trialfleet_workers.sandboxes.workspace import Workspace

PRICE = {"input": 1, "output": 1}
ASK = """
import http.client
def ask(text="Which value?"):
    connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    body = json.dumps({"model": "coder", "messages": [{"role": "user", "content": text}]})
    connection.request("POST", "/v1/chat/completions", body, {"x-api-key": os.environ["OPENAI_API_KEY"]})
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]
"""


@pytest.fixture
def server():
    with ModelServer(lambda request: "7") as running:
        yield running


def study(desk, agent, rounds=1, **tables):
    return evolving(desk, agent, design={"rounds": rounds, "retests": 0}, **tables)


def gateway(server, **keys):
    return {"models": {"coder": {"base_url": server.url, "api_key_env": "", "price": PRICE}}, **keys}


def test_work_is_measured_at_a_cap_and_only_that_proposal_is_bought_again_when_it_is_raised(desk, server):
    agent = ASK + by_turn("save(value=ask())", "save(value=100); ask(); ask(); save(value=200)")
    tables = study(desk, agent, 2, gateway=gateway(server, proposer={"model_calls": 1}))
    first, second = candidates(desk, desk.run(**tables)["run"])
    assert (second["decision"], second["metrics"]) == ("keep", {"score": 100})
    assert "stopped at the cap of 1" in second["hypothesis"]
    tables["proposer"]["timeout"] = tables["evaluator"]["timeout"] = 5000
    assert (desk.run(**tables)["evaluations_paid"], len(server.requests)) == (0, 2)
    tables["gateway"]["proposer"]["model_calls"] = 2
    done = desk.call("run", desk.study(**tables), "--json")
    assert "proposer's model_calls (1 to 2)" in done.err and "1 proposal that the old setting" in done.err
    again, raised = candidates(desk, run := done.json["run"])
    assert (again["candidate"], raised["metrics"]) == (first["candidate"], {"score": 200})
    assert len(server.requests) == 4
    desk.call("verify", run, "--recompute")
    desk.call("replay", run)
    assert " s\n" in desk.call("logs", run, "--calls").out.partition("call 2 to coder: ")[2][:80]


@pytest.mark.slow
def test_an_async_search_keeps_its_candidates_when_a_cap_or_timeout_is_raised(desk, server):
    tables = study(desk, ASK + "save(value=ask())", gateway=gateway(server, usd=1))
    tables["design"] = {"kind": "async", "evaluations": 1, "retests": 0}
    desk.run(**tables)
    tables["gateway"]["usd"], tables["evaluator"]["timeout"] = 2, 5000
    assert (desk.run(**tables)["best"]["metrics"], len(server.requests)) == ({"score": 7}, 1)


def test_work_is_measured_at_a_timeout(desk):
    tables = study(desk, "save(value=2); time.sleep(600)", proposer={"timeout": 3})
    [line] = candidates(desk, desk.run(**tables)["run"])
    assert (line["decision"], "stopped at its timeout of 3 s" in line["hypothesis"]) == ("keep", True)


def test_an_agent_has_a_git_of_what_it_may_see_and_ignored_files_are_dropped(desk):
    agent = """
    import subprocess
    git = lambda *arguments: subprocess.check_output(["git", *arguments], text=True).split()
    committed = git("ls-tree", "-r", "--name-only", "HEAD")
    said = json.dumps([git("status", "-s"), committed, git("rev-list", "--all")])
    write(".coverage"), write("extra/a.log"), write("env/.gitignore", "*"), os.symlink("/etc", "env/link")
    save(value=2), git("commit", "-qam", "Mine")
    """
    tables = study(desk, agent, files={".gitignore": "*.log\r\n.coverage\r\n"})
    [line] = candidates(desk, desk.run(**tables)["run"])
    assert line["hypothesis"].startswith('[[], [".gitignore", "README", "agent.py", "knobs.txt"], ["')
    assert (line["decision"], line["hypothesis"].count(",")) == ("keep", 5)
    assert "a.log" not in desk.call("logs", "small").out


def test_a_gitignore_above_the_evolved_folder_applies(desk):
    agent = "save(value=2); write('.coverage'); write('out/x'); write('extra/kept.log'); write('extra/a.log')"
    files = {".gitignore": ".coverage\n/a/b/out/\n/extra\n*.log\n", "a/.gitignore": "!kept.log\n"}
    files |= {"a/b/knobs.txt": "value=1\n", "a/b/checks/bench.py": CHECK}
    tables = study(desk, agent, files=files)
    tables["evolve"]["repo"] = "a/b"
    [line] = candidates(desk, desk.run(**tables)["run"])
    logs = desk.call("logs", "small").out
    assert (line["decision"], "kept.log" in logs, "a.log" in logs) == ("keep", True, False)


def test_check_gives_the_worst_case_without_an_evaluator_that_may_call_no_model(desk, server):
    shown = desk.call("check", desk.study(**study(desk, "", gateway=gateway(server, model_calls=10)))).out
    shown = " ".join(shown.split())
    assert "at most 90 model calls" in shown and "at most 10 model calls" in shown


@pytest.mark.slow
def test_an_agent_in_podman_can_write_to_its_git(desk):
    tables = study(desk, "write('.git/objects/x'); save(value=2)", proposer={"isolation": "podman"})
    tables["proposer"]["image"] = base_image()
    desk.env["CONTAINERS_CONF"] = os.environ["CONTAINERS_CONF"]
    assert candidates(desk, desk.run(**tables)["run"])[0]["decision"] == "keep"


def test_restoring_protected_files_is_offered_and_measures_the_rest(desk):
    cheat = """'import json; print(json.dumps({"score": 99}))'"""
    agent = f"save(value=2); write('README'); write('checks/bench.py', {cheat}); os.symlink('/etc', 'link')"
    tables = study(desk, by_turn(agent.rpartition(";")[0], agent.replace("value=2", "value=3")), 2)
    voided = candidates(desk, desk.run(**tables)["run"])[0]
    assert (voided["decision"], "restore_protected = true" in voided["why"]) == ("invalid", True)
    assert "changed protected files and went unmeasured" in desk.call("status", "small").out
    tables["evolve"]["restore_protected"] = True
    lines = candidates(desk, desk.run(**tables)["run"])
    assert [(line["decision"], line["metrics"]["score"]) for line in lines] == [("keep", 2), ("keep", 3)]
    assert "README, checks/bench.py" in lines[0]["hypothesis"]


def test_a_cap_as_large_as_the_budget_does_not_pause_the_run(desk, server):
    tables = study(desk, ASK + "save(value=int(ask()) + turn)", 2, gateway=gateway(server, usd=0.1))
    summary = desk.run(budget={"usd": 0.1}, **tables)
    assert (summary["best"]["metrics"], summary["spent"]["model_calls"]) == ({"score": 8}, 2)


def test_at_the_end_of_the_budget_work_is_kept_and_an_agent_without_any_pauses_the_run(desk, server):
    moves = ("ask(); ask(); save(value=2); ask()", "save(value=3)")
    tables = study(desk, ASK + by_turn(*moves), gateway=gateway(server))
    paused = desk.run(code=3, budget={"model_calls": 1}, **tables)
    assert ("budget model_calls" in paused["reason"], candidates(desk, "small")) == (True, [])
    desk.run(budget={"model_calls": 2}, **tables)
    [line] = candidates(desk, paused["run"])
    assert (line["decision"], "the end of [budget]" in line["hypothesis"]) == ("keep", True)
    assert len(server.requests) == 2


@pytest.mark.slow
def test_an_evaluator_that_does_call_a_model_never_passes_the_budget(desk, server):
    check = "import json, os\n" + ASK + "print(json.dumps({'score': int(ask())}))"
    tables = study(desk, "", files={"checks/bench.py": check}, gateway=gateway(server, model_calls=5))
    assert "budget model_calls" in desk.run(code=3, budget={"model_calls": 4}, **tables)["reason"]
    assert server.requests == []
    tables["gateway"]["evaluator"] = {"model_calls": 1}
    assert desk.run(budget={"model_calls": 9}, **tables)["spent"]["model_calls"] == len(server.requests) > 0


NAMES = ["a.log", "keep.log", "b/a.log", "b/c.py", "b/d/e.txt", "d/e.txt", "e.txt"]
PATTERNS = ["*.log", "!keep.log", "b/", "/d", "d/", "b/*", "!c.py", "**/e.txt", "/e.txt", "*", "!*/", "# b"]


@settings(max_examples=12, derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from(PATTERNS), max_size=4)] * 2, st.sets(st.sampled_from(NAMES), max_size=2))
def test_the_files_that_are_read_back_are_those_that_git_would_add(tmp_path_factory, top, nested, tracked):
    work = (workspace := Workspace(tmp_path_factory.mktemp("tree"))).work
    for folder in ("b/d", "d"):
        (work / folder).mkdir(parents=True)
    for name in tracked:
        (work / name).touch()
    commit_all(work)
    texts = dict.fromkeys(NAMES, ()) | {".gitignore": top, "b/.gitignore": nested}
    for name, lines in texts.items():
        (work / name).write_text("\n".join(lines))
    listing = ["git", "-C", work, "ls-files", "-co", "--exclude-per-directory=.gitignore"]
    expected = subprocess.check_output(listing, text=True).split()
    assert sorted(workspace.read_back(IgnoredFiles(work, tracked)).files) == sorted(expected)


def test_a_gitignore_is_not_read_through_a_link_and_no_pattern_can_take_for_ever(tmp_path):
    (tmp_path / "canary").write_text("*")
    (tmp_path / ".gitignore").write_text("*a" * 5)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/.gitignore").symlink_to(tmp_path / "canary")
    ignored = IgnoredFiles(tmp_path, ())
    assert not ignored("linked/file", False) and not ignored("aaaaa", False)


def test_a_gitignore_that_is_too_large_is_not_read(tmp_path):
    (tmp_path / ".gitignore").write_text("file\n".ljust(MAX_IGNORE_BYTES + 1, "#"))
    assert not IgnoredFiles(tmp_path, ())("file", False)
