"""The jobs of a run. What a task can read is settled here, and nowhere else."""

from collections.abc import Mapping
from typing import Any

from trialfleet_core.digests import Json, derive_seed
from trialfleet_core.protocol.plan import Binding, Plan
from trialfleet_core.protocol.tasks import Job, Task
from trialfleet_core.protocol.trees import START, Changes, blobs_of
from trialfleet_core.space.options import Option


def prepare_job(role: str, plugin: Binding) -> Job:
    return Job(role=role, action="prepare", plugin=_unsealed(plugin))


class Jobs:
    def __init__(self, plan: Plan, prepared: Mapping[str, Json]) -> None:
        """`prepared` holds what each `prepare_job` gave, by its digest."""
        self._seed = plan.seed
        self.trees: dict[str, Changes] = {START.id: {}} if plan.evolve else {}
        """The tree that each proposed option stands for."""

        def job(role: str, action: str, plugin: Binding, **fields: Any) -> Job:
            found = prepared.get(prepare_job(role, plugin).digest, {})
            return Job(role=role, action=action, plugin=plugin, prepared=found, **fields)

        seen = {"metrics": plan.metrics, "catalogue": plan.catalogue}
        allocate = job("allocator", "allocate", plan.allocator, **seen)
        self._by_arm = {}
        for arm in plan.arms:
            self._by_arm["allocate", arm.name] = allocate
            self._by_arm["forecast", arm.name] = job("forecaster", "forecast", arm.forecaster, **seen)
            if arm.forecaster.traits.reflects:
                self._by_arm["reflect", arm.name] = job("forecaster", "reflect", arm.forecaster, **seen)
            if plan.evolve:
                proposer = plan.evolve.proposer
                self._by_arm["propose", arm.name] = job("proposer", "propose", proposer, metrics=plan.metrics)
        names = tuple(metric.name for metric in plan.metrics)
        self._search = job("evaluator", "evaluate", _unsealed(plan.evaluator), metric_names=names)
        self._final = job("evaluator", "evaluate", plan.evaluator, metric_names=names)

    def of(self, phase: str, arm: str) -> Job:
        return self._by_arm[phase, arm]

    def evaluation(
        self, option: Option, slot: list[Any], arm: str | None = None, retake: int = 0, final: bool = False
    ) -> Task:
        """Its seed follows its slot. Only a `final` one may read sealed files."""
        seed = derive_seed(self._seed, *slot, option.id)
        args: Json = {"option": option.id, "params": option.params, "seed": seed}
        needs: tuple[str, ...] = ()
        if changes := self.trees.get(option.id):
            args["changes"], needs = changes, blobs_of(changes)
        job = self._final if final else self._search
        return Task(job, [*slot, retake] if retake else slot, args, needs, arm)


def _unsealed(plugin: Binding) -> Binding:
    return plugin.model_copy(update={"sealed": {}})
