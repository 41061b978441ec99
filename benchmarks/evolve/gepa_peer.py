"""One search by the `gepa` package, with the mutator as its proposer."""

import random
from typing import Any

import gepa
from benchmarks.evolve.tasks import Meter, Task
from gepa.core.adapter import EvaluationBatch


class _Adapter:
    def __init__(self, task: Task, meter: Meter, seed: int) -> None:
        self._task, self._meter, self._draw = task, meter, random.Random(seed)
        self.proposals = 0

    def evaluate(self, batch: list[str], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        text = "".join(candidate.values())
        self._meter.record(text, batch)
        known = self._task.evaluate(text)[0]
        scores = [known[case] for case in batch]
        return EvaluationBatch(
            scores, scores, list(zip(batch, scores, strict=True)) if capture_traces else None
        )

    def make_reflective_dataset(self, candidate: Any, batch: Any, components: list[str]) -> Any:
        return {
            name: [{"case": case, "score": score} for case, score in batch.trajectories]
            for name in components
        }

    def propose_new_texts(
        self, candidate: dict[str, str], dataset: Any, components: list[str]
    ) -> dict[str, str]:
        self.proposals += 1
        shown = [(one["case"], one["score"]) for one in dataset[components[0]]]
        lines = self._task.mutate("".join(candidate.values()), shown, self._draw).splitlines(keepends=True)
        return _components(lines, "all" not in candidate)

    def log(self, message: str) -> None:
        """It is its own logger too, and prints nothing."""


def _components(lines: list[str], merges: bool) -> dict[str, str]:
    """GEPA merges whole components, so for merging each line is one."""
    return {f"{number:02}": line for number, line in enumerate(lines)} if merges else {"all": "".join(lines)}


def search(task: Task, variant: str, budget: int, seed: int) -> Meter:
    meter, merges = Meter(task, budget), variant == "merge"
    adapter = _Adapter(task, meter, seed)
    gepa.optimize(
        _components(task.start.splitlines(keepends=True), merges),
        list(task.cases),
        adapter=adapter,
        reflection_minibatch_size=min(3, len(task.cases)),
        skip_perfect_score=len(task.cases) > 1,  # a sum of radii is above 1
        module_selector="all",
        use_merge=merges,
        max_merge_invocations=budget,
        merge_val_overlap_floor=min(5, len(task.cases)),
        stop_callbacks=lambda state: meter.spent or meter.best_by_case_runs == 1 or state.i > 10 * budget,
        logger=adapter,
        seed=seed,
    )
    return meter
