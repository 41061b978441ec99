"""Searches by Optuna, in memory."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import optuna
from benchmarks.search.problems import BATCH, Function, Table
from benchmarks.search.spaces import SpaceProblem
from benchmarks.search.trainings import EPOCHS, FACTOR, GRACE, RANGES
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import HyperbandPruner, MedianPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import BaseSampler, NSGAIISampler, TPESampler

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)

_RUNGS = (GRACE, GRACE * FACTOR)
PRUNERS = {
    "no pruner": (NopPruner, ()),
    "successive halving": (partial(SuccessiveHalvingPruner, GRACE, FACTOR), _RUNGS),
    "Hyperband": (partial(HyperbandPruner, GRACE, EPOCHS, FACTOR), _RUNGS),
    "median pruner": (MedianPruner, range(GRACE, EPOCHS, GRACE)),
}
"""Each with the epochs at which it is asked."""


def tpe(seed: int, sample: int = 10) -> BaseSampler:
    return TPESampler(seed=seed, n_startup_trials=sample, multivariate=True, constant_liar=True)


def grouped_tpe(seed: int) -> BaseSampler:
    """Without `group`, a multivariate TPE models each conditional parameter alone."""
    return TPESampler(seed=seed, n_startup_trials=10, multivariate=True, group=True, constant_liar=True)


def nsga(seed: int) -> BaseSampler:
    """Its default population of 50 would never reach a second generation in 50 evaluations."""
    return NSGAIISampler(seed=seed, population_size=10)


def search_table(table: Table, sampler: BaseSampler, metrics: int = 1, sample: int = 10) -> list[int]:
    """Numbers are offered by rank. A repeated or absent suggestion goes to the nearest unmeasured row."""
    is_category = np.array([isinstance(levels[0], str) for levels in table.levels.values()])
    tops = table.codes.max(axis=0)
    space = {
        name: CategoricalDistribution(range(top + 1)) if category else IntDistribution(0, top)
        for name, category, top in zip(table.levels, is_category, tops.tolist(), strict=True)
    }
    study, rows = optuna.create_study(directions=["maximize"] * metrics, sampler=sampler), []
    ties = np.random.default_rng(0)
    for size in _batches(sample, 50):
        for trial in [study.ask(space) for _ in range(size)]:
            gaps = np.abs(table.codes - [trial.params[name] for name in space])
            distance = np.where(is_category, gaps > 0, (gaps / tops) ** 2).sum(axis=1)
            distance += 1e-9 * ties.random(len(distance))
            distance[rows] = np.inf
            rows.append(int(distance.argmin()))
            study.tell(trial, table.gains[rows[-1], :metrics].tolist())
    return rows


def search_function(function: Function, sampler: BaseSampler) -> float:
    """The least value found."""
    space = {f"x{index}": FloatDistribution(*bounds) for index, bounds in enumerate(function.bounds)}
    study = optuna.create_study(sampler=sampler)
    for size in _batches(10, 100):
        for trial in [study.ask(space) for _ in range(size)]:
            study.tell(trial, function.measure(*(trial.params[name] for name in space)))
    return study.best_value


def search_space(problem: SpaceProblem, sampler: BaseSampler) -> float:
    """The greatest gain in 50 evaluations."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for size in _batches(10, 50):
        asked = [(trial, problem.suggest(trial)) for trial in (study.ask() for _ in range(size))]
        for trial, params in asked:
            study.tell(trial, problem.gain(params))
    return study.best_value


class TrainingSearch:
    """TPE with one of `PRUNERS`, as a `Peer` of a training."""

    def __init__(self, pruner: str, seed: int) -> None:
        self._space = {
            name: (IntDistribution if one.integer else FloatDistribution)(one.min, one.max, log=one.log)
            for name, one in RANGES.items()
        }
        make, self._judged_at = PRUNERS[pruner]
        # Hyperband assigns trials to brackets by the study's name.
        self._study = optuna.create_study(
            study_name=str(seed), direction="maximize", sampler=tpe(seed), pruner=make()
        )

    def ask(self) -> tuple[optuna.Trial, dict[str, float]]:
        trial = self._study.ask(self._space)
        return trial, trial.params

    def stops(self, trial: optuna.Trial, epoch: int, accuracy: float) -> bool:
        if epoch == EPOCHS:
            self._study.tell(trial, accuracy)
        elif epoch in self._judged_at:
            trial.report(accuracy, epoch)
            if trial.should_prune():
                self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                return True
        return False


def _batches(sample: int, evaluations: int) -> Iterator[int]:
    yield sample
    yield from [BATCH] * ((evaluations - sample) // BATCH)
