"""Trainings of a neural network, as predicted by YAHPO Gym's surrogate model of LCBench."""

import heapq
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from trialfleet_core.space.options import Range

TASKS = ("167168", "189873", "189906")
EPOCHS = 52
GRACE, FACTOR = 6, 3
"""Every search that prunes by halving judges at epochs 6 and 18."""
REFERENCE_OPTIONS = 20_000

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


def draw(span: Range, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
    ends = np.array([span.min - span.integer / 2, span.max + span.integer / 2])
    values = np.exp(rng.uniform(*np.log(ends), count)) if span.log else rng.uniform(*ends, count)
    return values.round() if span.integer else values


class Finished(NamedTuple):
    time: float
    accuracy: float
    epochs: int
    """How many epochs the search had trained by then, in all."""


class Peer(Protocol):
    def ask(self) -> tuple[Any, Mapping[str, float]]:
        """A new trial, and its parameters."""

    def stops(self, trial: Any, epoch: int, accuracy: float) -> bool:
        """Take an epoch's accuracy, and say whether to prune."""


class Training:
    """One task. Random options set its unit of time, and the best and median accuracy that regret uses."""

    def __init__(self, data: Path, task: str) -> None:
        self.name, folder = f"lcbench {task}", data / "yahpo" / "lcbench"
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self._model = onnxruntime.InferenceSession(folder / "model.onnx", settings)
        self._code = json.loads((folder / "encoding.json").read_bytes())["OpenML_task_id"][task]
        rng = np.random.default_rng(0)
        options = np.column_stack([draw(one, rng, REFERENCE_OPTIONS) for one in RANGES.values()])
        seconds, accuracy = self._predict(options)
        self._unit, self._best, self._median = seconds.mean(), accuracy.max(), np.median(accuracy)

    def measure(self, params: Mapping[str, float]) -> tuple[float, float]:
        """The final validation accuracy, and how many units of time the training takes."""
        seconds, accuracy = self._predict(np.array([[params[name] for name in RANGES]]))
        return float(accuracy[0]), float(seconds[0] / self._unit)

    def curve(self, params: Mapping[str, float]) -> tuple[list[float], float]:
        """The same with the accuracy after each epoch. All epochs are taken to last equally long."""
        option = np.array([[params[name] for name in RANGES]] * EPOCHS)
        seconds, accuracy = self._predict(option, np.arange(1, EPOCHS + 1))
        return accuracy.tolist(), float(seconds[-1] / self._unit)

    def searched_by(self, peer: Peer, slots: int, until: float) -> list[Finished]:
        """A slot that comes free asks the peer for the next training at once."""
        running: list[tuple[float, int, int, Any, list[float], float]] = []
        now, epochs, started, finished = 0.0, 0, 0, []
        while now < until:
            while len(running) < slots:
                trial, params = peer.ask()
                curve, units = self.curve(params)
                started += 1
                heapq.heappush(running, (now + units / EPOCHS, started, 1, trial, curve, units / EPOCHS))
            now, number, epoch, trial, curve, each = heapq.heappop(running)
            epochs, stops = epochs + 1, peer.stops(trial, epoch, curve[epoch - 1])
            if epoch == EPOCHS:
                finished.append(Finished(now, curve[-1], epochs))
            elif not stops:
                heapq.heappush(running, (now + each, number, epoch + 1, trial, curve, each))
        return finished

    def regret(self, finished: Iterable[Finished]) -> float:
        """Until a training has finished, it is the median's."""
        best = max((one.accuracy for one in finished), default=self._median)
        return float(100 * (self._best - best) / (self._best - self._median))

    def _predict(self, options: NDArray[np.float64], epochs: Any = EPOCHS) -> NDArray[np.float64]:
        inputs = {
            "x_cat": np.full((len(options), 1), self._code, np.int32),
            "x_cont": np.insert(options, 0, epochs, axis=1).astype(np.float32),
        }
        return self._model.run(None, inputs)[0][:, :2].T.astype(np.float64)
