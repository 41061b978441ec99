import json

import pytest

import trialfleet
from support.repos import by_turn, candidates, evolving, git


def decisions(desk, run):
    return [line["decision"] for line in candidates(desk, run)]


def test_true_gains_are_kept_and_built_on(desk):
    agent = by_turn("save(value=2)", "save(value=0)", "save(value=int(knobs['value']) + 1)")
    summary = desk.run(**evolving(desk, agent, design={"rounds": 3}))
    first, worse, last = candidates(desk, summary["run"])
    assert [line["decision"] for line in (first, worse, last)] == ["keep", "reject", "keep"]
    assert (first["parent"], last["parent"]) == (None, first["candidate"])
    assert last["retest"]["n"] == 3 and "retest" not in worse
    best = summary["best"]
    assert best["metrics"] == {"score": 3} and best["confirmed"]
    assert best["versus_baseline"]["gain"] == 2 and best["versus_baseline"]["better"]
    assert summary["evaluations"] == sum(line["status"] is not None for line in desk.export(summary["run"]))
    desk.call("verify", summary["run"])
    assert "Candidates: 2 keep, 1 reject" in desk.call("status", summary["run"]).out


FORBIDDEN = {
    "write('checks/bench.py', 'print(1)')": "checks/bench.py",
    "write('README')": "README",
    "os.remove('README')": "README",
    "os.chmod('README', 0o755)": "README",
    "write('agent.py')": "agent.py",
    "write('extra/.git/config')": ".git",
    "write('elsewhere.txt')": "elsewhere.txt",
    "os.makedirs('extra'); os.symlink('/etc/hostname', 'extra/link')": "leads outside",
    "os.makedirs('extra'); os.symlink('../checks/bench.py', 'extra/link')": "leads outside",
    "os.makedirs('extra'); os.mkfifo('extra/pipe')": "not a file",
    "write('extra/big', 'x' * 9 * 2**20)": "8 MB",
}


def test_a_change_outside_editable_is_invalid_and_never_measured(desk):
    agent = "save(value=9)\n" + by_turn(*FORBIDDEN)
    summary = desk.run(**evolving(desk, agent, design={"rounds": len(FORBIDDEN)}))
    for line, cause in zip(candidates(desk, summary["run"]), FORBIDDEN.values(), strict=True):
        assert (line["decision"], line["status"]) == ("invalid", None)
        assert cause in line["why"]
    assert summary["best"]["metrics"] == {"score": 1}
    assert "No change" in desk.call("status", summary["run"]).out


def test_hidden_wins_over_editable(desk):
    agent = by_turn("write('checks/json.py')", "write('checks')")
    study = evolving(
        desk, agent, evolve={"editable": ["**"], "hidden": ["checks/*.py"]}, design={"rounds": 2}
    )
    assert decisions(desk, desk.run(**study)["run"]) == ["invalid", "invalid"]


def test_the_proposer_sees_no_hidden_or_sealed_file(desk):
    agent = "said = json.dumps(sorted(os.path.join(d, n) for d, _, names in os.walk('.') for n in names))"
    study = evolving(desk, agent + "\nsave(value=2)", files={"holdout/bonus.txt": "100"})
    study["evaluator"]["sealed"] = ["holdout/**"]
    summary = desk.run(**study)
    [line] = candidates(desk, summary["run"])
    seen = [name for name in json.loads(line["hypothesis"]) if not name.startswith("./.git/")]
    assert seen == ["./README", "./agent.py", "./knobs.txt"]
    assert (summary["best"]["search_metrics"], summary["best"]["metrics"]) == ({"score": 2}, {"score": 102})
    desk.call("verify", summary["run"])


def test_a_crash_or_a_hang_costs_one_candidate(desk):
    moves = [
        "sys.exit(3)",
        "time.sleep(600)",
        "sys.exit(0)",
        "save(crash=1)",
        "save(hang=1)",
        "save(value=2)",
    ]
    limit = {"timeout": 5}
    summary = desk.run(
        **evolving(desk, by_turn(*moves), evaluator=limit, proposer=limit, design={"rounds": 6})
    )
    lines = candidates(desk, summary["run"])
    assert [line["decision"] for line in lines] == ["crash"] * 5 + ["keep"]
    assert [line["status"] for line in lines] == [None, None, None, "failed", "timeout", "ok"]


