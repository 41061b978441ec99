import csv
import io
from hashlib import sha256

import polars
import pytest
import rfc8785


def test_the_summary_and_export_follow_the_contract(desk):
    summary = desk.run(forecaster={"kind": "gp"}, design={"replicates": 8, "sample": 8, "rounds": 3})
    assert (summary["state"], summary["reason"], summary["evaluations"]) == ("finished", None, 8 * 26)
    assert summary["best"]["params"] == {"x": 3, "y": 2} and summary["best"]["confirmed"] is False
    verdict = summary["verdict"]
    assert (verdict["result"], verdict["exploratory"]) == ("helps", False)
    assert [row["against"] for row in verdict["comparisons"]] == ["placebo", "neutral"]
    assert all(0 < row["interval"][0] < row["effect"] < row["interval"][1] for row in verdict["comparisons"])
    lines = desk.export(summary["run"])
    assert len(lines) == summary["evaluations"]
    assert set(lines[0]) == {"phase", "replicate", "round", "arm", "option", "params", "status", "metrics"}
    assert all((line["arm"] is None) == (line["round"] == 0) for line in lines)
    assert desk.call("status", summary["run"], "--json").json == summary
    words = desk.call("run", "study.toml")
    assert "already finished" in words.err and "x = 3, y = 2" in words.out and "Verdict: helps" in words.out


def test_exported_receipts_can_be_checked_by_the_documented_formula(desk):
    summary, previous = desk.run(), None
    for seq, receipt in enumerate(desk.export(summary["run"], "--receipts")):
        claimed = receipt.pop("hash")
        assert set(receipt) == {
            "seq",
            "prev",
            "phase",
            "replicate",
            "round",
            "input",
            "output",
            "epoch",
            "at",
        }
        assert (receipt["seq"], receipt["prev"]) == (seq, previous)
        assert claimed == sha256(b"trialfleet.receipt.v1\0" + rfc8785.dumps(receipt)).hexdigest()
        previous = claimed
    assert previous == summary["head"]


def test_hostile_names_stay_text_in_commands_terminal_and_tables(desk):
    names = ["=1+1", "$(touch pwned)", "<script>", "[bold]\x1b[2J"]
    evaluator = desk.program('print(json.dumps({"score": len(x), "notes": sys.argv[2]}))')
    evaluator["command"].append("{x}")
    options = {"grid": {"x": names, "y": [1], "status": ["a"]}}
    run = desk.run(options=options, evaluator=evaluator, design={"rounds": 0})["run"]
    assert sorted(line["notes"] for line in desk.export(run)) == sorted(names)
    for command in (("logs", run), ("check", "study.toml")):
        shown = desk.call(*command).out
        assert "\x1b" not in shown and "[bold]\\x1b[2J" in shown
    rows = list(csv.DictReader(io.StringIO(desk.call("export", run).out.lstrip("\ufeff"))))
    assert "'=1+1" in {row["x"] for row in rows}
    assert (rows[0]["status"], rows[0]["params.status"]) == ("ok", "a")
    desk.call("export", run, "-o", "out.parquet")
    assert sorted(polars.read_parquet(desk.folder / "out.parquet")["x"]) == sorted(names)


def test_a_files_form_does_not_change_the_result(desk):
    def digest(text):
        (desk.folder / "t.csv").write_bytes(text.encode())
        table = {"options": {"file": "t.csv"}, "evaluator": {"kind": "table", "file": "t.csv"}}
        return desk.run(name=f"n{len(text)}", forecaster={"kind": "gp"}, **table)["result_digest"]

    rows = [(f"{x / 2}", y, f"{x * 1.25 - len(y)}") for x in range(6) for y in ("a", "bb", "007")]
    clean = "\n".join(["Dose,kind,score", *(",".join(row) for row in rows)])
    saved = "\r\n".join(";".join(row).replace(".", ",") for row in reversed(rows))
    assert digest(clean) == digest(f"\ufeffMy results\r\n\r\n DOSE ;Kind;Score\r\n{saved}\r\n;;\r\n")


