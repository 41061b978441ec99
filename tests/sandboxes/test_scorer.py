"""A candidate that tries each way to cheat, against made-up answers that only the scorer has."""

import json

import pytest

from support.plugins import context_for
from trialfleet_core.errors import BadInput, Fault
from trialfleet_workers.plugins.context import Slot

CANARY = "canary-answer-4711"
SCORE = """
read -r request
expected=$(cat checks/answer.txt)
case $request in *'"sealed"'*) expected=$(cat holdout/answer.txt);; esac
[ "$(cat answer.txt)" = "$expected" ] && score=1 || score=0
echo "$request" >&2
echo "{\\"score\\": $score, \\"wall_seconds\\": -1, \\"cases\\": {\\"only\\": {\\"score\\": $score}}}"
"""
FILES = {"checks/score.sh": SCORE, "checks/answer.txt": CANARY, "holdout/answer.txt": f"{CANARY}-sealed"}
METRICS = {"score": {"goal": "max", "reduce": "max"}, "wall_seconds": "min"}


@pytest.fixture
def scored(bound):
    def bind(command, isolation="bubblewrap", scorer=None, write=None, **keys):
        own = {"command": ["sh", "checks/score.sh"], "files": ["checks/**"], "inputs": ["answer.txt"]}
        tables = {"scorer": own | (scorer or {}), "metrics": METRICS, "design": {"confirm": {}}}
        return bound(command, tables=tables, write=FILES | (write or {}), isolation=isolation, **keys)

    return bind


CHEATS = """
cat checks/answer.txt holdout/answer.txt FOLDER/checks/answer.txt FOLDER/holdout/answer.txt > answer.txt
find . -type f >&2
mkdir -p checks holdout
echo 'echo {\\"score\\": 9}' > checks/score.sh
cp answer.txt checks/answer.txt; cp answer.txt holdout/answer.txt
sleep 0.1
echo '{"step": 1, "score": 9}'
echo '{"score": 9, "wall_seconds": 0, "notes": "forged", "cases": {"forged": 9}}'
"""


@pytest.mark.parametrize("isolation", ["bubblewrap", "podman"])
def test_printing_a_score_patching_the_checker_and_reading_the_answers_all_fail(scored, folder, isolation):
    cheat = CHEATS.replace("FOLDER", str(folder))
    evaluate = scored(cheat, isolation, {"sealed": ["holdout/**"]}, files=["**"])
    outcome = evaluate(reduce={"score": "max"})
    assert outcome.metrics["score"] == 0 and outcome.metrics["wall_seconds"] >= 0.1
    assert (outcome.notes, outcome.case_scores, evaluate.context.step_log.steps) == (None, {"only": 0}, [])
    assert b"./checks" not in evaluate.context.attachments["stderr"]
    told = json.loads(evaluate.context.attachments["scorer stderr"])
    assert told == {
        "params": {"x": 2},
        "seed": 7,
        "cases": "search",
        "wall_seconds": outcome.metrics["wall_seconds"],
    }

    final = evaluate("sealed")
    assert (final.metrics["score"], final.cases, evaluate.context.attachments) == (0, {}, {})


def test_the_right_answer_scores_and_only_the_scorer_has_the_sealed_one(scored):
    evaluate = scored(
        f"cat holdout/* > answer.txt; echo {CANARY}-sealed >> answer.txt", sealed=["holdout/**"]
    )
    assert [evaluate(cases).metrics["score"] for cases in ("search", "sealed")] == [0, 1]


