"""Async searches through the real protocol, pacing and plug-ins, on a virtual clock."""

import contextlib
import io
import json
import math
import random
import runpy
import tomllib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from itertools import accumulate
from lzma import LZMAError
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

from benchmarks.search.problems import GOALS, Table
from benchmarks.search.trainings import FACTOR, GRACE, RANGES, Finished, Training

from support.virtual_time import VirtualSearch
from trialfleet.planning.planner import plan_study
from trialfleet_core.stats.betting import THRESHOLD
from trialfleet_core.study.spec import StudySpec

Json = dict[str, Any]
_STARTER = Path(str(files("trialfleet.cli") / "starter"))
_NEVER_RUN = {"kind": "command", "command": ["true"]}
_DURATION_SIGMA = 0.8


@dataclass(frozen=True)
class Problem:
    name: str
    study: Json
    measure: Callable[[Json, random.Random], tuple[Json | None, float]]
    """An option's metrics, or `None` if it fails, and its seconds."""
    folder: Path = Path()

    @classmethod
    def of_training(cls, training: Training) -> Self:
        """The unit of time is a minute."""

        def measure(params: Json, _: random.Random) -> tuple[Json, float]:
            accuracy, units = training.measure(params)
            return {"accuracy": accuracy}, 60 * units

        grid = {
            name: {key: value for key, value in asdict(one).items() if value is not None}
            for name, one in RANGES.items()
        }
        study = {"options": {"grid": grid}, "metrics": {"accuracy": "max"}, "evaluator": _NEVER_RUN}
        return cls(training.name, study, measure)

    @classmethod
    def of_table(cls, table: Table, instant: bool) -> Self:
        """It is guided by its first metric. Unless it is `instant`, durations are log-normal."""
        (metric, goal), *others = GOALS[table.name].items()

        def measure(params: Json, rng: random.Random) -> tuple[Json, float]:
            value = float(table.gains[table.row(params), 0]) * (1 if goal == "max" else -1)
            return {metric: value}, 0.0 if instant else rng.lognormvariate(0, _DURATION_SIGMA)

        study = {
            "options": {"file": str(table.path), "ignore": [name for name, _ in others]},
            "metrics": {metric: goal},
            "evaluator": {"kind": "table", "file": str(table.path)} if instant else _NEVER_RUN,
        }
        return cls(table.name, study, measure)

    @classmethod
    def starter(cls, median_seconds: float) -> Self:
        """The study that `init` writes. Values come from its own program, and durations are log-normal."""

        def measure(params: Json, rng: random.Random) -> tuple[Json | None, float]:
            seconds = median_seconds * rng.lognormvariate(0, _DURATION_SIGMA)
            return _run_starter(json.dumps({"params": params})), seconds

        return cls("starter", tomllib.loads((_STARTER / "study.toml").read_text()), measure, _STARTER)

    def search(self, seed: int, slots: int, timing: int, task_seconds: float = 0, **design: object) -> Any:
        """A search that has not begun. `timing` seeds the durations, and `design` adds keys."""
        design = {"kind": "async", **self.study.get("design", {}), **design}
        study = StudySpec.parse({"name": "benchmark", **self.study, "seed": seed, "design": design})
        rng = random.Random(f"{self.name} {timing}")

        def evaluate(task: Any, now: float) -> tuple[Json, float]:
            metrics, seconds = self.measure(task.args["params"], rng)
            return {"status": "ok" if metrics else "failed", "metrics": metrics or {}}, seconds

        return VirtualSearch(plan_study(study, self.folder), evaluate, slots, task_seconds)


def finished_trainings(
    training: Training, seed: int, slots: int, prune: bool, epochs: float = math.inf, **design: object
) -> list[Finished]:
    """Search until `design` ends it, or until the trainings that have ended took `epochs` in all."""

    def evaluate(task: Any, now: float) -> tuple[Json, float]:
        curve, units = training.curve(task.args["params"])
        steps = [{"step": epoch, "accuracy": value} for epoch, value in enumerate(curve, 1)]
        return {"status": "ok", "metrics": {"accuracy": curve[-1]}, "steps": steps}, 60 * units

    def finish_at_the_limit(search: Any) -> None:
        if sum(len(one.value["steps"]) for one in search.evaluated) >= epochs:
            search.config = search.config.model_copy(update={"finish": True})

    tables = {"name": "benchmark", "seed": seed, "design": {"kind": "async", **design}}
    tables |= {"prune": {"grace": GRACE, "factor": FACTOR}} if prune else {}
    study = StudySpec.parse(Problem.of_training(training).study | tables)
    ended = VirtualSearch(plan_study(study, Path()), evaluate, slots).run(finish_at_the_limit).evaluated
    return [
        Finished(one.ended / 60, one.value["metrics"]["accuracy"], so_far)
        for one, so_far in zip(ended, accumulate(len(one.value["steps"]) for one in ended), strict=True)
        if one.value["status"] == "ok"
    ]


def verdict_of(search: Any) -> Json:
    """Run the search, but no further than `helps`, after which neither the verdict nor its cost changes."""
    beaten = set()

    def finish_if_it_helps(search: Any) -> None:
        e_values = (search.protocol.progress or {}).get("e_values", {})
        beaten.update(arm for arm, e_value in e_values.items() if e_value >= THRESHOLD)
        if len(beaten) == 2:
            search.config = search.config.model_copy(update={"finish": True})

    return search.run(finish_if_it_helps).findings["verdict"]


@cache
def _run_starter(given: str) -> Json | None:
    with patch("sys.stdin", io.StringIO(given)), contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(str(_STARTER / "bench.py"))
        except LZMAError:
            return None
    return json.loads(printed.getvalue())