def test_bad_outcomes_are_recorded_as_such_and_the_run_carries_on(desk):
    ending = """
        print("progress 50%", json.dumps({"score": 1000}), sep="\\n", flush=True)
        if x == 0: print('{"score": NaN}')
        elif x == 1: sys.exit("no good")
        elif x == 2: time.sleep(600)
        else: print(json.dumps({"score": x}), end="\\n\\n")
    """
    study = {
        "options": {"grid": {"x": list(range(6)), "y": [0]}},
        "evaluator": desk.program(ending, timeout=4),
    }
    summary = desk.run(
        **study, forecaster={"kind": "gp"}, design={"sample": 5, "rounds": 1, "arms": ["memory"]}
    )
    lines = sorted(desk.export(summary["run"]), key=lambda line: line["params"]["x"])
    assert [line["status"] for line in lines] == ["failed", "failed", "timeout", "ok", "ok", "ok"]
    assert [line["metrics"] for line in lines[:4]] == [{}, {}, {}, {"score": 3}]
    logs = desk.call("logs", summary["run"], "--failed").out
    assert "stderr | no good" in logs and "not a finite number" in logs and ": ok" not in logs


def test_a_passing_outage_is_retried_and_never_a_score(desk):
    ending = """
        if not os.path.exists(marker := f"{folder}/seen-{request['seed']}"):
            open(marker, "w"); sys.exit(75)
        print(json.dumps({"score": x}))
    """
    summary = desk.run("--lease-seconds", 1, evaluator=desk.program(ending), design={"rounds": 0})
    assert [line["status"] for line in desk.export(summary["run"])] == ["ok"] * 4 and len(desk.starts()) == 8


def test_an_outage_that_lasts_pauses_the_run_and_keeps_finished_siblings(desk):
    evaluator = desk.program("""
        if x == 0 and not os.path.exists(folder + "/mended"): sys.exit(75)
        print(json.dumps({"score": x}))
    """)
    study = {"options": {"grid": {"x": [0, 1, 2, 3], "y": [0]}}, "evaluator": evaluator}
    paused = desk.run("--lease-seconds", 1, code=3, **study)
    assert "no result in 5 attempts" in paused["reason"] and paused["evaluations"] == 3
    assert paused["best"]["params"]["x"] == 3 and len(desk.starts()) == 3 + 5
    desk.write("mended", "")
    assert (
        "is finished: 4 evaluations" in desk.call("resume", "small").out and len(desk.starts()) == 3 + 5 + 1
    )


def test_a_command_that_cannot_start_pauses_the_run_with_its_error(desk):
    paused = desk.run(code=3, evaluator={"kind": "command", "command": ["no-such-program"]})
    assert "no-such-program" in paused["reason"] and (paused["evaluations"], paused["best"]) == (0, None)


def test_a_sample_in_which_nothing_succeeds_pauses_and_is_measured_again_when_mended(desk):
    evaluator = desk.program("""
        if not os.path.exists(folder + "/mended"): sys.exit("ImportError: no torch")
        print(json.dumps({"score": x + request["seed"] % 10}))
    """)
    study = {"evaluator": evaluator, "design": {"rounds": 1}}
    for starts in (4, 8):
        paused = desk.run(code=3, **study)
        assert "nothing succeeded" in paused["reason"] and "no torch" in paused["reason"]
        assert (paused["evaluations"], len(desk.starts())) == (4, starts)
    desk.write("mended", "")
    mended = desk.run(**study)
    assert mended["result_digest"] == desk.run(name="clean", **study)["result_digest"]
    assert len(desk.export(mended["run"])) == mended["evaluations"] == 10
    desk.call("verify", mended["run"])


def test_sealed_files_serve_only_the_final_measurements(desk):
    desk.write("holdout/cases.txt", "100")
    script = """
        import json, os, sys
        request = json.load(sys.stdin)
        sealed = os.path.exists("holdout/cases.txt")
        assert sealed == (request["cases"] == "sealed")
        print("secret case" * sealed)
        print(json.dumps({"score": request["params"]["x"] + 100 * sealed}))
    """
    desk.write("sealed.py", script)
    evaluator = {"kind": "command", "command": ["python3", "sealed.py"], "files": ["sealed.py", "holdout"]}
    study = {
        "options": {"grid": {"x": [1, 2, 3, 4]}, "baseline": {"x": 1}},
        "evaluator": {**evaluator, "sealed": ["holdout/**"], "isolation": "bubblewrap"},
        "design": {"rounds": 0, "confirm": {"top": 2, "repeats": 2}},
    }
    words = " ".join(desk.call("run", desk.study(**study)).out.split())
    assert "On the search cases: score = 4. On the sealed cases: score = 104." in words
    assert "It beats the baseline (score = 101): gain in score 3" in words
    assert "secret case" not in desk.call("logs", "small").out
    desk.call("verify", "small")


