"""Choosing a batch: each pick is the best one, supposing that the earlier ones come out at their p50."""

from collections.abc import Sequence

import numpy as np

from trialfleet_core.space.options import Column, Option
from trialfleet_workers.allocators.frontier import Frontier
from trialfleet_workers.allocators.goal import Goal
from trialfleet_workers.allocators.outlook import Numbers, Outlook, Rows, Scale
from trialfleet_workers.allocators.overlap import Overlap
from trialfleet_workers.plugins.interfaces import AllocateRequest

MAX_CONDITIONED = 24
"""Picks past this many no longer change the scores of the rest."""
MAX_FRONT = 64
MAX_BOXES = 256
_EDGES = 1024
_SHORTLIST = 256
_SCREENED = 4096
_SEEN = 128
_BOLDNESS = 1.2
_FAVOUR = 0.3


def choose(request: AllocateRequest, by_key: Rows, risk: float, diversity: float) -> list[int]:
    """Options stay in the order `by_lot` throughout, so the first of equals is the one with the best lot."""
    quantiles, measured = request.forecast.quantiles[by_key], _measured(request)
    scale = Scale.of(measured, quantiles, request.metrics)
    outlook = Outlook.of(quantiles, scale)
    goal = Goal.of(request.metrics, measured, outlook, scale)
    chance = (request.forecast.success[by_key] + 1e-100) * goal.chance(outlook)
    frontiers = goal.frontiers(MAX_FRONT, min(MAX_BOXES, _EDGES // len(request.metrics)))
    outlook = outlook.widened(risk * _boldness(outlook, request.options.columns))

    ranked = _ranked(outlook, chance, goal, frontiers)
    if diversity and 1 < request.batch <= _SHORTLIST:
        short = np.sort(ranked[: _SHORTLIST + request.batch])
        overlap = Overlap(request.options.take(by_key[short]), _best_seen(request), diversity)
        order = _in_turn(outlook.take(short), chance[short], frontiers, overlap, request.batch)
        ranked[: len(short)] = short[order]
    return list(by_key[ranked[: request.batch]].tolist())


def _boldness(outlook: Outlook, columns: Sequence[Column]) -> Numbers:
    """Records are set mostly by options that were expected to be good, so their spread counts for more.

    Otherwise the far corners of a space, where a model is least sure, take picks round after round.
    Categories have no corners, and there an untried level with a modest p50 is just what needs a look.
    """
    varied = [column for column in columns if column.range or len(column.levels) > 1]
    unordered = sum(column.kind != "number" and len(column.levels) > 2 for column in varied)
    favour = _FAVOUR * max(0.0, 1 - 2 * unordered / len(varied))
    return _BOLDNESS * np.exp(favour * (np.clip(outlook.middle, -2, 1.5) - 1))


def _score(frontiers: Sequence[Frontier], outlook: Outlook, chance: Numbers) -> Numbers:
    score: Numbers = (sum(frontier.gain(outlook) for frontier in frontiers) + 1e-120) * chance
    return score


def _ranked(outlook: Outlook, chance: Numbers, goal: Goal, frontiers: Sequence[Frontier]) -> Rows:
    """Every option, best first. Among very many, rough frontiers decide which get the exact ones."""
    if len(chance) <= _SCREENED or len(frontiers) == 1:
        return np.argsort(-_score(frontiers, outlook, chance), kind="stable")
    ranked = np.argsort(-_score(goal.frontiers(4, 8), outlook, chance), kind="stable")
    top = np.sort(ranked[:_SCREENED])
    ranked[:_SCREENED] = top[np.argsort(-_score(frontiers, outlook.take(top), chance[top]), kind="stable")]
    return ranked


def _in_turn(
    outlook: Outlook, chance: Numbers, frontiers: Sequence[Frontier], overlap: Overlap, batch: int
) -> Rows:
    """Every row of the shortlist, in the order of picking."""
    picks: list[int] = []
    scores = _score(frontiers, outlook, chance)
    for _ in range(min(batch - 1, MAX_CONDITIONED)):
        picks.append(row := int(scores.argmax()))
        if chance[row] > 0.5:
            frontiers = [frontier.after(outlook.middle[row]) for frontier in frontiers]
        scores = _score(frontiers, outlook.widened(np.sqrt(overlap.pick(row))[:, None]), chance)
        scores[picks] = -1
    return np.concatenate([picks, np.argsort(-scores, kind="stable")[: len(scores) - len(picks)]])


def _measured(request: AllocateRequest) -> Numbers:
    names = [metric.name for metric in request.metrics]
    outcomes = (one.outcome.metrics for one in request.evidence if one.outcome.status == "ok")
    return np.array([[one[name] for name in names] for one in outcomes], np.float64).reshape(-1, len(names))


def _best_seen(request: AllocateRequest) -> Sequence[Option]:
    evidence = request.evidence
    if len(evidence) > _SEEN:
        evidence = sorted(evidence, key=lambda one: one.outcome.standing(request.metrics))[-_SEEN:]
    return [one.option for one in evidence]
