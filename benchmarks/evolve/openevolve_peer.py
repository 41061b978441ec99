"""One search by the `openevolve` package, with the mutator as its model. Cases reach it as an artifact."""

import json
import os
import random
import re
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.evolve.tasks import TASKS, Meter, Task
from openevolve import run_evolution
from openevolve.config import Config, LLMModelConfig
from openevolve.evaluation_result import EvaluationResult
from openevolve.llm.base import LLMInterface

_SETTINGS = "TRIALFLEET_BENCHMARK"
"""The variable that tells OpenEvolve's worker process the task, the seed, and where to log programs."""


def evaluate(path: str) -> Any:
    name, _, log = json.loads(os.environ[_SETTINGS])
    scores, features = TASKS[name].evaluate(text := Path(path).read_text())
    with open(log, "a") as file:
        file.write(json.dumps(text) + "\n")
    return EvaluationResult(
        {"combined_score": fmean(scores.values()), **features}, {"cases": json.dumps(scores)}
    )


class Mutator(LLMInterface):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        name, seed, _ = json.loads(os.environ[_SETTINGS])
        self._task, self._draw, self.model = TASKS[name], random.Random(seed), "scripted"

    async def generate(self, prompt: str, **_: Any) -> str:
        parent = prompt.rpartition("# Current Program\n")[2].split("```")[1]
        cases = re.search(r"### cases\n```\n(.*)\n", prompt)
        shown = json.loads(cases[1]).items() if cases else ()
        return f"```python\n{self._task.mutate(parent, shown, self._draw)}```"

    async def generate_with_context(self, system_message: str, messages: list[Any], **_: Any) -> str:
        return await self.generate(messages[-1]["content"])


def search(task: Task, variant: str, budget: int, seed: int) -> Meter:
    config = Config(random_seed=seed, diff_based_evolution=False, log_level="ERROR", language="python")
    config.checkpoint_interval, config.database.random_seed = 10**9, seed
    config.llm.models = config.llm.evaluator_models = [LLMModelConfig(name="scripted", init_client=Mutator)]
    config.database.log_prompts = False
    if variant == "features":
        config.database.feature_dimensions = list(task.features)
    meter = Meter(task, budget)
    with TemporaryDirectory() as folder:
        log, program, evaluator = (Path(folder, name) for name in ("log", "program.py", "evaluator.py"))
        program.write_text(task.start)
        evaluator.write_text(f"from {__name__} import evaluate\n")
        name = next(name for name, one in TASKS.items() if one is task)
        os.environ[_SETTINGS] = json.dumps([name, seed, str(log)])
        # A repeated program is free, so it needs spare iterations where settings take few values.
        run_evolution(
            program, evaluator, config, int(budget * (1.4 if len(task.cases) > 1 else 1.02)), folder
        )
        for line in log.read_text().splitlines():
            meter.record(json.loads(line), task.cases)
    return meter
