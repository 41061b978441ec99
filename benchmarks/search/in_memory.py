"""Searches in rounds through the real protocol and plug-ins, with no ledger, by either version of `gp`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from benchmarks.search.problems import BATCH

# The plug-ins import these at their first use, which must not count as one version's CPU time.
import trialfleet_workers.allocators.batch
import trialfleet_workers.forecasters.gp.ensemble  # noqa: F401
from support.playing import ok, planned, play
from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.forecasters.gp.forecaster import GaussianProcess, GaussianProcessV1

# A study cannot ask for an earlier version, so its method takes the place of the newest one's.
VERSIONS = {1: GaussianProcessV1.forecast, 2: GaussianProcess.forecast}
_allocate = ExpectedImprovement.allocate


class Searched(NamedTuple):
    best: float
    coverage: float
    """The percentage of picks whose outcome was inside p10 to p90."""
    cpu_seconds: float


def search(
    options: Mapping[str, Any], gain: Callable[[Mapping[str, Any]], float], seed: int, version: int
) -> Searched:
    """Fifty evaluations of a study's `[options]`, of which the first 10 are the sample."""
    design = {"sample": 10, "batch": BATCH, "rounds": 40 // BATCH, "replicates": 1, "arms": ["memory"]}
    study = planned(Path(), options=options, seed=seed, design=design, forecaster={"kind": "gp"})
    gains, inside = [], []

    def evaluate(task: Any) -> dict[str, Any]:
        gains.append(gain(task.args["params"]))
        return ok(gains[-1])

    def allocate(allocator: ExpectedImprovement, request: Any, context: Any) -> Any:
        rows = _allocate(allocator, request, context)
        for option, (low, _, high) in zip(
            request.options.take(rows), request.forecast.quantiles[rows, 0], strict=True
        ):
            inside.append(low <= gain(option.params) <= high)
        return rows

    with (
        patch.object(GaussianProcess, "forecast", VERSIONS[version]),
        patch.object(ExpectedImprovement, "allocate", allocate),
    ):
        began = process_time()
        play(study.plan, study.blobs, evaluate=evaluate)
    assert len(gains) == 50
    return Searched(max(gains), 100 * float(np.mean(inside)), process_time() - began)