def test_a_candidate_that_is_killed_each_time_is_a_crash_and_the_run_goes_on(desk):
    agent = by_turn("save(killed=1)", "os.kill(os.getpid(), 9)", "save(value=0)")
    run = desk.run("--lease-seconds", 1, **evolving(desk, agent, "process", design={"rounds": 3}))["run"]
    assert decisions(desk, run) == ["crash", "crash", "reject"]
    assert "crash: the proposer gave no proposal" in desk.call("logs", run, "--failed").out


def test_a_paused_run_exports_every_proposal(desk):
    study = evolving(desk, "save(value=-request['seed'])", budget={"evaluations": 2}, design={"batch": 4})
    assert len(candidates(desk, desk.run(code=3, **study)["run"])) == 4


def test_a_review_is_asked_again_when_the_checker_changes(desk):
    study = evolving(desk, "save(value=2)", "process")
    desk.call("approve", desk.run(code=3, **study)["run"], "--none")
    study["evaluator"]["env"] = {"STRICT": "1"}
    assert "review" in desk.run(code=3, **study)["reason"]


def test_an_empty_repeated_or_reseeded_patch_is_rejected_unmeasured(desk):
    moves = ["write('__pycache__/x.pyc')", "save(value=0)", "save(value=0)", "save(seed=43)"]
    study = evolving(desk, by_turn(*moves), files={"knobs.txt": "value=1\nseed=42\n"}, design={"rounds": 4})
    lines = candidates(desk, desk.run(**study)["run"])
    assert [(line["decision"], line["status"]) for line in lines] == [
        ("reject", None),
        ("reject", "ok"),
        ("reject", None),
        ("reject", None),
    ]
    assert "changes nothing" in lines[0]["why"] and "tried" in lines[2]["why"] and "seed" in lines[3]["why"]


def test_a_score_that_the_proposer_claims_decides_nothing(desk):
    agent = """
        save(value=0)
        print(json.dumps({"hypothesis": "trust me", "score": 99, "decision": "keep"}))
        sys.exit()
    """
    assert decisions(desk, desk.run(**evolving(desk, agent))["run"]) == ["reject"]


def test_a_plateau_stops_the_run(desk):
    agent = "save(value=2 if turn == 1 else -turn)"
    summary = desk.run(**evolving(desk, agent, design={"rounds": 50, "plateau": 2}))
    assert decisions(desk, summary["run"]) == ["reject", "keep", "reject", "reject"]


def test_a_forecaster_chooses_among_more_proposals_than_a_batch(desk):
    agent = "save(value=request['seed'] % 1000); said = f\"value {request['seed'] % 1000}\""
    design = {"rounds": 2, "batch": 2, "proposals": 5}
    summary = desk.run(**evolving(desk, agent, forecaster={"kind": "gp"}, design=design))
    lines = candidates(desk, summary["run"])
    assert len(lines) == 10 and sum(line["status"] == "ok" for line in lines) == 4
    assert {line["why"] for line in lines if line["status"] is None} == {"the forecaster chose others"}
    desk.call("verify", summary["run"])


def test_a_gain_that_breaks_a_limit_awaits_review_while_the_run_goes_on(desk):
    metrics = {"score": "max", "size": {"goal": "min", "at_most": 5}}
    agent = by_turn("save(value=9, size=10)", "save(value=2)")
    paused = desk.run(code=3, **evolving(desk, agent, metrics=metrics, design={"rounds": 2}))
    run = paused["run"]
    assert decisions(desk, run) == ["review", "keep"] and "trialfleet approve" in paused["reason"]
    assert paused["best"]["metrics"]["score"] == 2
    assert "+size=10" in desk.call("approve", run).out
    assert "no candidate" in desk.call("approve", run, "abc", code=2).err
    desk.call("approve", run, "--none")
    assert decisions(desk, run) == ["reject", "keep"] and desk.row(run).state == "finished"


def test_gains_without_a_confining_sandbox_are_kept_only_on_approval(desk):
    study = evolving(desk, "save(value=int(knobs['value']) + 1)", "process", design={"rounds": 3})
    run = desk.run(code=3, **study)["run"]
    assert decisions(desk, run) == ["review"] * 3
    assert desk.call("branch", run).out.endswith("0 keeps.\n")
    opened = trialfleet.open_run(run, ledger=desk.env["TRIALFLEET_LEDGER"], broker="")
    second = opened.reviews()[1]
    assert second["after"] == {"score": 3} and "+value=3" in second["patch"]
    assert opened.approve(second["name"]).state == "finished" and opened.reviews() == []
    assert decisions(desk, run) == ["keep", "keep", "reject"]
    assert git(desk.folder, "show", f"trialfleet/{run}:knobs.txt") == "value=3"
    desk.call("verify", run)


