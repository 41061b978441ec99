"""Choosing a batch: each pick is the best one, supposing that the earlier ones come out at their p50."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trialfleet_core.options import Option
from trialfleet_core.pareto import pareto_rows
from trialfleet_workers.allocators.frontier import Frontier
from trialfleet_workers.allocators.outlook import Numbers, Outlook, Rows, Scale
from trialfleet_workers.allocators.overlap import Overlap
from trialfleet_workers.plugins import AllocateRequest

MAX_CONDITIONED = 32
"""Picks past this many no longer change the scores of the rest."""
MAX_FRONT = 64
MAX_BOXES = 256
_SHORTLIST = 256
_SCREENED = 4096
_SEEN = 128


@dataclass(frozen=True, eq=False)
class Goal:
    """The limits, and what is to be beaten, on the outlook's scale."""

    floor: Numbers
    ceiling: Numbers
    front: Numbers
    reference: Numbers
    horizon: Numbers

    @classmethod
    def of(cls, request: AllocateRequest, outlook: Outlook, scale: Scale) -> Self:
        floor, ceiling = _limits(request, scale)
        names = [metric.name for metric in request.metrics]
        outcomes = [one.outcome for one in request.evidence if one.outcome.status == "ok"]
        if outcomes:
            points = scale(np.array([[one.metrics[name] for name in names] for one in outcomes], np.float64))
            feasible = points[[one.feasible(request.metrics) for one in outcomes]]
        else:
            points = outlook.middle
            feasible = points[((points >= floor) & (points <= ceiling)).all(axis=1)]
        front = np.unique(feasible[pareto_rows(feasible)], axis=0)
        horizon = np.vstack([front, outlook.middle + 2 * outlook.up]).max(axis=0)
        if not len(front):
            # Any option that meets the limits is progress, so their chance should decide.
            return cls(floor, ceiling, front, np.minimum(outlook.middle.min(axis=0), ceiling) - 1, horizon)
        worst = front.min(axis=0)
        reference = np.minimum(np.median(points, axis=0), worst - 0.1 * (horizon - worst) - 1e-6)
        return cls(floor, ceiling, front, reference, horizon)

    def frontier(self, points: int, boxes: int) -> Frontier:
        evenly = np.linspace(0, len(self.front) - 1, min(points, len(self.front))).round().astype(np.intp)
        return Frontier.above(self.front[evenly], self.reference, self.ceiling, self.horizon, boxes)

    def chance(self, outlook: Outlook) -> Numbers:
        """Of meeting every limit."""
        chance = np.ones(len(outlook.middle))
        for metric in np.flatnonzero(np.isfinite(self.floor) | np.isfinite(self.ceiling)).tolist():
            chance *= outlook.chance_within(metric, self.floor[metric], self.ceiling[metric])
        return chance


def choose(request: AllocateRequest, by_lot: Rows, risk: float, diversity: float) -> list[int]:
    """Options stay in the order `by_lot` throughout, so the first of equals is the one with the best lot."""
    quantiles = request.forecast.quantiles[by_lot]
    scale = Scale.of(quantiles, request.metrics)
    outlook = Outlook.of(quantiles, scale)
    goal = Goal.of(request, outlook, scale)
    chance = (request.forecast.success[by_lot] + 1e-100) * goal.chance(outlook)
    outlook, frontier = outlook.widened(risk), goal.frontier(MAX_FRONT, MAX_BOXES)

    ranked = _ranked(outlook, chance, goal, frontier)
    if not diversity or request.batch == 1:
        return list(by_lot[ranked[: request.batch]].tolist())
    short = np.sort(ranked[: _SHORTLIST + min(request.batch, _SHORTLIST)])
    overlap = Overlap(request.options.take(by_lot[short]), _best_seen(request))
    first = short[_in_turn(outlook.take(short), chance[short], frontier, overlap, request.batch, diversity)]
    return list(by_lot[np.concatenate([first, ranked[len(short) :]])[: request.batch]].tolist())


def _score(frontier: Frontier, outlook: Outlook, chance: Numbers) -> Numbers:
    return (frontier.gain(outlook) + 1e-150) * chance


def _ranked(outlook: Outlook, chance: Numbers, goal: Goal, frontier: Frontier) -> Rows:
    """Every option, best first. Among very many, a rough frontier decides which get the exact one."""
    if len(chance) <= _SCREENED or len(frontier.low) <= 8:
        return np.argsort(-_score(frontier, outlook, chance), kind="stable")
    ranked = np.argsort(-_score(goal.frontier(4, 8), outlook, chance), kind="stable")
    top = np.sort(ranked[:_SCREENED])
    ranked[:_SCREENED] = top[np.argsort(-_score(frontier, outlook.take(top), chance[top]), kind="stable")]
    return ranked


def _in_turn(
    outlook: Outlook, chance: Numbers, frontier: Frontier, overlap: Overlap, batch: int, diversity: float
) -> Rows:
    """Every row of the shortlist, in the order of picking."""
    picks: list[int] = []
    scores = _score(frontier, outlook, chance)
    for _ in range(min(batch - 1, MAX_CONDITIONED)):
        picks.append(row := int(scores.argmax()))
        left = 1 - diversity * (1 - overlap.pick(row))
        if chance[row] > 0.5:
            frontier = frontier.after(outlook.middle[row])
        scores = _score(frontier, outlook.widened(np.sqrt(left)[:, None]), chance)
        scores[picks] = -1
    return np.concatenate([picks, np.argsort(-scores, kind="stable")[: len(scores) - len(picks)]])


def _limits(request: AllocateRequest, scale: Scale) -> tuple[Numbers, Numbers]:
    given = np.array([[metric.at_least, metric.at_most] for metric in request.metrics], np.float64).T
    floor, ceiling = np.where(scale.signs > 0, scale(given), scale(given)[::-1])
    return np.where(np.isnan(floor), -np.inf, floor), np.where(np.isnan(ceiling), np.inf, ceiling)


def _best_seen(request: AllocateRequest) -> Sequence[Option]:
    evidence = request.evidence
    if len(evidence) > _SEEN:
        evidence = sorted(evidence, key=lambda one: one.outcome.standing(request.metrics))[-_SEEN:]
    return [one.option for one in evidence]
