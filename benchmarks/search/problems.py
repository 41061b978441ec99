"""What is searched, and how a search is scored. Nothing here imports trialfleet, so peers can use it."""

import csv
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from benchmarks.search.functions import branin, hartmann6
from numpy.typing import NDArray

BATCH = 5
GOALS = {
    "direct_arylation": {"yield": "max"},
    "buchwald_hartwig": {"yield": "max"},
    "crossed_barrel": {"toughness": "max"},
    "oer_catalyst": {"overpotential": "min"},
    "storm_wordcount": {"latency": "min", "throughput": "max"},
    "x264": {"performance": "min"},
    "vpx_encoder": {"performance": "min", "energy": "min", "cpu": "min"},
}

Level = str | float


@dataclass(frozen=True)
class Function:
    measure: Callable[..., float]
    bounds: Sequence[tuple[float, float]]
    optimum: float


FUNCTIONS = (
    Function(branin, [(-5, 10), (0, 15)], 5 / (4 * math.pi)),
    Function(hartmann6, [(0, 1)] * 6, -3.32236801),
)


@dataclass(frozen=True, eq=False)
class Table:
    """`codes[row, p]` indexes the sorted levels of parameter `p`. In `gains`, more is better."""

    path: Path
    levels: Mapping[str, Sequence[Level]]
    codes: NDArray[np.intp]
    gains: NDArray[np.float64]
    rows: Mapping[tuple[Level, ...], int]

    @classmethod
    def read(cls, data: Path, name: str) -> Self:
        path = (data / "tables" / f"{name}.csv").resolve()
        with path.open(newline="", encoding="utf-8") as file:
            columns = {head: _typed(cells) for head, *cells in zip(*csv.reader(file), strict=True)}
        signs = [1 if goal == "max" else -1 for goal in GOALS[name].values()]
        gains = np.array([columns.pop(metric) for metric in GOALS[name]]).T * signs
        levels = {head: sorted(set(cells)) for head, cells in columns.items()}
        codes = np.array([list(map(levels[head].index, cells)) for head, cells in columns.items()]).T
        rows = {values: row for row, values in enumerate(zip(*columns.values(), strict=True))}
        return cls(path, levels, codes, gains, rows)

    @property
    def name(self) -> str:
        return self.path.stem

    def row(self, params: Mapping[str, object]) -> int:
        return self.rows[tuple(params[name] for name in self.levels)]

    def gain(self, params: Mapping[str, object]) -> float:
        return float(self.gains[self.row(params), 0])

    def regret(self, rows: Sequence[int]) -> float:
        """How far the best of `rows` is from the optimum, as a percentage of the median's distance."""
        first = self.gains[:, 0]
        return float(100 * (first.max() - first[list(rows)].max()) / (first.max() - np.median(first)))

    def random_regret(self, count: int) -> float:
        """The exact mean for `count` rows drawn without replacement."""
        order, size = np.argsort(-self.gains[:, 0]), len(self.gains)
        chances = [math.comb(size - 1 - rank, count - 1) / math.comb(size, count) for rank in range(size)]
        return sum(chance * self.regret([row]) for chance, row in zip(chances, order, strict=True))


def _typed(cells: Sequence[str]) -> Sequence[Level]:
    try:
        return [float(cell) for cell in cells]
    except ValueError:
        return cells
