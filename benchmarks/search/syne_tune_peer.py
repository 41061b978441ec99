"""Syne Tune's `ASHACQR`: successive halving, with boosted quantile trees fitted to each last value.

It is not in the `peers` group, because it requires XGBoost's large build for GPUs. Install it so:

    pip install --no-deps syne-tune
    pip install xgboost-cpu scikit-learn statsmodels pandas dill tqdm sortedcontainers huggingface_hub
"""

from datetime import UTC, datetime
from itertools import count
from typing import Any

import numpy as np
from benchmarks.search.trainings import EPOCHS, FACTOR, GRACE, RANGES
from syne_tune import config_space
from syne_tune.backend.trial_status import Trial
from syne_tune.optimizer.baselines import ASHACQR

_DOMAINS = {
    (False, False): config_space.uniform,
    (False, True): config_space.loguniform,
    (True, False): config_space.randint,
    (True, True): config_space.lograndint,
}


class SyneTune:
    def __init__(self, seed: int) -> None:
        np.random.seed(seed)  # its domains draw from NumPy's global generator
        space = {
            name: _DOMAINS[bool(one.integer), bool(one.log)](one.min, one.max) for name, one in RANGES.items()
        }
        self._scheduler = ASHACQR(
            space, "accuracy", "epoch", EPOCHS, False, seed, grace_period=GRACE, reduction_factor=FACTOR
        )
        self._numbers = count()

    def ask(self) -> tuple[Any, dict[str, float]]:
        trial = Trial(next(self._numbers), self._scheduler.suggest().config, datetime.now(UTC))
        self._scheduler.on_trial_add(trial)
        return trial, trial.config

    def stops(self, trial: Any, epoch: int, accuracy: float) -> bool:
        return self._scheduler.on_trial_result(trial, {"epoch": epoch, "accuracy": accuracy}) == "STOP"
