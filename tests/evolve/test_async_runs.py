"""Async searches of a repository as users run them, with real programs and a real ledger."""

import pytest

from support.playing import planned
from support.repos import candidates, evolving, git
from support.servers import wait_for
from trialfleet.planning.earlier import EarlierRuns
from trialfleet.planning.planner import plan_file

CHECK = """
import json
knobs = {k: int(v) for k, v in (line.split("=") for line in open("knobs.txt").read().split())}
print(json.dumps({"score": sum(knobs.values()), "size": knobs["a"]}))
"""
FILES = {"knobs.txt": "a=0\nb=0\n", "checks/bench.py": CHECK}
RAISE_A = (
    'save(a=int(knobs["a"]) + 1); said = json.dumps([one["hypothesis"][:4] for one in request["history"]])'
)


def study(desk, agent=RAISE_A, isolation="bubblewrap", **design):
    design = {"kind": "async", "evaluations": 2, "parallel": 1, "retests": 0, **design}
    return evolving(desk, agent, isolation, FILES, design=design, forecaster=None)


def changed(tables, **updates):
    return tables | {name: tables.get(name, {}) | keys for name, keys in updates.items()}


def proposals(desk, run):
    with desk.history(run) as history:
        return sum(attempt.phase == "propose" for attempt in history.attempts)


SIDE_BY_SIDE = """
if not request["history"] and not any(one["hypothesis"] for one in request["siblings"]):
    said = "raise " + "ab"[len(request["siblings"])]
    save(**{said[-1]: 1})
"""


def test_a_merge_is_retested_confirmed_and_on_the_branch_with_both_parents(desk):
    tables = study(desk, SIDE_BY_SIDE, evaluations=500, controls=0, parallel=2, retests=2, stop_at=2)
    summary = desk.run(**tables)
    run, best = summary["run"], summary["best"]
    assert best["metrics"] == {"score": 2} and best["confirmed"] and best["versus_baseline"]["better"]
    [merge] = [line for line in candidates(desk, run) if line["second_parent"]]
    assert merge["decision"] == "keep" and merge["retest"]["n"] == 2 and merge["started"] < merge["ended"]
    branch = f"trialfleet/{run}"
    assert git(desk.folder, "show", f"{branch}:knobs.txt") == "a=1\nb=1"
    assert {git(desk.folder, "log", "-1", "--format=%s", f"{branch}^{n}") for n in (1, 2)} == {
        "raise a",
        "raise b",
    }
    assert git(desk.folder, "rev-parse", f"{branch}^2^") == git(desk.folder, "rev-parse", "main")
    desk.call("verify", run, "--recompute")
    desk.call("report", run, "-o", "report.html")
    page = (desk.folder / "report.html").read_text()
    assert "Family tree" in page and "second parent of a merge" in page


def test_a_changed_study_inherits_from_either_design_and_buys_no_proposal_again(desk):
    tables = study(desk)
    in_rounds = {"batch": 1, "rounds": 2, "arms": ["memory"], "retests": 0, "confirm": {"repeats": 2}}
    first = desk.run(**tables | {"design": in_rounds})["run"]
    tables = changed(tables, proposer={"instructions": "Be bold."})
    checked = desk.call("check", desk.study(**tables | {"design": in_rounds}))
    assert 'with [design] kind = "async" it inherits' in checked.out + checked.err
    done = desk.call("run", desk.study(**changed(tables, design={"evaluations": 3})), "--json")
    assert f"Kept 2 candidates of {first}" in done.err and "At most 1 more candidate" in done.err
    second = done.json["run"]
    longer = changed(
        tables, design={"evaluations": 4}, evaluator={"timeout": 99}, evolve={"parents": "pareto"}
    )
    summary = desk.run(**longer)
    run, lines = summary["run"], candidates(desk, summary["run"])
    assert summary["best"]["metrics"] == {"score": 4} and proposals(desk, second) == proposals(desk, run) == 1
    assert [line["inherited"] for line in lines] == [first, first, second, None]
    assert lines[-1]["hypothesis"].count(",") == 2
    assert git(desk.folder, "rev-list", "--count", f"main..trialfleet/{run}") == "4"
    assert desk.run(**longer)["run"] == run
    ledger = desk.env["TRIALFLEET_LEDGER"]
    desk.call("delete", first, second, "--yes")
    desk.call("verify", run, "--recompute")
    desk.call("export", run, "--bundle", "-o", "run.zip")
    desk.set(ledger=f"sqlite:///{desk.folder}/other.db")
    desk.call("import", "run.zip")
    assert "4 keeps" in desk.call("branch", run, "--repo", ".").out
    desk.set(ledger=ledger)

    turned = desk.run(**changed(longer, metrics={"score": "max", "size": {"at_most": 2}}), code=3)
    assert "await" in turned["reason"] and proposals(desk, turned["run"]) == 0
    desk.call("approve", turned["run"], "--none")
    assert desk.call("status", turned["run"], "--json").json["best"]["metrics"] == {"score": 2, "size": 2}


