"""One search by trialfleet: the real protocol and the worker's code for proposals, on a virtual clock."""

import random
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from benchmarks.evolve.tasks import Meter, Task

from support.playing import planned
from support.repos import git
from support.virtual_evolution import VirtualEvolution
from trialfleet_core.designs.evolve import feedback

_FILE = "program.txt"


def repository(task: Task, folder: Path) -> Path:
    folder.mkdir()
    (folder / _FILE).write_text(task.start)
    for command in (("init", "-q"), ("add", _FILE), ("commit", "-qm", "Start")):
        git(folder, *command)
    return folder


def search(
    task: Task, repo: Path, parents: str, slots: int, budget: int, seed: int, shows: str = "focus"
) -> Meter:
    """`shows` is the key of the request that names the mutator's cases. A merge counts like any program."""
    meter, program = Meter(task, budget), {"kind": "command", "command": ["never-run"]}

    def mutate(text: str, told: dict[str, Any], seed: int) -> tuple[str, str]:
        shown = ((name, told["cases"][name]["score"]) for name in told[shows])
        return "", task.mutate(text, shown, random.Random(seed))

    def score(text: str, seed: int) -> dict[str, Any]:
        meter.record(text, task.cases)
        scores, features = task.evaluate(text)
        cases = {name: {"score": value} for name, value in scores.items()}
        return {"score": fmean(scores.values()), **features, "cases": cases}

    study = planned(
        repo,
        seed=seed,
        options=None,
        evolve={"editable": _FILE, "parents": parents}
        | ({"features": task.features} if parents == "archive" else {}),
        proposer=program,
        evaluator=program,
        metrics={"score": "max"} | {name: {} for name in task.features},
        design={"kind": "async", "evaluations": 2 * budget, "controls": 0, "retests": 0},
    )
    run = VirtualEvolution(study, mutate, score, slots, seed, _FILE)
    with patch.object(feedback, "MAX_HISTORY", 1):  # The mutator reads none, and it is most of the CPU time.
        while not (meter.spent or run.protocol.draining or meter.best == 1):
            run.step()
    return meter
