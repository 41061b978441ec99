"""Each comparison, as the rows of a table. The first row is the heading."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from benchmarks.search import in_memory, optuna_peer, product, spaces
from benchmarks.search.problems import FUNCTIONS, GOALS, Table
from numpy.typing import NDArray

from trialfleet_core.stats.pareto import hypervolume

Rows = Iterator[Sequence[str]]


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values))))

    @classmethod
    def across(cls, parts: Sequence["Estimate"]) -> Self:
        """The mean of independent estimates."""
        errors = [part.error for part in parts]
        return cls(float(np.mean([part.mean for part in parts])), float(np.linalg.norm(errors)) / len(parts))

    def __format__(self, digits: str) -> str:
        return f"{self.mean:{digits}} ± {self.error:{digits}}"


@dataclass(frozen=True)
class Comparisons:
    data: Path
    scratch: Path
    seeds: range
    names: Sequence[str]

    @cached_property
    def tables(self) -> dict[str, Table]:
        return {name: Table.read(self.data, name) for name in self.names}

    @cached_property
    def runs(self) -> dict[str, product.Run]:
        return {
            name: product.search_table(self.scratch, one, self.seeds) for name, one in self.tables.items()
        }

    def regret(self) -> Rows:
        yield "table", "random", "Optuna TPE", "trialfleet", "TPE CPU s", "trialfleet CPU s"
        chance, theirs, ours, cpu = [], [], [], []
        for name, table in self.tables.items():
            ours.append(self._regret(table))
            start = time.process_time()
            found = [optuna_peer.search_table(table, optuna_peer.tpe(seed)) for seed in self.seeds]
            cpu.append(((time.process_time() - start) / len(self.seeds), self.runs[name].cpu_seconds))
            theirs.append(Estimate.of([*map(table.regret, found)]))
            chance.append(table.random_regret(50))
            yield name, *_cells(".2f", chance[-1], theirs[-1], ours[-1], *cpu[-1])
        means = np.mean(chance), Estimate.across(theirs), Estimate.across(ours), *np.mean(cpu, axis=0)
        yield "mean", *_cells(".2f", *means)

    def baybe(self, python: str, seeds: int) -> Rows:
        yield "table", "BayBE", "trialfleet", "BayBE CPU s", "trialfleet CPU s"
        theirs, ours, cpu = [], [], []
        for name in (name for name in self.names if name in list(GOALS)[:4]):
            table = self.tables[name]
            command = [python, "-m", "benchmarks.search.baybe_peer", str(self.data), name]
            found = [json.loads(subprocess.check_output([*command, str(s)])) for s in self.seeds[:seeds]]
            theirs.append(Estimate.of([table.regret(one["rows"]) for one in found]))
            ours.append(self._regret(table))
            cpu.append((np.mean([one["cpu_seconds"] for one in found]), self.runs[name].cpu_seconds))
            yield name, *_cells(".2f", theirs[-1], ours[-1], *cpu[-1])
        yield "mean", *_cells(".2f", Estimate.across(theirs), Estimate.across(ours), *np.mean(cpu, axis=0))

    def arylation(self) -> Rows:
        yield "optimiser", "mean best yield"
        table = Table.read(self.data, "direct_arylation")
        theirs = [optuna_peer.search_table(table, optuna_peer.tpe(seed, 5), sample=5) for seed in self.seeds]
        ours = product.search_table(self.scratch, table, self.seeds, sample=5).rows(table)
        for name, found in (("Optuna TPE", theirs), ("trialfleet", ours)):
            yield name, f"{Estimate.of([table.gains[rows, 0].max() for rows in found]):.2f}"

    def ranges(self) -> Rows:
        yield "function", "Optuna TPE", "trialfleet", "TPE median", "trialfleet median"
        for function in FUNCTIONS:
            theirs = [optuna_peer.search_function(function, optuna_peer.tpe(seed)) for seed in self.seeds]
            run = product.search_function(self.scratch, function, self.seeds)
            ours = [min(line["metrics"]["value"] for line in lines) for lines in run.replicates]
            regrets = np.array([theirs, ours]) - function.optimum
            figures = *map(Estimate.of, regrets), *np.median(regrets, axis=1)
            yield function.measure.__name__, *_cells(".5f", *figures)

    def hypervolume(self) -> Rows:
        yield "table", "reference", "Optuna TPE", "Optuna NSGA-II", "trialfleet"
        for name, table in self.tables.items():
            if (metrics := len(GOALS[name])) == 1:
                continue
            searches = [
                [optuna_peer.search_table(table, sampler(seed), metrics) for seed in self.seeds]
                for sampler in (optuna_peer.tpe, optuna_peer.nsga)
            ]
            searches.append(product.search_table(self.scratch, table, self.seeds, metrics).rows(table))
            for label, corner in (
                ("median", np.median(table.gains, axis=0)),
                ("worst", table.gains.min(axis=0)),
            ):
                whole = hypervolume(table.gains, corner)
                shares = [
                    [100 * hypervolume(table.gains[r], corner) / whole for r in one] for one in searches
                ]
                yield name, label, *_cells(".2f", *map(Estimate.of, shares))

    def coverage(self) -> Rows:
        yield "table", "of picks"
        parts = []
        for name, table in self.tables.items():
            parts.append(Estimate.of(100 * np.array(self.runs[name].coverage(table))))
            yield name, f"{parts[-1]:.1f}"
        yield "mean", f"{Estimate.across(parts):.1f}"

    def spaces(self) -> Rows:
        yield "problem", "Optuna TPE", "`gp` 1", "`gp` 2", "inside p10 to p90", "CPU s"
        problems = [spaces.xgboost(self.data, task) for task in spaces.XGBOOST_TASKS]
        for problem in (*problems, spaces.switches(), spaces.mixture(self.data)):
            theirs = [optuna_peer.search_space(problem, optuna_peer.grouped_tpe(seed)) for seed in self.seeds]
            ours = self._by_version(problem.options, problem.gain)
            regrets = (Estimate.of(problem.regret(np.array(best))) for best in (theirs, *ours[:, :, 0]))
            yield problem.name, *_cells(".2f", *regrets), *_coverage_and_cpu(ours)

    def versions(self) -> Rows:
        yield "table", "inside p10 to p90", "CPU s"
        found = []
        for name, table in self.tables.items():
            options = {"file": str(table.path), "ignore": list(GOALS[name])}
            found.append(self._by_version(options, table.gain))
            yield name, *_coverage_and_cpu(found[-1])
        yield "mean", *_coverage_and_cpu(np.mean(found, axis=0))

    def _by_version(self, options: Mapping[str, Any], gain: Callable[[Any], float]) -> NDArray[np.float64]:
        """The axes are the version of `gp`, the seed, and the fields of `Searched`."""
        return np.array(
            [
                [in_memory.search(options, gain, seed, one) for seed in self.seeds]
                for one in in_memory.VERSIONS
            ]
        )

    def _regret(self, table: Table) -> Estimate:
        return Estimate.of([*map(table.regret, self.runs[table.name].rows(table))])


def _coverage_and_cpu(by_version: NDArray[np.float64]) -> list[str]:
    _, coverage, cpu_seconds = by_version.mean(axis=1).T
    return [", ".join(_cells(".0f", *coverage)), ", ".join(_cells(".2f", *cpu_seconds))]


def _cells(digits: str, *figures: Estimate | float) -> list[str]:
    return [format(figure, digits) for figure in figures]