def first_picks(desk, run, arm):
    return [
        line["metrics"]["score"] for line in desk.export(run) if line["arm"] == arm and line["round"] == 1
    ]


@pytest.mark.parametrize("source", ["file", "runs"])
def test_memory_is_true_evidence_for_one_arm_and_shuffled_for_the_placebo(desk, source):
    earlier = desk.run(name="earlier", design={"sample": 48, "rounds": 0})["run"]
    memory = {"file": "table.csv"} if source == "file" else {"runs": [earlier]}
    design = {"sample": 1, "rounds": 1, "replicates": 6}
    summary = desk.run(memory=memory, forecaster={"kind": "gp"}, design=design)
    assert min(first_picks(desk, summary["run"], "memory")) > -3 and summary["verdict"]["result"] == "helps"


def test_further_arms_meet_on_equal_terms(desk):
    arms = {"gp": {"forecaster": {"kind": "gp"}}, "blind": {"evidence": "none"}}
    study = desk.study(arms=arms, design={"arms": ["memory"], "replicates": 8, "sample": 8})
    out = desk.call("run", study).out
    assert out.index("\n  gp ") < out.index("\n  memory ") and "Holm" in out
    arms = [line["arm"] for line in desk.export("small") if line["arm"]]
    assert {arm: arms.count(arm) for arm in arms} == {"memory": 32, "gp": 32, "blind": 32}


def test_the_pareto_set_is_in_the_summary_and_marked_in_the_export(desk):
    desk.write("table.csv", "x,y,score,cost\n1,1,1,1\n2,1,3,2\n3,1,2,3\n4,1,5,9\n")
    metrics = {"score": "max", "cost": {"goal": "min", "at_most": 5}}
    out = desk.call("run", desk.study(options={"file": "table.csv"}, metrics=metrics)).out
    assert "Pareto set: 2 options" in out and "Best option: score = 3, cost = 2" in out
    assert sorted(line["params"]["x"] for line in desk.export("small") if line["pareto"]) == [1, 2]


def test_guidance_helps_on_measured_reactions_and_random_does_not(desk, shared):
    table = shared / "tables/direct_arylation.csv"
    study = {
        "options": {"file": table},
        "metrics": {"yield": "max"},
        "evaluator": {"kind": "table", "file": table},
    }
    study["design"] = {"sample": 10, "batch": 5, "rounds": 8, "replicates": 6}
    guided = desk.run(**study, forecaster={"kind": "gp"})
    memory = guided["verdict"]["arms"][0]
    assert (guided["verdict"]["result"], guided["evaluations"]) == ("helps", 780)
    assert memory["arm"] == "memory" and memory["best"] >= 97
    assert desk.run(**study, name="unguided")["verdict"]["result"] != "helps"


def test_one_plug_ins_secret_is_masked_in_the_output_of_another(desk):
    desk.env["DATA_TOKEN"] = "token-123456"
    forecaster = {"kind": "command", "command": ["sh", "-c", "echo $DATA_TOKEN >&2; exit 1"]}
    desk.run("--lease-seconds", 1, code=3, forecaster=forecaster, evaluator=desk.program(env=["DATA_TOKEN"]))
    logs = desk.call("logs", "small").out
    assert "stderr | ************" in logs and "token-123456" not in logs


def test_a_baseline_that_breaks_a_limit_is_not_advised(desk):
    desk.write("table.csv", "x,score,cost\n1,1,1\n2,2,2\n3,3,3\n9,9,9\n")
    metrics = {"score": "max", "cost": {"goal": "min", "at_most": 5}}
    out = desk.call(
        "run", desk.study(options={"file": "table.csv", "baseline": {"x": 9}}, metrics=metrics)
    ).out
    assert "But the baseline breaks a limit." in " ".join(out.split()) and "advice" not in out
