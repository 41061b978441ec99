"""Problems that are not tables: conditional parameters, many switches, and a mixture."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import optuna
from benchmarks.search.problems import Table
from benchmarks.search.trainings import REFERENCE_OPTIONS, draw
from numpy.typing import NDArray

from trialfleet_core.space.options import Range

Params = Mapping[str, Any]
XGBOOST_TASKS = ("12", "1501", "16", "40499")
_BOOSTERS, _TREES = ["gblinear", "gbtree", "dart"], ["gbtree", "dart"]
_IMPUTERS = ["impute.mean", "impute.median", "impute.hist"]
_XGBOOST = {
    "nrounds": (Range(7, 2981, log=True, integer=True), _BOOSTERS),
    "eta": (Range(0.000912, 1.0, log=True), _TREES),
    "gamma": (Range(0.0000454, 7.389, log=True), _TREES),
    "lambda": (Range(0.000912, 1096.0, log=True), _BOOSTERS),
    "alpha": (Range(0.000912, 1096.0, log=True), _BOOSTERS),
    "subsample": (Range(0.1, 1.0), _BOOSTERS),
    "max_depth": (Range(1, 15, integer=True), _TREES),
    "min_child_weight": (Range(2.719, 148.4, log=True), _TREES),
    "colsample_bytree": (Range(0.01, 1.0), _TREES),
    "colsample_bylevel": (Range(0.01, 1.0), _TREES),
    "rate_drop": (Range(0.0, 1.0), ["dart"]),
    "skip_drop": (Range(0.0, 1.0), ["dart"]),
}
"""Each number's range and the boosters that have it, in the order in which the model takes them."""
_WHOLE_DATA_AND_FOLDS = (1, 10)
_SWITCHES, _IMPORTANT, _PAIRS = 40, 8, 6


@dataclass(frozen=True)
class SpaceProblem:
    name: str
    options: Mapping[str, Any]
    """The study's `[options]`."""
    suggest: Callable[[optuna.Trial], Params]
    """The same space, as an Optuna user writes it."""
    gain: Callable[[Params], float]
    """More is better."""
    best: float
    median: float

    def regret(self, gain: float) -> float:
        return 100 * (self.best - gain) / (self.best - self.median)


def xgboost(data: Path, task: str) -> SpaceProblem:
    """YAHPO Gym's surrogate of XGBoost's accuracy. The best and the median are those of random options."""
    folder, settings = data / "yahpo" / "rbv2_xgboost", onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    codes = json.loads((folder / "encoding.json").read_bytes())

    def accuracies(options: list[Params]) -> NDArray[np.float32]:
        categories = [
            [codes["task_id"][task], codes["booster"][booster], codes["num.impute.selected.cpo"][imputer]]
            for booster, imputer in ((one["booster"], one["imputer"]) for one in options)
        ]
        numbers = [[*(one.get(name, 0) for name in _XGBOOST), *_WHOLE_DATA_AND_FOLDS] for one in options]
        inputs = {"x_cat": np.array(categories, np.int32), "x_cont": np.array(numbers, np.float32)}
        return model.run(None, inputs)[0][:, 0]

    reference = accuracies(_random_xgboost_options())
    grid = {
        name: {"min": span.min, "max": span.max, "log": span.log, "integer": span.integer}
        | ({} if boosters == _BOOSTERS else {"when": {"booster": boosters}})
        for name, (span, boosters) in _XGBOOST.items()
    }
    return SpaceProblem(
        f"xgboost {task}",
        {"grid": {"booster": _BOOSTERS, "imputer": _IMPUTERS, **grid}},
        _suggest_xgboost,
        lambda params: float(accuracies([params])[0]),
        float(reference.max()),
        float(np.median(reference)),
    )


def _random_xgboost_options() -> list[Params]:
    rng = np.random.default_rng(0)
    numbers = {name: draw(span, rng, REFERENCE_OPTIONS) for name, (span, _) in _XGBOOST.items()}
    chosen = zip(
        *(rng.choice(one, REFERENCE_OPTIONS).tolist() for one in (_BOOSTERS, _IMPUTERS)), strict=True
    )
    return [
        {"booster": booster, "imputer": imputer}
        | {name: numbers[name][row] for name, (_, boosters) in _XGBOOST.items() if booster in boosters}
        for row, (booster, imputer) in enumerate(chosen)
    ]


def _suggest_xgboost(trial: optuna.Trial) -> Params:
    booster = trial.suggest_categorical("booster", _BOOSTERS)
    trial.suggest_categorical("imputer", _IMPUTERS)
    for name, (span, boosters) in _XGBOOST.items():
        if booster in boosters:
            (trial.suggest_int if span.integer else trial.suggest_float)(
                name, span.min, span.max, log=span.log
            )
    return trial.params


def switches() -> SpaceProblem:
    """A running time that 8 of 40 switches multiply, alone and in 6 pairs. The rest change it by about 1%."""
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 0.01, _SWITCHES)
    effects[:_IMPORTANT] = rng.choice([-0.6, 0.6], _IMPORTANT) * 0.75 ** np.arange(_IMPORTANT)
    pairs = [(*rng.choice(_IMPORTANT, 2, replace=False), rng.normal(0, 0.25)) for _ in range(_PAIRS)]
    names = [f"s{number}" for number in rng.permutation(_SWITCHES)]

    def gains(on: NDArray[np.integer]) -> NDArray[np.float64]:
        return -np.exp(on @ effects + sum(effect * on[:, a] * on[:, b] for a, b, effect in pairs))

    rest_at_best = effects[_IMPORTANT:] < 0
    contenders = np.array([[*first, *rest_at_best] for first in product((0, 1), repeat=_IMPORTANT)])
    return SpaceProblem(
        f"{_SWITCHES} switches",
        {"grid": {name: [False, True] for name in sorted(names)}},
        lambda trial: {name: trial.suggest_categorical(name, [False, True]) for name in names},
        lambda params: float(gains(np.array([[params[name] for name in names]], np.intp))[0]),
        float(gains(contenders).max()),
        float(np.median(gains(rng.integers(0, 2, (REFERENCE_OPTIONS, _SWITCHES))))),
    )


def mixture(data: Path) -> SpaceProblem:
    """`oer_catalyst` as six shares that sum to 1. A mixture has the value of the nearest measured one."""
    table = Table.read(data, "oer_catalyst")
    names, measured, gains = list(table.levels), np.array(list(table.rows)), table.gains[:, 0]

    def gain(params: Params) -> float:
        distances = np.square(measured - [params[name] for name in names]).sum(axis=1)
        return float(gains[distances.round(9).argmin()])

    def suggest(trial: optuna.Trial) -> Params:
        # Optuna has no equality constraints. Normalised exponential draws are uniform over the mixtures.
        weights = -np.log([trial.suggest_float(name, 1e-9, 1) for name in names])
        return dict(zip(names, weights / weights.sum(), strict=True))

    options = {
        "grid": {name: {"min": 0, "max": 1, "step": 0.1} for name in names},
        "constraints": [f"{' + '.join(names)} == 1"],
    }
    return SpaceProblem("oer_catalyst mixture", options, suggest, gain, gains.max(), np.median(gains))
