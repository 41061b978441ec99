"""The verdict of the rounds design: whether an arm's picks are better than another's."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, groupby
from statistics import fmean, mean

from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.stats.inference import ALPHA, SignFlip, holm, sign_flip
from trialfleet_core.study.spec import STANDARD_ARMS, Metric

MIN_REPLICATES = 5

Scores = dict[int, dict[str, float]]
"""For each replicate, each arm's mean rank."""


def judge(plan: Plan, compared: Sequence[Evaluation], exploratory: bool) -> Json:
    """The verdict on the evaluations of completed rounds, as it is recorded and printed."""
    arms = [arm.name for arm in plan.arms]
    scores = replicate_scores(compared, plan.metrics, arms)
    controls = [arm for arm in ("placebo", "neutral") if scores and {"memory", arm} <= set(arms)]
    tests = {arm: _compare(scores, "memory", arm) for arm in controls}
    verdict: Json = {
        "result": _result(list(tests.values()), len(scores)),
        "exploratory": exploratory,
        "comparisons": [_row("memory", arm, test, test.p_greater) for arm, test in tests.items()],
        "replicates": len(scores),
        "arms": _leaderboard(scores, arms, compared, plan.metrics),
        "notes": plan.design.notes,
        "recorded_values": plan.evaluator.traits.recorded or plan.design.reuse == "per-run",
    }
    if scores and not set(arms) <= set(STANDARD_ARMS):
        verdict["pairs"] = _pairs(scores, [row["arm"] for row in verdict["arms"]])
    return verdict


def completed(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """The search's evaluations, less any round that some arm has not completed."""
    search = [one for one in evaluations if one.phase == "evaluate"]
    open_rounds = {(one.replicate, one.round) for one in search if one.outcome is None}
    arms = defaultdict(set)
    for one in search:
        if one.arm is not None:
            arms[one.replicate, one.round].add(one.arm)
    every = set().union(*arms.values())
    open_rounds |= {place for place, present in arms.items() if present != every}  # an arm had stopped
    return [one for one in search if (one.replicate, one.round) not in open_rounds]


def replicate_scores(
    evaluations: Sequence[Evaluation], metrics: Sequence[Metric], arms: Sequence[str]
) -> Scores:
    """Rank each replicate's picks together, from 0 (worst) to 1. A replicate needs a pick of every arm."""
    picks = defaultdict(list)
    for one in evaluations:
        if one.arm is not None and one.replicate is not None and one.outcome:
            picks[one.replicate].append((one.outcome.standing(metrics), one.arm))
    scores = {replicate: _mean_ranks(picks[replicate]) for replicate in sorted(picks)}
    return {replicate: ranks for replicate, ranks in scores.items() if len(ranks) == len(arms)}


def _mean_ranks(picks: list[tuple[tuple[int, float], str]]) -> dict[str, float]:
    ranks, below = defaultdict(list), 0
    for _, group in groupby(sorted(picks), key=lambda pick: pick[0]):
        tied = [arm for _, arm in group]
        midrank = (below + (len(tied) - 1) / 2) / (len(picks) - 1) if len(picks) > 1 else 0.5
        for arm in tied:
            ranks[arm].append(midrank)
        below += len(tied)
    return {arm: fmean(values) for arm, values in ranks.items()}


def _compare(scores: Scores, arm: str, against: str) -> SignFlip:
    return sign_flip([ranks[arm] - ranks[against] for ranks in scores.values()])


def _result(tests: Sequence[SignFlip], replicates: int) -> str:
    if len(tests) < 2 or replicates < MIN_REPLICATES:
        return "untested"
    if all(test.p_greater <= ALPHA for test in tests):
        return "helps"
    return "harms" if all(test.p_less <= ALPHA for test in tests) else "inconclusive"


def _row(arm: str, against: str, test: SignFlip, p: float) -> Json:
    interval = test.interval and list(test.interval)
    return {"arm": arm, "against": against, "effect": test.effect, "interval": interval, "p": p}


def _pairs(scores: Scores, ranked: Sequence[str]) -> list[Json]:
    """Every pair of arms, two-sided, corrected for their number."""
    tests = {pair: _compare(scores, *pair) for pair in combinations(ranked, 2)}
    corrected = holm([test.p_either for test in tests.values()])
    return [_row(*pair, test, p) for (pair, test), p in zip(tests.items(), corrected, strict=True)]


def _leaderboard(
    scores: Scores, arms: Sequence[str], evaluations: Sequence[Evaluation], metrics: Sequence[Metric]
) -> list[Json]:
    """Arms from best to worst, each with the mean over replicates of the best `quantity` that it found."""
    primary = metrics[0]
    best: dict[tuple[int | None, str], float] = {}
    for one in evaluations:
        if one.outcome and one.outcome.feasible(metrics):
            value = primary.score(one.outcome.metrics[primary.name])
            for arm in arms if one.arm is None else (one.arm,):
                best[one.replicate, arm] = max(value, best.get((one.replicate, arm), value))
    rows: list[Json] = []
    for arm in sorted(arms) if scores else ():
        test = sign_flip([ranks[arm] for ranks in scores.values()])
        found = [primary.sign * best[replicate, arm] for replicate in scores if (replicate, arm) in best]
        interval = test.interval and list(test.interval)
        rows.append(
            {"arm": arm, "score": test.effect, "interval": interval, "best": mean(found) if found else None}
        )
    return sorted(rows, key=lambda row: -row["score"])
