"""Warps that are weighted sums of a few fixed ones, so that the evidence can choose among them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trialfleet_workers.forecasters.gp.features import Codes, Numbers
from trialfleet_workers.forecasters.gp.warp import Warp

_MIN_DISTINCT = 5
# A slope is measured across this many values on each side. Ranks space all neighbours evenly, so slopes
# between nearer values would make them look much more likely than they are.
_SLOPE_WINDOW = 5
_LOG_SHIFTS = (0.4, 2.5)  # in median gaps
_LINEAR_PREFERENCE = 3.0


@dataclass(frozen=True, eq=False)
class WarpFamily:
    """The members are ranks, the values as they are, and two shifted logarithms of the gap to the best.

    Ranks resist outliers, but they distort effects that add up or multiply, which the others keep simple.
    No member depends on the unit or the zero of the metric.
    """

    ranks: Warp
    members: Numbers
    """A row for each member, with its score for each of `ranks.values`. Scores have mean 0 and variance 1."""
    covariance: Numbers
    """The covariance of the members' scores over the measured values."""
    prior: Numbers
    """The prior mean of the log of each member's weight."""

    @classmethod
    def of(cls, measured: Numbers, prefer_linear: bool = False) -> Self:
        """More is better in `measured`. With very few distinct values, ranks are the only member."""
        ranks = Warp.fit(measured)
        if len(values := ranks.values) < _MIN_DISTINCT:
            return cls(ranks, ranks.scores[None], np.ones((1, 1)), np.zeros(1))
        positions = _positions(ranks, measured)
        gap = values[-1] - values
        gap /= max(float(np.median(gap[positions])), gap[-2])
        members = np.array([ranks.scores, -gap / gap[0], *(-np.log(gap + shift) for shift in _LOG_SHIFTS)])
        members -= members[:, positions].mean(axis=1, keepdims=True)
        members /= members[:, positions].std(axis=1, keepdims=True)
        covariance = members[:, positions] @ members[:, positions].T / len(measured)
        return cls(ranks, members, covariance, np.array([0, _LINEAR_PREFERENCE * prefer_linear, 0, 0]))

    def scores(self, measured: Numbers) -> Numbers:
        """A row for each member, with its score for each of these measured values."""
        return self.members[:, _positions(self.ranks, measured)]

    def slopes(self, measured: Numbers) -> Numbers:
        """Like `scores`, but how steeply each member rises there, up to a factor that all members share."""
        positions, last = _positions(self.ranks, measured), len(self.ranks.values) - 1
        above, below = np.minimum(positions + _SLOPE_WINDOW, last), np.maximum(positions - _SLOPE_WINDOW, 0)
        return self.members[:, above] - self.members[:, below]

    def blend(self, weights: Numbers) -> Warp:
        # A trace of the ranks keeps scores distinct where rounding has made the other members flat.
        return replace(self.ranks, scores=weights @ self.members + 1e-6 * self.ranks.scores)


def _positions(warp: Warp, measured: Numbers) -> Codes:
    """The position of each measured value among the warp's values."""
    return np.interp(measured / warp.unit, warp.values, np.arange(len(warp.values))).round().astype(np.intp)
