"""Each measurement of the async design, as the rows of a table. The first row is the heading."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from time import process_time

import numpy as np
from benchmarks.search import optuna_peer
from benchmarks.search.comparisons import Estimate, Rows
from benchmarks.search.problems import Table
from benchmarks.search.trainings import EPOCHS, TASKS, Finished, Peer, Training
from benchmarks.search.virtual import Json, Problem, finished_trainings, verdict_of
from numpy.typing import NDArray

SLOTS = 8
TIMES = (2, 4, 8)
TRAININGS = (20, 40)
SHARE_OF_EPOCHS = 0.6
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
    searches: Sequence[str]
    syne_tune_seeds: int

    @cached_property
    def trainings(self) -> list[Training]:
        return [Training(self.data, task) for task in TASKS]

    def time(self) -> Rows:
        times = [time for time in TIMES if time <= self.until]
        by_task = (f"at {time}, by task" for time in times[1:])
        yield "search", *(f"at time {time}" for time in times), *by_task, "CPU s"
        for name, (search, seeds) in self._searches().items():
            if not (seeds and any(re.search(pattern, name) for pattern in self.searches)):
                continue
            began = process_time()
            regrets = np.array(
                [
                    [[one.regret(f for f in found if f.time <= time) for time in times] for found in runs]
                    for one in self.trainings
                    for runs in [[search(one, seed) for seed in seeds]]
                ]
            )
            cpu_seconds = (process_time() - began) / (len(TASKS) * len(seeds))
            yield name, *_means(regrets), *_by_task(regrets)[1:], f"{cpu_seconds:.1f}"

    def _searches(self) -> dict[str, tuple[Callable[[Training, int], list[Finished]], range]]:
        def peer(make: Callable[[int], Peer]) -> Callable[[Training, int], list[Finished]]:
            return lambda training, seed: training.searched_by(make(seed), SLOTS, self.until)

        ours = partial(finished_trainings, slots=SLOTS, minutes=self.until)
        return {
            "trialfleet, pruning, `controls = 0`": (partial(ours, prune=True, controls=0), self.seeds),
            "trialfleet, pruning, `controls = 30`": (partial(ours, prune=True, controls=30), self.seeds),
            "trialfleet, `controls = 0`": (partial(ours, prune=False, controls=0), self.seeds),
            "trialfleet, `controls = 30`": (partial(ours, prune=False, controls=30), self.seeds),
            **{
                f"Optuna TPE, {name}": (peer(partial(optuna_peer.TrainingSearch, name)), self.seeds)
                for name in optuna_peer.PRUNERS
            },
            "Syne Tune `ASHACQR`": (peer(_syne_tune), self.seeds[: self.syne_tune_seeds]),
        }

    def epochs(self) -> Rows:
        yield "search", *(f"{n} trainings" for n in TRAININGS), f"{TRAININGS[-1]}, by task"
        for prune, share in ((False, 1), (True, SHARE_OF_EPOCHS)):
            limits = [share * EPOCHS * trainings for trainings in TRAININGS]
            regrets = np.array(
                [
                    [[one.regret(f for f in found if f.epochs <= most) for most in limits] for found in runs]
                    for one in self.trainings
                    for runs in [
                        [finished_trainings(one, s, 1, prune, limits[-1], controls=0) for s in self.seeds]
                    ]
                ]
            )
            name = f"pruning, with {share} of their epochs" if prune else "no pruning"
            yield name, *_means(regrets), _by_task(regrets)[-1]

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


def _syne_tune(seed: int) -> Peer:
    from benchmarks.search.syne_tune_peer import SyneTune

    return SyneTune(seed)


def _means(regrets: NDArray[np.float64]) -> list[str]:
    """`regrets` has the axes task, seed and moment. One seed gives no standard error."""
    if regrets.shape[1] == 1:
        return [f"{mean:.1f}" for mean in regrets.mean(axis=(0, 1))]
    return [
        f"{Estimate.across([Estimate.of(list(task)) for task in at]):.1f}"
        for at in regrets.transpose(2, 0, 1)
    ]


def _by_task(regrets: NDArray[np.float64]) -> list[str]:
    return [", ".join(f"{mean:.1f}" for mean in at) for at in regrets.mean(axis=1).T]
