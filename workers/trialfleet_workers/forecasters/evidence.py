"""Evidence as arrays, for the built-in forecasters and allocator."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.study.spec import Metric


def metric_table(evidence: Sequence[Observation], metrics: Sequence[Metric]) -> NDArray[np.float64]:
    """A row for each successful observation, in order, and a column for each metric. Unknown is NaN."""
    measured = [one.outcome.metrics for one in evidence if one.outcome.status == "ok"]
    table = np.empty((len(measured), len(metrics)))
    for column, metric in enumerate(metrics):
        table[:, column] = [values.get(metric.name, math.nan) for values in measured]
    return table
