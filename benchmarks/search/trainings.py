"""Trainings of a neural network, as predicted by YAHPO Gym's surrogate model of LCBench."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from trialfleet_core.space.options import Range

TASKS = ("167168", "189873", "189906")
_EPOCHS = 52
_REFERENCE_OPTIONS = 20_000

RANGES = {
    "batch_size": Range(16, 512, log=True, integer=True),
    "learning_rate": Range(1e-4, 0.1, log=True),
    "momentum": Range(0.1, 0.99),
    "weight_decay": Range(1e-5, 0.1),
    "num_layers": Range(1, 5, integer=True),
    "max_units": Range(64, 1024, log=True, integer=True),
    "max_dropout": Range(0.0, 1.0),
}
"""In the order in which the model takes them."""


def _draw(span: Range, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
    ends = np.array([span.min - span.integer / 2, span.max + span.integer / 2])
    values = np.exp(rng.uniform(*np.log(ends), count)) if span.log else rng.uniform(*ends, count)
    return values.round() if span.integer else values


class Training:
    """One task. Random options set its unit of time, and the best and median accuracy that regret uses."""

    def __init__(self, data: Path, task: str) -> None:
        self.name, folder = f"lcbench {task}", data / "yahpo" / "lcbench"
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self._model = onnxruntime.InferenceSession(folder / "model.onnx", settings)
        self._code = json.loads((folder / "encoding.json").read_bytes())["OpenML_task_id"][task]
        rng = np.random.default_rng(0)
        options = np.column_stack([_draw(one, rng, _REFERENCE_OPTIONS) for one in RANGES.values()])
        seconds, accuracy = self._predict(options)
        self._unit, self._best, self._median = seconds.mean(), accuracy.max(), np.median(accuracy)

    def measure(self, params: Mapping[str, float]) -> tuple[float, float]:
        """The final validation accuracy, and how many units of time the training takes."""
        seconds, accuracy = self._predict(np.array([[params[name] for name in RANGES]]))
        return float(accuracy[0]), float(seconds[0] / self._unit)

    def regret(self, finished: list[tuple[float, float]], time: float) -> float:
        """`finished` has each training's end and accuracy. Before the first ends, regret is the median's."""
        best = max((accuracy for ended, accuracy in finished if ended <= time), default=self._median)
        return float(100 * (self._best - best) / (self._best - self._median))

    def _predict(self, options: NDArray[np.float64]) -> NDArray[np.float64]:
        inputs = {
            "x_cat": np.full((len(options), 1), self._code, np.int32),
            "x_cont": np.insert(options, 0, _EPOCHS, axis=1).astype(np.float32),
        }
        return self._model.run(None, inputs)[0][:, :2].T.astype(np.float64)
