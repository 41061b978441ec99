"""The `improvement` allocator."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import AllocateRequest, Allocator


class ExpectedImprovement(Allocator):
    """Picks by expected gain in hypervolume, which for one metric is expected improvement."""

    version = "1"

    risk: float = Field(1.0, ge=0, le=10)
    """Scales each forecast's spread: 0 trusts p50 alone, and larger values favour uncertain options."""
    diversity: float = Field(1.0, ge=0, le=1)
    """How strongly a pick lowers the score of similar options in the same batch."""

    def allocate(self, request: AllocateRequest, context: Context) -> Sequence[int]:
        return self.rows(request)

    def rows(self, request: AllocateRequest) -> list[int]:
        forecast, by_key = request.forecast, np.argsort(request.options.tie_break_keys(request.seed))
        flat = (forecast.success == forecast.success[0]).all() and (
            forecast.quantiles == forecast.quantiles[0]
        ).all()
        if flat or request.batch == len(by_key):
            return list(by_key[: request.batch].tolist())
        # SciPy is slow to import, and neither a coordinator nor a flat forecast needs it.
        from trialfleet_workers.allocators.batch import choose

        return choose(request, by_key, self.risk, self.diversity)
