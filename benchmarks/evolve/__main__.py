"""Prints the table of docs/evolve-populations.md."""

import argparse
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory

from benchmarks.evolve import product
from benchmarks.evolve.tasks import TASKS

_OPENEVOLVE_IN_FLIGHT = 5
_PEERS = {
    ("openevolve", "default"): "OpenEvolve, its defaults",
    ("openevolve", "features"): "OpenEvolve, the task's features",
    ("gepa", "default"): "GEPA, its defaults",
    ("gepa", "merge"): "GEPA, with merges",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evolve", description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has openevolve and gepa")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--evaluations", type=int, default=150)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--only-peers", action="store_true")
    if (given := parser.parse_args()).seeds < 2:
        parser.error("a standard error needs at least 2 seeds")
    return given


def cell(scores: Sequence[float]) -> str:
    return f"{fmean(scores):.3f} ± {stdev(scores) / len(scores) ** 0.5:.3f}"


def own_rows(tasks: Sequence[str], budget: int, seeds: range) -> Iterator[list[str]]:
    with TemporaryDirectory() as folder:
        repos = {name: product.repository(TASKS[name], Path(folder, name)) for name in tasks}

        def column(name: str, parents: str | None, slots: int, shows: str = "focus") -> str:
            given = (TASKS[name], repos[name], parents or TASKS[name].parents, slots, budget)
            return cell([product.search(*given, seed, shows).best for seed in seeds])

        for parents in ("best", "pareto", "archive"):
            yield [f"`{parents}`", *(column(name, parents, 1) for name in tasks)]
        yield ["`pareto`, with `focus` ignored", *(column(name, "pareto", 1, "cases") for name in tasks)]
        slots = _OPENEVOLVE_IN_FLIGHT
        yield [f"the advised one, {slots} at once", *(column(name, None, slots) for name in tasks)]


def peer_rows(python: str, tasks: Sequence[str], budget: int, seeds: range) -> Iterator[list[str]]:
    for (package, variant), label in _PEERS.items():
        command = [python, "-m", "benchmarks.evolve.peer", package, variant]
        found = [
            json.loads(
                subprocess.check_output([*command, name, str(budget), *map(str, seeds)]).splitlines()[-1]
            )
            for name in tasks
        ]
        if not all(spent or by_case_runs == 1 for searches in found for _, by_case_runs, spent in searches):
            label += " (some searches ended early)"
        yield [label, *(cell([one[0] for one in searches]) for searches in found)]
        if package == "gepa":
            yield [
                f"{label}, as many runs of a case",
                *(cell([one[1] for one in searches]) for searches in found),
            ]


def main() -> None:
    given = parse()
    work = (given.tasks, given.evaluations, range(given.first_seed, given.first_seed + given.seeds))
    print(f"| search | {' | '.join(given.tasks)} |\n|{' --- |' * (1 + len(given.tasks))}")
    for rows in (
        [] if given.only_peers else own_rows(*work),
        peer_rows(given.peers, *work) if given.peers else [],
    ):
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
