"""A function as the evaluator. The run's id covers the function and everything that it names."""

import os
from dataclasses import dataclass

import trialfleet
from trialfleet.plugins import Fault, FaultKind

TARGET = {"depth": 4, "modes": ("fast", "safe")}


@dataclass(frozen=True)
class Penalty:
    weight: float

    def of(self, depth):
        return self.weight * abs(depth - TARGET["depth"])


PENALTY = Penalty(0.25)


def objective(depth, mode, seed, noise=0.001):
    if "STARTS" not in os.environ:
        raise Fault("STARTS is not set", FaultKind.FATAL)
    with open(os.environ["STARTS"], "a") as starts:
        starts.write(f"evaluate {depth} {mode} {seed}\n")
    return PENALTY.of(depth) + TARGET["modes"].index(mode) + seed % 100 * noise


def run(**budget):
    study = trialfleet.Study(
        name="function",
        options={"grid": {"depth": range(1, 9), "mode": TARGET["modes"]}},
        metrics={"loss": "min"},
        design={"sample": 4, "batch": 1, "rounds": 8, "arms": ["memory"]},
        forecaster={"kind": "random"},
        evaluator=objective,
        budget=budget,
    )
    return trialfleet.run(study)
