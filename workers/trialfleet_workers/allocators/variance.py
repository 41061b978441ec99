"""How much evaluating one option would reduce the uncertainty about the others."""

from collections.abc import Sequence

import numpy as np

from trialfleet_core.space.options import Catalogue, Option
from trialfleet_workers.allocators.distribution import Numbers
from trialfleet_workers.forecasters.gp.features import features_of
from trialfleet_workers.forecasters.gp.kernel import Kernel


class PosteriorVariance:
    """The options' variances under the `gp` forecaster's prior kernel, given the options already `seen`,
    and how far the `pending` picks and further ones will reduce them.

    A forecast has no covariances, so they come from this kernel. It uses no outcome, and so it works with
    any forecaster.
    """

    def __init__(
        self, options: Catalogue, seen: Sequence[Option], pending: Sequence[Option], diversity: float
    ) -> None:
        self.has_pending = bool(pending)
        self._diversity = diversity
        self._features = features = features_of(options, [*seen, *pending])
        self._kernel = kernel = Kernel.at(features)
        self._codes = [feature.options for feature in features]
        self._projections = np.empty((0, len(options)))
        if seen or pending:
            known = [feature.evidence for feature in features]
            among = kernel.between(features, known, known) + kernel.noise * np.eye(len(known[0]))
            across = kernel.between(features, self._codes, known)
            self._projections = np.linalg.inv(np.linalg.cholesky(among)) @ across.T
        # A Cholesky factor is triangular, so its first rows condition on `seen` alone.
        explained = np.square(self._projections)
        self._before = kernel.variance - explained[: len(seen)].sum(axis=0)
        self._now = self._before - explained[len(seen) :].sum(axis=0)

    def remaining(self) -> Numbers:
        """The share of each option's variance that is left once every pick so far has been measured."""
        share: Numbers = 1 - self._diversity * np.maximum(1 - self._now / self._before, 0)
        return share

    def add_pick(self, row: int) -> None:
        picked = [codes[row : row + 1] for codes in self._codes]
        prior = self._kernel.between(self._features, self._codes, picked)[:, 0]
        projection = (prior - self._projections[:, row] @ self._projections) / np.sqrt(self._now[row])
        self._projections = np.vstack([self._projections, projection])
        self._now = np.maximum(self._now - projection**2, self._kernel.noise)
