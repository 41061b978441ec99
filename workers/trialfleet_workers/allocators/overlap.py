"""How much measuring one option would tell about the others."""

from collections.abc import Sequence

import numpy as np

from trialfleet_core.space.options import Catalogue, Option
from trialfleet_workers.allocators.outlook import Numbers
from trialfleet_workers.forecasters.gp.facets import facets_of
from trialfleet_workers.forecasters.gp.kernel import Kernel


class Overlap:
    """A forecast does not say how options vary together, so that comes from the `gp` forecaster's prior,
    given which options were `seen` already. No outcome enters it, and it serves any forecaster."""

    def __init__(self, options: Catalogue, seen: Sequence[Option], diversity: float) -> None:
        self._diversity = diversity
        self._facets = facets_of(options, seen)
        self._kernel = kernel = Kernel.at(self._facets)
        self._codes = [facet.options for facet in self._facets]
        self._links = np.empty((0, len(options)))
        if seen:
            known = [facet.evidence for facet in self._facets]
            among = kernel.between(self._facets, known, known) + kernel.noise * np.eye(len(seen))
            across = kernel.between(self._facets, self._codes, known)
            self._links = np.linalg.inv(np.linalg.cholesky(among)) @ across.T
        self._before = self._now = kernel.variance - np.square(self._links).sum(axis=0)

    def pick(self, row: int) -> Numbers:
        """The share of each option's variance that is left once this pick, too, has been measured."""
        picked = [codes[row : row + 1] for codes in self._codes]
        prior = self._kernel.between(self._facets, self._codes, picked)[:, 0]
        link = (prior - self._links[:, row] @ self._links) / np.sqrt(self._now[row])
        self._links = np.vstack([self._links, link])
        self._now = np.maximum(self._now - link**2, self._kernel.noise)
        left: Numbers = 1 - self._diversity * np.maximum(1 - self._now / self._before, 0)
        return left
