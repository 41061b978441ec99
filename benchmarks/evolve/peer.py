"""A peer's searches, in an environment that has it.

python -m benchmarks.evolve.peer PACKAGE VARIANT TASK BUDGET SEED...    prints each search's scores as JSON
"""

import json
import sys
from importlib import import_module

from benchmarks.evolve.tasks import TASKS

if __name__ == "__main__":
    package, variant, task, budget, *seeds = sys.argv[1:]
    search = import_module(f"benchmarks.evolve.{package}_peer").search
    meters = [search(TASKS[task], variant, int(budget), int(seed)) for seed in seeds]
    print(json.dumps([[one.best, one.best_by_case_runs, one.spent] for one in meters]))
