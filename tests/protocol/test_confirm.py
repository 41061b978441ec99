from statistics import mean

import pytest
from scipy import stats

from support.playing import noise, ok, planned, play
from trialfleet_core.designs.registry import design_of

GRID = {"grid": {"x": list(range(20))}, "baseline": {"x": -1}}
DESIGN = {"sample": 20, "rounds": 0, "confirm": {"top": 3, "repeats": 5}}


def bests(runs, evaluate, **tables):
    study = planned(**{"options": GRID, "design": DESIGN, **tables})
    plans = [study.plan.model_copy(update={"seed": seed}) for seed in range(runs)]
    return [play(plan, study.blobs, evaluate=evaluate).findings["best"] for plan in plans]


def test_a_winner_no_better_than_the_baseline_is_seldom_called_better_and_is_not_inflated():
    found = bests(600, lambda task: ok(95 + 10 * noise(task)))
    assert sum(best["versus_baseline"]["better"] for best in found) <= stats.binom.ppf(0.99, 600, 0.05)
    covered = sum(best["interval"][0] <= 95 <= best["interval"][1] for best in found)
    assert stats.binomtest(covered, 600, 0.9).pvalue > 0.01
    assert mean(best["metrics"]["score"] for best in found) == pytest.approx(95, abs=0.6)
    assert mean(best["search_metrics"]["score"] for best in found) > 97


def test_the_gain_is_positive_when_the_winner_is_better_whatever_the_goal():
    def evaluate(task):
        return ok(50 + noise(task) if task.args["params"]["x"] < 0 else 20 + noise(task))

    [best] = bests(1, evaluate, metrics={"score": "min"})
    versus = best["versus_baseline"]
    assert versus["better"] and versus["interval"][0] < 30 < versus["interval"][1] + 2 and versus["gain"] > 25


def test_the_final_measurements_are_fresh_interleaved_and_follow_the_choice():
    study = planned(options=GRID, design=DESIGN)
    run = play(study.plan, study.blobs, evaluate=lambda task: ok(noise(task)))
    assert [entry.phase for entry in run.entries][-5:] == [
        "finalists",
        "confirm",
        "choose",
        "confirm",
        "verdict",
    ]
    tasks, best = run.of("evaluate"), run.findings["best"]
    assert (
        len({task.args["seed"] for task in tasks})
        == len(tasks)
        == 20 + 15 + 10
        == design_of(study.plan).evaluations
    )
    final = tasks[-10:]
    assert all(
        {t.args["params"]["x"] for t in final[i : i + 2]} == {-1, best["params"]["x"]}
        for i in range(0, 10, 2)
    )
    own = [noise(task) for task in final if task.args["params"] == best["params"]]
    assert (best["n"], best["confirmed"], best["metrics"]["score"]) == (5, True, pytest.approx(mean(own)))


def test_a_winner_that_fails_afresh_is_not_confirmed_and_beats_nothing():
    def evaluate(task):
        failing = task.label[:3] == ["confirm", "final", 0] and task.args["params"]["x"] >= 0
        return (
            {"status": "failed", "metrics": {}} if failing else ok(task.args["params"]["x"] + noise(task) / 9)
        )

    [best] = bests(1, evaluate)
    assert (best["confirmed"], best["n"], best["versus_baseline"]["better"]) == (False, 4, False)


def test_a_baseline_alone_asks_for_confirmation_and_may_itself_win():
    options = {"grid": {"x": list(range(20))}, "baseline": {"x": 19}}
    [best] = bests(
        1, lambda task: ok(task.args["params"]["x"]), options=options, design={"sample": 20, "rounds": 0}
    )
    assert best["confirmed"] and (best["versus_baseline"]["gain"], best["versus_baseline"]["better"]) == (
        0,
        False,
    )


def test_a_new_winner_is_never_set_against_old_measurements_of_the_baseline():
    study = planned(options=GRID, design=DESIGN)
    runs = [
        play(study.plan, study.blobs, evaluate=lambda t, s=s: ok(s * t.args["params"]["x"])) for s in (1, -1)
    ]
    assert not set.intersection(*({task.key for task in run.of("evaluate")[20:]} for run in runs))
