"""Searches by trialfleet as a user runs it: a study file, the command line and the ledger."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from benchmarks.search import functions
from benchmarks.search.problems import BATCH, GOALS, Function, Table

from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History


@dataclass(frozen=True)
class Run:
    folder: Path
    id: str
    replicates: list[list[dict[str, Any]]]
    """The exported evaluations of each replicate, which stands for one seed of a peer."""
    cpu_seconds: float
    """For one replicate: the whole `run` process, start-up and ledger included."""

    @classmethod
    def of(cls, folder: Path, tables: str, seeds: range, sample: int, evaluations: int) -> Self:
        folder.mkdir(exist_ok=True)
        design = f"sample = {sample}\nbatch = {BATCH}\nrounds = {(evaluations - sample) // BATCH}"
        (folder / "study.toml").write_text(
            f'name = "benchmark"\nseed = {seeds.start}\n{tables}\n'
            f'[design]\n{design}\nreplicates = {len(seeds)}\narms = ["memory"]\n'
        )
        before = _children_cpu()
        run = json.loads(_trialfleet(folder, "run", "study.toml", "--json", "--workers", "1"))["run"]
        cpu_seconds = _children_cpu() - before
        replicates = defaultdict(list)
        for line in map(json.loads, _trialfleet(folder, "export", run, "--format", "jsonl").splitlines()):
            replicates[line["replicate"]].append(line)
        assert [len(lines) for lines in replicates.values()] == [evaluations] * len(seeds)
        return cls(folder, run, [replicates[index] for index in range(len(seeds))], cpu_seconds / len(seeds))

    def rows(self, table: Table) -> list[list[int]]:
        return [[table.row(line["params"]) for line in lines] for lines in self.replicates]

    def coverage(self, table: Table) -> list[float]:
        """For each replicate, the share of its picks whose outcome was inside p10 to p90."""
        metric, inside = next(iter(GOALS[table.name])), defaultdict(list)
        truth = {int(one["option"], 16): one["metrics"][metric] for lines in self.replicates for one in lines}
        with Ledger(f"sqlite:///{self.folder}/.trialfleet/ledger.db") as ledger:
            for made in History(ledger, ledger.run(self.id)).forecasts():
                low, _, high = made.forecast.quantiles[:, 0].T
                values = np.array([truth[number] for number in made.ids.tolist()])
                inside[made.position.replicate].extend((low <= values) & (values <= high))
        return [*map(np.mean, inside.values())]


def search_table(folder: Path, table: Table, seeds: range, metrics: int = 1, sample: int = 10) -> Run:
    """Fifty evaluations, guided by the first `metrics` metrics."""
    goals, file = list(GOALS[table.name].items()), json.dumps(str(table.path))
    used = "\n".join(f'{name} = "{goal}"' for name, goal in goals[:metrics])
    tables = (
        f"[options]\nfile = {file}\nignore = {json.dumps([name for name, _ in goals[metrics:]])}\n"
        f'[metrics]\n{used}\n[evaluator]\nkind = "table"\nfile = {file}'
    )
    return Run.of(folder / f"{table.name}-{metrics}-{sample}", tables, seeds, sample, 50)


def search_function(folder: Path, function: Function, seeds: range) -> Run:
    """A hundred evaluations, each by a program."""
    name = function.measure.__name__
    (folder / name).mkdir()
    shutil.copy(functions.__file__, folder / name)
    grid = "\n".join(
        f"x{i} = {{ min = {low}, max = {high} }}" for i, (low, high) in enumerate(function.bounds)
    )
    command = [
        sys.executable,
        "-IS",
        "functions.py",
        name,
        *(f"{{x{i}}}" for i in range(len(function.bounds))),
    ]
    tables = (
        f'[options.grid]\n{grid}\n[metrics]\nvalue = "min"\n'
        f'[evaluator]\nkind = "command"\ncommand = {json.dumps(command)}\nfiles = ["functions.py"]'
    )
    return Run.of(folder / name, tables, seeds, 10, 100)


def _trialfleet(folder: Path, *arguments: str) -> str:
    # The user's own ledger and fleet must stay out of it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRIALFLEET_")}
    command = [sys.executable, "-m", "trialfleet", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"trialfleet {arguments[0]} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def _children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system