def test_a_new_evaluator_drops_the_candidates_and_memory_still_shows_them(desk):
    tables = study(desk, evaluations=1)
    first = desk.run(**tables)["run"]
    desk.write("checks/bench.py", CHECK + "# changed\n")
    git(desk.folder, "commit", "-qam", "Change the checker")
    said = desk.call("check", desk.study(**tables)).out
    assert "Dropped 1 candidate, because the evaluator has changed" in said
    assert "Kept 1 candidate" in desk.call("check", "study.toml", "--keep-results").out
    remembering = changed(tables, memory={"runs": [first]})
    run = desk.run(**remembering)["run"]
    [line] = candidates(desk, run)
    assert line["hypothesis"] == '["[]"]' and line["parent"] is None
    desk.call("delete", first, "--yes")
    assert desk.run(**remembering)["run"] == run
    desk.write("knobs.txt", "a=5\nb=0\n")
    git(desk.folder, "commit", "-qam", "Edit by hand")
    assert "starting tree have changed: knobs.txt" in desk.call("check", "study.toml", "--keep-results").out


@pytest.mark.slow
def test_proposals_of_a_round_that_was_cut_short_are_measured_and_not_bought_again(desk):
    tables = study(desk)
    in_rounds = {"batch": 1, "rounds": 2, "arms": ["memory"], "retests": 0}
    first = desk.run(**tables | {"design": in_rounds}, budget={"evaluations": 2}, code=3)["run"]
    with desk.history(first) as history:
        last = next(n for n, one in reversed(list(enumerate(history.receipts))) if one.phase == "propose")
        history.receipts = history.receipts[:last]
        earlier = EarlierRuns(history.ledger)
        earlier.named = lambda name: [history]
        notices = plan_file(desk.folder / desk.study(**tables), earlier).notices
    assert f"Kept 2 candidates of {first} (1 to be measured)." in notices
    run = desk.run(**tables)["run"]
    assert proposals(desk, run) == 0 and [line["metrics"]["score"] for line in candidates(desk, run)] == [
        1,
        2,
    ]


def test_gains_without_a_sandbox_are_built_on_and_await_review(desk):
    summary = desk.run(**(tables := study(desk, isolation="process")), code=3)
    run, (first, last) = summary["run"], candidates(desk, summary["run"])
    assert last["parent"] == first["candidate"] and last["decision"] == "review"
    assert last["candidate"] in desk.call("approve", run).out
    desk.call("approve", run, last["candidate"])
    assert [line["decision"] for line in candidates(desk, run)] == ["keep", "keep"]
    assert git(desk.folder, "show", f"trialfleet/{run}:knobs.txt") == "a=2\nb=0"
    desk.call("verify", run, "--recompute")
    confined = {"isolation": "bubblewrap", "command": ["python3", "agent.py"]}
    evaluator = confined | {"command": ["python3", "checks/bench.py"]}
    tables = changed(tables, design={"evaluations": 3}, proposer=confined, evaluator=evaluator)
    assert "1 gain awaits review" in desk.run("--keep-results", **tables, code=3)["reason"]


@pytest.mark.slow
def test_a_proposal_that_timed_out_is_replaced_once_the_timeout_is_raised(desk):
    tables = study(desk, "time.sleep(600)", evaluations=1)
    desk.run(**changed(tables, proposer={"timeout": 0.2}))
    assert "stopped their proposers, so they are replaced" in desk.call("check", desk.study(**tables)).out


def test_proposers_that_keep_crashing_pause_the_run(desk):
    summary = desk.run(**study(desk, "sys.exit('no key')", evaluations=50, failures=2), code=3)
    assert "2 evaluations in a row" in summary["reason"] and "gave no proposal" in summary["reason"]
    assert desk.call("finish", summary["run"], "--json").json["stopped_by"] == "finish"
    assert "Kept 0 candidates" in desk.call("check", "study.toml", "--retry-failed").out


@pytest.mark.slow
def test_a_fleet_is_steered_and_finished(fleet):
    desk = fleet
    desk.worker()
    desk.start("coordinator")
    tables = study(desk, RAISE_A + '; said = " ".join(request.get("steering", ["none"]))', evaluations=1000)
    del tables["design"]["parallel"]
    run = desk.call("submit", desk.study(**tables), "--json").json["run"]
    before = wait_for(lambda: candidates(desk, run), "a candidate")
    desk.call("steer", run, "go on")
    wait_for(lambda: any(line["hypothesis"] == "go on" for line in candidates(desk, run)), "a steered one")
    desk.call("finish", run)
    summary = desk.call("wait", run, "--json").json
    assert summary["stopped_by"] == "finish" and summary["best"]["confirmed"]
    assert candidates(desk, run)[: len(before)] == before
    desk.call("verify", run, "--recompute")


def test_a_study_may_keep_an_archives_keys_while_it_tries_other_parents(desk):
    tables = changed(study(desk), evolve={"parents": "pareto"})
    plain = planned(desk.folder, **tables)
    kept = planned(desk.folder, **changed(tables, evolve={"features": ["lines", "megabytes"], "cells": 4}))
    assert kept.plan == plain.plan
    assert set(kept.warnings) - set(plain.warnings) == {
        '[evolve] features has no effect, unless parents = "archive"'
    }
