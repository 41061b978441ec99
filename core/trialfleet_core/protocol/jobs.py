"""The jobs of a run. They decide which blobs each task can read."""

from collections.abc import Mapping
from typing import Any

from trialfleet_core.digests import Json, derive_seed
from trialfleet_core.protocol.lane import Lane, Steps
from trialfleet_core.protocol.plan import Binding, Plan
from trialfleet_core.protocol.tasks import Job, Position, Task
from trialfleet_core.protocol.trees import Changes, blobs_of
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import guiding


class Jobs:
    def __init__(self, plan: Plan, prepared: Mapping[str, Json]) -> None:
        """`prepared` holds what each plug-in's `prepare` gave, by the digest of its job."""
        self._seed, self._prepared = plan.seed, prepared
        self.changes: dict[str, Changes] = {}
        """For each option that stands for a tree, how it differs from the evaluator's pinned files."""

        seen = {"metrics": guiding(plan.metrics), "catalogue": plan.catalogue}
        allocate = self.job("allocator", "allocate", plan.allocator, **seen)
        self._by_arm = {}
        for arm in plan.arms:
            self._by_arm["allocate", arm.name] = allocate
            for action in ("reflect", "forecast"):
                self._by_arm[action, arm.name] = self.job("forecaster", action, arm.forecaster, **seen)
        names = tuple(metric.name for metric in plan.metrics)
        reduce = {metric.name: metric.reduce for metric in plan.metrics if metric.reduce}
        measured = {
            "metric_names": names,
            "written_order": plan.written_order,
            "prune": plan.prune,
            "reduce": reduce,
        }
        self._search = self.job("evaluator", "evaluate", _unsealed(plan.evaluator), **measured)
        self._final = self.job("evaluator", "evaluate", plan.evaluator, **measured)

    def job(self, role: str, action: str, plugin: Binding, **fields: Any) -> Job:
        prepared = self._prepared.get(prepare_job(role, plugin).digest, {})
        check = self._search if plugin.traits.checks else None
        return Job(role=role, action=action, plugin=plugin, prepared=prepared, check=check, **fields)

    def of(self, phase: str, arm: str) -> Job:
        """The job of an arm's reflect, forecast or allocate tasks."""
        return self._by_arm[phase, arm]

    def evaluation(
        self, option: Option, position: Position, label: list[Any], retake: int = 0, final: bool = False
    ) -> Task:
        """Its seed depends on `label`, and not on `retake`. Only a `final` one may read sealed files."""
        seed = derive_seed(self._seed, *label, option.id)
        args: Json = {"option": option.id, "params": option.params, "seed": seed}
        needs: tuple[str, ...] = ()
        if changes := self.changes.get(option.id):
            args["changes"], needs = changes, blobs_of(changes)
        job = self._final if final else self._search
        return Task(job, position, [*label, retake] if retake else label, args, needs)


def prepare_jobs(plan: Plan, lane: Lane) -> Steps[Jobs]:
    """Let plug-ins resolve on a worker what must stay fixed for the run, such as an image's digest."""
    jobs = [prepare_job(role, plugin) for role, plugin in plan.plugins if plugin.traits.prepares]
    distinct = {job.digest: job for job in jobs}
    tasks = [Task(job, Position("prepare"), ["prepare"], {}) for job in distinct.values()]
    values = (yield from lane.phase("prepare", None, tasks)) if tasks else []
    return Jobs(plan, {name: value["prepared"] for name, value in zip(distinct, values, strict=True)})


def prepare_job(role: str, plugin: Binding) -> Job:
    return Job(role=role, action="prepare", plugin=_unsealed(plugin))


def _unsealed(plugin: Binding) -> Binding:
    return plugin.model_copy(update={"sealed": {}})