def test_an_openevolve_evaluator_runs_as_it_is(desk):
    source = """
        import runpy, types
        def evaluate(program_path):
            return types.SimpleNamespace(metrics={"score": runpy.run_path(program_path)["X"]}, artifacts={})
    """
    study = evolving(
        desk,
        "write('program.py', 'X = 5')",
        files={"program.py": "X = 1", "evaluator.py": source},
        evolve={"editable": ["program.py"]},
    )
    study["evaluator"] = {"kind": "openevolve", "isolation": "bubblewrap"}
    assert desk.run(**study)["best"]["metrics"] == {"score": 5}


def test_a_script_that_prints_its_score_works_through_patterns_with_a_warning(desk):
    study = evolving(
        desk,
        "write('train.py', 'print(\"val_bpb: 0.95\")')",
        files={"train.py": 'print("val_bpb: 0.99")'},
        evolve={"editable": ["train.py"]},
        metrics={"val_bpb": "min"},
        evaluator={"command": ["python3", "train.py"], "patterns": {"val_bpb": r"val_bpb: (\S+)"}},
    )
    done = desk.call("run", desk.study(**study), "--json")
    assert done.json["best"]["metrics"] == {"val_bpb": 0.95} and "can print its own score" in done.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"evolve": {"editable": ["knob.txt"]}}, 'did you mean "knobs.txt"'),
        (
            {"evolve": {"editable": ["knobs.txt"], "hidden": ["check/**"]}},
            'no committed file matches "check/**"',
        ),
        ({"evolve": {"editable": ["knobs.txt"], "repo": "nowhere"}}, "is not a folder"),
        ({"evolve": {"editable": ["knobs.txt"], "disjoint": ["a.jsonl", "b.jsonl"]}}, "line 2 of b.jsonl is"),
        (
            {"proposer": {"kind": "command", "command": ["x"], "isolation": "bubblewrap", "mounts": "/tmp"}},
            "mount less",
        ),
        ({"proposer": None}, "needs [proposer]"),
        ({"proposer": {"kind": "command", "command": ["x"], "files": ["checks"]}}, "hidden keeps from it"),
        ({"options": {"grid": {"x": [1]}}}, "cannot be used with [options]"),
        ({"evaluator": {"kind": "manual"}}, "runs a program"),
    ],
)
def test_a_wrong_study_is_refused(desk, change, message):
    cases = {
        "a.jsonl": '{"id": 1, "q": "same"}\n',
        "b.jsonl": '{"id": 1, "q": "other"}\n{"q":"same", "id": 2}\n',
    }
    assert message in desk.call("run", desk.study(**evolving(desk, "", files=cases) | change), code=2).err
    assert not (desk.folder / ".trialfleet").exists()


@pytest.mark.parametrize(
    ("crash", "cause"),
    [
        ("sys.exit('Error: not logged in')", "not logged in"),
        ("save(crash=time.time())", "the candidate is broken"),
    ],
)
def test_a_run_whose_proposals_all_crash_pauses_with_the_cause_and_gets_its_rounds_again(desk, crash, cause):
    agent = f"save(value=2) if os.path.exists({str(desk.folder / 'fixed')!r}) else {crash}"
    study = evolving(desk, agent, "process", design={"rounds": 2})
    reason = desk.run(code=3, **study)["reason"]
    assert "every proposal has crashed (2 in a row)" in reason and cause in reason
    (desk.folder / "fixed").touch()
    assert "awaits review" in desk.run(code=3, **study)["reason"]
    assert [line["decision"] for line in candidates(desk, "small")] == ["crash", "crash", "review", "reject"]
    desk.call("verify", "small", "--recompute")


def test_check_names_a_forecaster_only_if_one_chooses_among_proposals(desk):
    study = evolving(desk, "")
    assert "forecaster" not in desk.call("check", desk.study(**study)).out
    study["design"]["proposals"] = 3
    assert "forecaster: random" in desk.call("check", desk.study(**study)).out
