"""What proposers are told, the first stage, and a deterministic evaluator. No program runs here."""

import json
import random

import pytest

from support.playing import ok, planned, play
from support.repos import evolving
from trialfleet_core.designs.evolve.feedback import MAX_HISTORY_DETAIL, first_stage
from trialfleet_core.protocol.cases import Case
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.proposers.blocks import outside_blocks
from trialfleet_workers.proposers.interface import ProposeRequest
from trialfleet_workers.proposers.prompt_data import fitted_details
from trialfleet_workers.sandboxes.workspace import File

LONG = "".join(f"line {number:4}\n" for number in range(1800))


def worth(task):
    return int(task.args.get("changes", {}).get("knobs.txt", {"digest": 0})["digest"])


def propose(task):
    seed = str(task.args["seed"])
    changes = {"knobs.txt": {"digest": seed, "executable": False}}
    return {"hypothesis": seed, "excerpt": f"+{seed}", "changes": changes}


def evaluate(task):
    cases = {"same": {"score": 0, "notes": "never right"}, "moves": {"score": worth(task)}}
    return ok(worth(task)) | {"notes": f"{worth(task)}: {LONG}", "cases": cases}


def played(desk, protocol=None, **design):
    study = planned(desk.folder, **evolving(desk, "", design=design))
    plan = study.plan.model_copy(update={"protocol": protocol or study.plan.protocol})
    run = play(plan, study.blobs, propose=propose, evaluate=evaluate)
    return run, {(task.arm, task.label[2]): run.load(task.args["briefing"]) for task in run.of("propose")}


def test_the_first_proposer_has_the_starting_trees_notes_whole_and_later_ones_have_diffs(desk):
    _, told = played(desk, rounds=2, notes=True)
    assert told["memory", 1]["notes"] == f"0: {LONG}"
    assert told["memory", 1]["cases"] == {"same": {"score": 0, "notes": "never right"}, "moves": {"score": 0}}
    [entry] = told["memory", 2]["history"]
    assert entry["diff"] == f"+{entry['hypothesis']}" and entry["notes"].endswith(LONG)
    assert entry["cases"] == {"moves": {"score": int(entry["hypothesis"]), "before": 0}}


def test_without_the_key_notes_only_scores_are_shown(desk):
    _, told = played(desk, rounds=2)
    assert told["memory", 2]["cases"]["same"] == {"score": 0}
    assert "never right" not in (text := json.dumps([*told.values()])) and "line " not in text


def test_the_placebo_has_true_diffs_with_other_outcomes_and_the_neutral_arm_nothing(desk):
    _, told = played(desk, rounds=6, batch=2, notes=True, arms=["memory", "placebo", "neutral"])
    assert set(told["neutral", 6]) == {"history", "best"}
    shown = [one for one in told["placebo", 6]["history"] if "diff" in one]
    assert all(one["diff"] == f"+{one['hypothesis']}" for one in shown)
    assert any(one["cases"]["moves"]["score"] != int(one["hypothesis"]) for one in shown)
    placebo = [told["placebo", round] for round in range(2, 7)]
    assert any(one["cases"]["moves"]["score"] != one["best"]["score"] for one in placebo)


def test_old_experiments_say_that_their_details_are_left_out(desk):
    _, told = played(desk, rounds=3, batch=8, notes=True, retests=0)
    history = told["memory", 3]["history"]
    assert (
        len(history) == 16 and history[0]["left_out"] == ["diff", "notes", "cases"] and "diff" in history[-1]
    )
    assert len(json.dumps(history)) < 1.3 * MAX_HISTORY_DETAIL


def test_a_run_of_the_released_protocol_is_told_nothing_new(desk):
    _, told = played(desk, protocol=2, rounds=2, notes=True)
    assert set(told["memory", 2]) == {"history", "best"}
    assert set(told["memory", 2]["history"][0]) == {
        "hypothesis",
        "status",
        "metrics",
        "decision",
        "why",
        "notes",
    }


def test_a_deterministic_evaluator_measures_each_candidate_once_and_keeps_every_record(desk):
    run, _ = played(desk, rounds=8, batch=2, retests=0)
    assert not run.of("retest") and sum(task.phase == "evaluate" for task in run.of("evaluate")) == 1 + 16
    assert run.findings["best"]["metrics"]["score"] == max(map(worth, run.of("evaluate")))


def test_a_first_stage_has_the_parents_worst_cases_and_some_others(desk):
    plan = planned(desk.folder, **evolving(desk, "", design={"first_stage": 4})).plan
    parent = Outcome("ok", cases={f"c{n}": Case(n) for n in range(30)} | {"unscored": Case(None)})
    stages = [first_stage(plan, [parent], seed)["cases"] for seed in range(20)]
    assert all(
        len(one) == 4 and one.items() >= {("c0", 0), ("c1", 1)} and None not in one.values() for one in stages
    )
    assert len({name for one in stages for name in one}) > 15
    assert first_stage(plan, [Outcome("ok", cases={"a": Case(1)})], 1) == {}


def test_details_always_fit_the_room_and_the_worst_case_stays_longest():
    rng = random.Random(1)
    for _ in range(40):
        cases = {
            f"c{n}": {"score": n, "notes": "x" * rng.randrange(3000)} for n in range(rng.randrange(1, 40))
        }
        request = ProposeRequest({}, {}, (), (), {}, (), 0, details={"notes": LONG, "cases": cases})
        room = rng.randrange(20_000)
        fitted = fitted_details(request, room, lambda value: len(json.dumps(value)))
        assert not fitted or len(json.dumps(fitted)) <= room
        if room > 2000:
            assert "c0" in fitted["cases"] and "characters left out" in fitted["notes"]
            assert len(fitted["cases"]) + fitted.get("cases_left_out", 0) == len(cases)


MARKED = "import a\n# EVOLVE-BLOCK-START\nx = 1\n# EVOLVE-BLOCK-END\ncheck(x)\n"


@pytest.mark.parametrize(
    ("after", "allowed"),
    [
        (MARKED.replace("x = 1", "import b\nx = 2"), True),
        ("\ufeff" + MARKED.replace("\n", " \r\n\r\n").replace("1", "2"), True),
        (MARKED.replace("check(x)", "pass"), False),
        (MARKED + "# EVOLVE-BLOCK-START\ncheck = id\n# EVOLVE-BLOCK-END\n", False),
        (MARKED.replace("# EVOLVE-BLOCK-END\n", ""), False),
        (MARKED.replace("# EVOLVE-BLOCK-END\ncheck(x)", "check(x)\n# EVOLVE-BLOCK-END"), False),
        ("x = 2\n", False),
        (None, False),
    ],
)
def test_only_the_lines_between_markers_may_change(after, allowed):
    ruling = outside_blocks(
        {"p.py": File(MARKED.encode())}, {"p.py": after and File(after.encode())}, ["p.py"]
    )
    assert (ruling is None) == allowed