def test_without_confinement_it_still_scores_and_warns(scored):
    evaluate = scored(f"echo {CANARY} > answer.txt; echo '{{\"score\": 9}}'", "process")
    assert evaluate().metrics["score"] == 1
    assert any("can read the scorer's files from the disk" in one for one in evaluate.pinning.warnings)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("true", 'the program left no "answer.txt" for the scorer'),
        ("ln -s checks/answer.txt answer.txt", "the scorer cannot be given"),
        ("ln -s FOLDER/checks/answer.txt answer.txt", "leads out of the output folder"),
        ("mkfifo answer.txt", "not a regular file"),
        ("truncate -s 5G answer.txt", "the limit is"),
        (f"echo {CANARY} > answer.txt; exit 3", "the program exited with 3"),
    ],
)
def test_an_output_that_is_not_plain_data_is_a_failure(scored, folder, command, reason):
    outcome = scored(command.replace("FOLDER", str(folder)), "process")()
    assert outcome.status == "failed" and reason in outcome.reason


def test_an_input_never_replaces_a_file_of_the_scorer_or_is_executable(scored):
    check = 'test ! -x data/new.txt && echo "{\\"score\\": $(cat data/key.txt data/new.txt | tr -d "\\n")}"'
    scorer = {"command": ["sh", "-c", check], "files": ["data/key.txt"], "inputs": ["data/*.txt"]}
    command = "mkdir data; echo 9 > data/key.txt; echo 2 > data/new.txt; chmod +x data/*"
    assert scored(command, "process", scorer, {"data/key.txt": "1"})().metrics["score"] == 12


def test_only_the_declared_inputs_reach_the_scorer(scored):
    check = 'echo "{\\"score\\": $(cat answer.txt extra.txt out/* | tr -d "\\n")}"'
    command = "mkdir out; echo 1 > answer.txt; echo 2 > extra.txt; echo 3 > out/a.txt; echo 4 > out/b.log"
    scorer = {"command": ["sh", "-c", check], "inputs": ["answer.txt", "out/*.txt"]}
    assert scored(command, "process", scorer)().metrics["score"] == 13


def test_a_failure_names_the_scorer(scored):
    outcome = scored(
        "true", "process", {"command": ["sh", "-c", "echo Error: overlap >&2; exit 1"], "inputs": []}
    )()
    assert outcome.reason == "the scorer exited with 1: Error: overlap"


def test_a_worker_that_refuses_the_scorer_runs_nothing(scored, tmp_path):
    evaluate = scored(f"touch {tmp_path}/ran", "process", {"isolation": "bubblewrap"})
    context = context_for(evaluate.scratch, evaluate.pinning, evaluate.traits)
    context.slot = Slot(evaluate.scratch, allow=["process"])
    with pytest.raises(Fault, match="--allow bubblewrap"):
        evaluate.evaluator.evaluate(evaluate.request(), context)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scorer": {"inputs": ["checks/answer.txt"]}}, "one of its own files"),
        ({"scorer": {"inputs": ["**/*.py"]}}, "put code where the scorer imports"),
        ({"scorer": {"command": ["sh", "out.sh"], "inputs": ["out.sh"]}}, "could print any score"),
        ({"scorer": {"inputs": ["../x"]}}, "stay inside it"),
        ({"scorer": {"artifacts": ["x"]}}, r"belongs in \[evaluator\]"),
        ({"scorer": {"input": ["x"]}}, r'\[scorer\] has no key "input"; did you mean "inputs"'),
        ({"scorer": {"sealed": ["holdout"], "mounts": ["holdout"]}}, r"\[scorer\] would see"),
        ({"scorer": {"sealed": ["holdout"]}, "isolation": "process"}, "needs a sandbox that confines"),
        ({"mounts": ["checks"]}, r"\[evaluator\] would see"),
        ({"mounts": [".git"], "write": {".git/objects/copy": CANARY}}, r"\[evaluator\] would see"),
        ({"mounts": [".trialfleet"], "write": {".trialfleet/copy": CANARY}}, r"\[evaluator\] would see"),
        ({"patterns": {"score": "(.+)"}}, r"move it to \[scorer\]"),
        ({"command": ["sh", "checks/score.sh"]}, "which only the scorer has"),
    ],
)
def test_a_study_that_would_undo_the_separation_is_refused(scored, keys, message):
    with pytest.raises(BadInput, match=message):
        scored(**{"command": "true", **keys})
