"""The tasks, their mutator and the count of evaluations. The peers import this, so it needs no package.

A program is lines of the form `name = number number ...`.
"""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev

Program = dict[str, list[float]]


def parsed(text: str) -> Program:
    lines = (line.partition(" = ") for line in text.splitlines())
    return {name: [float(value) for value in values.split()] for name, found, values in lines if found}


def written(program: Program) -> str:
    return "".join(
        f"{name} = {' '.join(f'{one:.6g}' for one in values)}\n" for name, values in program.items()
    )


class Task(ABC):
    cases: Sequence[str] = ("all",)
    features: Sequence[str]
    parents: str
    """The value of `[evolve] parents` that the manual advises for such a task."""
    start: str

    @abstractmethod
    def measure(self, program: Program) -> tuple[list[float], list[float]]:
        """The score on each case, whose mean is the program's score, and the value of each feature."""

    @abstractmethod
    def change(self, program: Program, failing: Sequence[str], draw: random.Random) -> None: ...

    def evaluate(self, text: str) -> tuple[dict[str, float], dict[str, float]]:
        scores, features = self.measure(parsed(text))
        return dict(zip(self.cases, scores, strict=True)), dict(zip(self.features, features, strict=True))

    def mutate(self, text: str, shown: Iterable[tuple[str, float]], draw: random.Random) -> str:
        """`shown` are the parent's scores on the cases that the tool shows to its model."""
        self.change(program := parsed(text), sorted({name for name, score in shown if score < 1}), draw)
        return written(program)


def _moved(values: Sequence[float], deviation: float, draw: random.Random) -> list[float]:
    return [min(max(value + draw.gauss(0, deviation), 0), 1) for value in values]


class Deceptive(Task):
    """A point in the unit square. Every small step uphill leads to a peak of 0.6; that of 1 is far off."""

    features, parents, start = ("x", "y"), "archive", "point = 0.3 0.3\n"

    def measure(self, program: Program) -> tuple[list[float], list[float]]:
        near, far = (math.dist(program["point"], peak) for peak in ((0.2, 0.2), (0.75, 0.7)))
        return [max(0.6 - 0.5 * near, 1 - 3 * far)], program["point"]

    def change(self, program: Program, failing: Sequence[str], draw: random.Random) -> None:
        program["point"] = _moved(program["point"], 0.08, draw)


class Circles(Task):
    """The centres of 26 circles in the unit square. The score is the sum of radii that fit around them."""

    features, parents = ("largest", "spread"), "best"
    start = written(
        {
            f"c{n}": [0.5 + radius * math.cos(2.4 * n), 0.5 + radius * math.sin(2.4 * n)]
            for n in range(26)
            for radius in [0.4 * math.sqrt(n / 25)]
        }
    )

    def measure(self, program: Program) -> tuple[list[float], list[float]]:
        centres = list(program.values())
        walls = [min(x, y, 1 - x, 1 - y) for x, y in centres]
        gaps = [
            [math.dist(one, other) if one is not other else math.inf for other in centres] for one in centres
        ]
        radii = [min(wall, min(row) / 2) for wall, row in zip(walls, gaps, strict=True)]
        for n, row in enumerate(gaps):
            radii[n] = min(walls[n], *(gap - radius for gap, radius in zip(row, radii, strict=True)))
        return [sum(radii)], [max(radii), pstdev(radii)]

    def change(self, program: Program, failing: Sequence[str], draw: random.Random) -> None:
        name = draw.choice(list(program))
        program[name] = _moved(program[name], draw.choice([0.01, 0.03, 0.1]), draw)


class Fixes(Task):
    """Each of 12 cases needs two settings of its own to be right. A half-made fix breaks the next case."""

    cases = tuple(f"case{n}" for n in range(12))
    features, parents = ("passing", "edited"), "pareto"
    start = written({f"{case}{part}": [0] for case in cases for part in "ab"})

    def measure(self, program: Program) -> tuple[list[float], list[float]]:
        right = [
            sum(program[case + part] == [1 + (n + offset) % 3] for offset, part in enumerate("ab"))
            for n, case in enumerate(self.cases)
        ]
        scores = [(0.4, 0.6, 1)[own] - 0.3 * (right[n - 1] == 1) for n, own in enumerate(right)]
        return scores, [scores.count(1), sum(values != [0] for values in program.values())]

    def change(self, program: Program, failing: Sequence[str], draw: random.Random) -> None:
        name = draw.choice(failing or self.cases) + draw.choice("ab")
        program[name] = [draw.choice([value for value in (1, 2, 3) if [value] != program[name]])]


TASKS: dict[str, Task] = {"deceptive": Deceptive(), "circles": Circles(), "fixes": Fixes()}


@dataclass
class Meter:
    """It counts what any tool evaluates. Evaluating a program on a case again is free, as is the start."""

    task: Task
    budget: int
    _run: dict[str, set[str]] = field(default_factory=dict)
    _case_runs: int = 0
    best: float = -math.inf
    """The best score of a program that was run on every case, among the first `budget` programs."""
    best_by_case_runs: float = -math.inf
    """The same, for as many runs of a case as `budget` programs need if each is run on every case."""

    def record(self, text: str, cases: Iterable[str]) -> None:
        done = self._run.setdefault(text := written(parsed(text)), set())
        new = set(cases) - done
        done |= new
        self._case_runs += len(new)
        if new and len(done) == len(self.task.cases):
            score = fmean(self.task.evaluate(text)[0].values())
            self.best = max(self.best, score) if len(self._run) <= self.budget + 1 else self.best
            if self._case_runs <= (self.budget + 1) * len(done):
                self.best_by_case_runs = max(self.best_by_case_runs, score)

    @property
    def spent(self) -> bool:
        return self._case_runs >= (self.budget + 1) * len(self.task.cases)
