"""Each measurement of the async design, as the rows of a table. The first row is the heading."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from benchmarks.search import optuna_peer
from benchmarks.search.comparisons import Estimate, Rows
from benchmarks.search.problems import Table
from benchmarks.search.trainings import TASKS, Training
from benchmarks.search.virtual import Json, Problem, finished_trainings, verdict_of

SLOTS = 8
TIMES = (2, 4, 8)
_STARTER_SECONDS = 0.1
_STARTER_TASK_SECONDS = (0.001, 0.01, 0.03, 0.1)
"""What a forecast or an allocation takes, in turn. It decides how far ahead picks are made."""


@dataclass(frozen=True)
class AsyncComparisons:
    data: Path
    seeds: range
    names: Sequence[str]
    timings: int
    until: int

    @cached_property
    def trainings(self) -> list[Training]:
        return [Training(self.data, task) for task in TASKS]

    def time(self) -> Rows:
        times = [time for time in TIMES if time <= self.until]
        yield "search", *(f"at time {time}" for time in times), f"at time {times[1]}, by task"
        searches = {
            "Optuna TPE, asynchronous": optuna_peer.finished_trainings,
            "trialfleet, `controls = 0`": partial(finished_trainings, controls=0),
            "trialfleet, `controls = 30`": partial(finished_trainings, controls=30),
        }
        for name, search in searches.items():
            by_task = []
            for training in self.trainings:
                found = [search(training, seed, SLOTS, self.until) for seed in self.seeds]
                by_task.append([Estimate.of([training.regret(one, t) for one in found]) for t in times])
            means = (f"{Estimate.across(column):.1f}" for column in zip(*by_task, strict=True))
            yield name, *means, ", ".join(f"{row[1].mean:.1f}" for row in by_task)

    def helps(self) -> Rows:
        yield "problem", "1 slot", f"{SLOTS} slots", f"{SLOTS} slots, instant"
        columns: list[list[Json]] = [[], [], []]
        tables = [Table.read(self.data, name) for name in self.names]
        problems = [[Problem.of_table(one, instant) for instant in (False, False, True)] for one in tables]
        for variants in problems + [[Problem.of_training(one)] * 2 for one in self.trainings]:
            cells = ["", "", ""]
            for index, (problem, slots) in enumerate(zip(variants, (1, SLOTS, SLOTS), strict=False)):
                found = [verdict_of(problem.search(s, slots, s, evaluations=100)) for s in self.seeds]
                columns[index] += found
                cells[index] = _share_and_cost(found)
            yield variants[0].name, *cells
        yield "all", *map(_share_and_cost, columns)

    def starter(self) -> Rows:
        yield "slots", "varying", "searches", "result"
        problem = Problem.starter(_STARTER_SECONDS)
        for slots in (1, 2, SLOTS):
            found = []
            for run in range(self.timings):
                # One slot gives one result under every timing, so there the seed varies instead.
                seed = problem.study["seed"] + (run if slots == 1 else 0)
                task_seconds = _STARTER_TASK_SECONDS[run % len(_STARTER_TASK_SECONDS)]
                found.append(verdict_of(problem.search(seed, slots, 1000 * slots + run, task_seconds)))
            yield str(slots), "seed" if slots == 1 else "timing", str(len(found)), _share_and_cost(found)


def _share_and_cost(verdicts: Sequence[Json]) -> str:
    share = np.mean([one["result"] == "helps" for one in verdicts])
    return f"{share:.0%} for {np.mean([one['control_evaluations'] for one in verdicts]):.1f}"
