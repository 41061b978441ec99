"""A forecaster that expects an option to do as its nearest measured neighbours did."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trialfleet.plugins import Catalogue, Context, Forecast, Forecaster, ForecastRequest, Observation


class Nearest(Forecaster):
    version = "1"

    neighbours: int = Field(3, ge=1)

    def forecast(self, request: ForecastRequest, context: Context) -> Forecast:
        good = [one for one in request.evidence if one.outcome.status == "ok"]
        count = len(request.options)
        success = np.full(count, (len(good) + 1) / (len(request.evidence) + 2))
        if not good:  # the neutral arm never has evidence
            return Forecast(success, np.tile([-1.0, 0.0, 1.0], (count, len(request.metrics), 1)))
        values = np.array([[one.outcome.metrics[metric.name] for metric in request.metrics] for one in good])
        distances = _distances(request.options, good)
        nearest = np.argsort(distances, axis=1, kind="stable")[:, : self.neighbours]
        median = values[nearest].mean(axis=1)
        spread = values.std(axis=0) * (0.2 + distances.min(axis=1, keepdims=True))
        return Forecast(success, np.stack([median - spread, median, median + spread], axis=-1))


def _distances(options: Catalogue, evidence: Sequence[Observation]) -> NDArray[np.float64]:
    """The distance from each option to each observation. A parameter adds up to 1, and 1 if missing."""
    total = np.zeros((len(options), len(evidence)))
    for index, column in enumerate(options.columns):
        seen = [one.option.params[column.name] for one in evidence]
        if column.kind == "number":
            levels = np.array(column.levels, dtype=float)
            span = np.nanmax(levels) - np.nanmin(levels) or 1
            apart = np.fmin(abs(levels[:, None] - np.array(seen, dtype=float)) / span, 1)
        else:
            apart = np.array([[level != value for value in seen] for level in column.levels])
        total += apart[options.codes[:, index]]
    return total
