"""The `improvement` allocator."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import AllocateRequest, Allocator


class ExpectedImprovement(Allocator):
    """Picks by expected gain in hypervolume, which for one metric is expected improvement."""

    version = "1"
    takes_unknown_metrics = True

    risk: float = Field(1.0, ge=0, le=10)
    """Scales each forecast's spread: 0 trusts p50 alone, and larger values favour uncertain options."""
    diversity: float = Field(1.0, ge=0, le=1)
    """How strongly a pick lowers the score of similar options, in the same batch or while it is pending."""

    def allocate(self, request: AllocateRequest, context: Context) -> Sequence[int]:
        by_key = np.argsort(request.options.tie_break_keys(request.seed))
        if request.forecast.flat or request.batch == len(by_key):
            return list(by_key[: request.batch].tolist())
        # SciPy is slow to import, and neither a coordinator nor a flat forecast needs it.
        from trialfleet_workers.allocators.batch import Ranker

        return list(Ranker(request, by_key).ranking(self.risk, self.diversity)[: request.batch].tolist())
