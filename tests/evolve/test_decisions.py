import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.playing import noise, ok, planned, play
from support.repos import evolving
from trialfleet_core.designs.evolve.decisions import Decision, looks, retest, screen
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.trees import matches
from trialfleet_core.study.spec import Metric

METRICS = [Metric(name="score", goal="min"), Metric(name="size", goal="min", at_most=5)]


def outcomes(*scores, size=1):
    return [Outcome("ok", {"score": score, "size": size}) for score in scores]


def test_a_first_measurement_is_never_enough_to_keep():
    assert screen(outcomes(1)[0], outcomes(9), METRICS) is None
    assert screen(outcomes(9)[0], outcomes(9), METRICS).decision is Decision.REJECT
    assert screen(Outcome("timeout"), outcomes(9), METRICS).decision is Decision.CRASH


@pytest.mark.parametrize(
    ("ours", "theirs", "confined", "decision"),
    [
        (outcomes(1, 1, 1), outcomes(2, 2, 2), True, "keep"),
        (outcomes(1, 1, 1), outcomes(2, 2, 2), False, "review"),
        (outcomes(1, 1, 1, size=6), outcomes(2, 2, 2), True, "review"),
        (outcomes(1, 1, 1, size=6), outcomes(2, 2, 2, size=7), True, "keep"),
        (outcomes(1, 1, 1, size=8), outcomes(2, 2, 2, size=7), True, "review"),
        (outcomes(2, 2, 2), outcomes(2, 2, 2), True, "reject"),
        (outcomes(1, 3, 1), outcomes(3, 1, 2), True, None),
        (outcomes(*[1, 3, 1] * 2), outcomes(*[3, 1, 2] * 2), True, "reject"),
        ([*outcomes(1, 1), Outcome("failed")], outcomes(2, 2, 2), True, "crash"),
        (outcomes(1, 1, 1), [Outcome("failed")] * 3, True, None),
    ],
)
def test_a_retest_keeps_only_a_gain_beyond_noise(ours, theirs, confined, decision):
    ruling = retest(ours, theirs, METRICS, 6, confined)
    assert (ruling and ruling.decision) == decision


@given(st.integers(2, 1000))
def test_looks_grow_up_to_the_bound(bound):
    assert looks(bound) == sorted(set(looks(bound))) and looks(bound)[-1] == bound and looks(bound)[0] >= 2


@pytest.mark.parametrize(
    ("pattern", "named", "others"),
    [
        ("*.py", ["a.py"], ["src/a.py", "a.pyc"]),
        ("**/*.py", ["a.py", "src/deep/a.py"], ["a.txt"]),
        ("./checks/", ["checks/a", "checks/b/c"], ["checks2/a", "src/checks/a"]),
        ("a[1].txt", ["a[1].txt"], ["a1.txt"]),
    ],
)
def test_patterns_name_paths_and_folders(pattern, named, others):
    assert [name for name in named + others if matches(name, [pattern])] == named


def played(desk, evaluate, **design):
    """Each proposal is another tree, whose one file's digest is the proposal's seed."""
    study = planned(desk.folder, **evolving(desk, "", design=design))

    def propose(task):
        file = {"digest": str(task.args["seed"]), "executable": False}
        return {"hypothesis": str(task.args["seed"]), "changes": {"knobs.txt": file}}

    run = play(study.plan, study.blobs, propose=propose, evaluate=evaluate)
    return run, [extra["decision"] for output in run.outputs("decide") for extra in output["decisions"]]


def worth(task):
    return int(task.args.get("changes", {}).get("knobs.txt", {"digest": 0})["digest"])


@pytest.mark.parametrize("batch", [1, 4])
def test_at_most_one_in_twenty_changes_that_do_nothing_is_kept(desk, batch):
    run, decisions = played(
        desk, lambda task: ok(noise(task)), rounds=200 // batch, batch=batch, replicates=5
    )
    assert len(decisions) == 1000 and len(run.outputs("retest")) > 200
    assert decisions.count("keep") <= 25
    assert len({task.args["seed"] for task in run.of("evaluate")}) == len(run.of("evaluate"))


def test_a_gain_of_two_standard_deviations_is_nearly_always_kept(desk):
    _, decisions = played(desk, lambda task: ok(2 * bool(worth(task)) + noise(task)), replicates=100)
    assert decisions.count("keep") >= 80


def test_each_arm_has_its_own_lineage_and_the_placebo_a_shuffled_history(desk):
    arms = ["memory", "placebo", "neutral"]
    run, _ = played(desk, lambda task: ok(worth(task)), rounds=4, batch=3, arms=arms, replicates=5)
    last = {task.arm: task for task in run.of("propose") if task.label[1:3] == [0, 4]}
    true, placebo, neutral = (run.load(last[arm].args["briefing"])["history"] for arm in arms)
    assert neutral == [] and [one["hypothesis"] for one in placebo] == [one["hypothesis"] for one in true]
    assert all(one["metrics"]["score"] == int(one["hypothesis"]) for one in true) and placebo != true
    said = [sorted(json.dumps({**one, "hypothesis": ""}) for one in history) for history in (true, placebo)]
    assert said[0] == said[1]
    assert run.findings["verdict"]["result"] == "inconclusive"
    assert run.findings["best"]["metrics"]["score"] == max(map(worth, run.of("evaluate")))
