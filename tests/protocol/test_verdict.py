import os

import pytest
from scipy import stats

from support.playing import noise, ok, planned, play
from trialfleet_core.designs.interface import Searched
from trialfleet_core.designs.registry import design_of
from trialfleet_core.designs.rounds.verdict import replicate_scores
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Metric

ARMS = ("memory", "placebo", "neutral")


def judge(plan, picks, exploratory):
    return design_of(plan).verdict(picks, Searched(picks, exploratory))


def pick(replicate, arm, score, round=1, **others):
    outcome = Outcome("failed") if score == "failed" else Outcome("ok", {"score": score, **others})
    return Evaluation(
        "evaluate", replicate, round, arm, Option.of({"x": 1}), "key", None if score is None else outcome
    )


def verdict(scores, replicates=5, arms=ARMS, **tables):
    picks = [pick(r, arm, score) for r in range(replicates) for arm, score in zip(arms, scores, strict=True)]
    return judge(planned(design={"arms": list(arms)}, **tables).plan, picks, False)


@pytest.mark.parametrize(
    ("scores", "result"),
    [((3, 2, 1), "helps"), ((1, 2, 3), "harms"), ((2, 1, 3), "inconclusive"), ((1, 1, 1), "inconclusive")],
)
def test_memory_must_beat_or_lose_to_both_controls(scores, result):
    assert verdict(scores)["result"] == result


def test_a_metric_to_minimise_turns_the_ranks_round():
    assert verdict((1, 2, 3), metrics={"score": "min"})["result"] == "helps"


def test_too_few_replicates_or_arms_are_untested():
    assert verdict((3, 2, 1), replicates=4)["result"] == "untested"
    assert verdict((3, 2), arms=ARMS[:2])["result"] == "untested"


def test_failures_rank_last_then_broken_limits_and_ties_share_a_rank():
    metrics = [Metric(name="score", goal="max"), Metric(name="cost", goal="min", at_most=5)]
    picks = [
        pick(0, "a", "failed"),
        pick(0, "b", 100, cost=6),
        pick(0, "c", 1, cost=5),
        pick(0, "d", 1, cost=0),
    ]
    assert replicate_scores(picks, metrics, "abcd") == {
        0: pytest.approx({"a": 0, "b": 1 / 3, "c": 5 / 6, "d": 5 / 6})
    }


def test_a_round_that_some_arm_has_not_completed_counts_for_none():
    first = [pick(r, arm, score) for r in range(5) for arm, score in zip(ARMS, (3, 2, 1), strict=True)]
    second = [pick(r, arm, score, 2) for r in range(5) for arm, score in zip(ARMS, (0, 9, None), strict=True)]
    plan = planned().plan
    assert judge(plan, first + second, False) == judge(plan, first, False)


def test_further_arms_get_a_leaderboard_with_corrected_p_values():
    arms = {"rival": {"forecaster": {"kind": "gp"}}}
    picks = [pick(r, arm, s) for r in range(8) for arm, s in zip((*ARMS, "rival"), (3, 2, 1, 4), strict=True)]
    found = judge(planned(arms=arms).plan, picks, False)
    assert [row["arm"] for row in found["arms"]] == ["rival", "memory", "placebo", "neutral"]
    assert [pair["p"] for pair in found["pairs"]] == [6 * 2 / 2**8] * 6


@pytest.mark.parametrize(("forecaster", "runs"), [("random", 60), ("gp", 20)])
def test_fresh_noise_helps_at_most_one_time_in_twenty(forecaster, runs):
    runs = int(os.environ.get("VERDICT_RUNS") or runs)
    design = {"sample": 3, "batch": 2, "rounds": 1, "replicates": 6}
    study = planned(forecaster={"kind": forecaster}, design=design)
    plans = (study.plan.model_copy(update={"seed": seed}) for seed in range(runs))
    verdicts = [
        play(plan, study.blobs, evaluate=lambda task: ok(noise(task))).findings["verdict"] for plan in plans
    ]
    most = stats.binom.ppf(0.99, runs, 0.05)
    assert sum(found["result"] == "helps" for found in verdicts) <= most
    assert sum(found["comparisons"][0]["p"] <= 0.05 for found in verdicts) <= most
    assert len({found["comparisons"][0]["effect"] for found in verdicts}) > 10


def test_rounds_after_an_arm_has_stopped_count_for_none():
    first = [pick(r, arm, 1) for r in range(5) for arm in ARMS]
    later = [pick(r, "memory", 9, 2) for r in range(5)]
    assert judge(planned().plan, first + later, False)["result"] == "inconclusive"
