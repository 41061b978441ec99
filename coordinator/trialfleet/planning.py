"""Turning a study into a plan: read its options, bind its plug-ins, pin its files. Nothing is recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.options import fold
from trialfleet_core.outcomes import Observation, Outcome
from trialfleet_core.plan import PROTOCOL, ArmPlan, Binding, Controls, Plan
from trialfleet_core.space import Space
from trialfleet_core.study import STANDARD_ARMS, Arm, Confirm, Memory, Study
from trialfleet_core.study_file import load_study
from trialfleet_core.tables.options import add_descriptors, read_options
from trialfleet_core.tables.results import read_results
from trialfleet_core.usage import Usage
from trialfleet_workers.pinning import Pinning
from trialfleet_workers.plugins import Plugin, find

Recall = Callable[[str], Sequence[Observation]]
"""Gives the observations of an earlier run, for `[memory] runs`."""

_DEFAULT_KINDS = {"forecaster": "gp", "allocator": "improvement"}
_CONTROLS = ("queue", "concurrency")


@dataclass(frozen=True)
class Planned:
    plan: Plan
    controls: Controls
    blobs: dict[str, bytes]
    space: Space
    estimate: Usage
    """The evaluations that the design needs, and at most what its models cost if nothing is tried twice."""
    warnings: list[str]


def plan_file(path: Path, recall: Recall) -> Planned:
    study = load_study(path)
    try:
        return plan_study(study, path.parent, recall)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def plan_study(study: Study, folder: Path, recall: Recall) -> Planned:
    if study.options.baseline is not None and study.design.confirm is None:
        study = study.model_copy(update={"design": study.design.model_copy(update={"confirm": Confirm()})})
    warnings: list[str] = []
    planner = _Planner(study, folder, _read_space(study, folder, warnings), warnings)
    plan = planner.plan(recall)
    if study.gateway is not None and not any("gateway" in plugin.traits.data for _, plugin in plan.plugins):
        raise BadInput(
            f'[gateway] is for programs, and the evaluator of kind "{plan.evaluator.kind}" runs none'
        )
    estimate = planner.estimate(plan)
    warnings += _design_warnings(study, planner.space, estimate)
    return Planned(
        plan, _controls(study), planner.blobs, planner.space, estimate, list(dict.fromkeys(warnings))
    )


def _read_space(study: Study, folder: Path, warnings: list[str]) -> Space:
    options, metrics = study.options, list(study.metrics.values())
    if options.grid is None:
        space = Space.from_catalogue(read_options(options, metrics, folder, warnings), options)
    else:
        space = Space.from_grid(options)
        if both := {fold(column.name) for column in space.columns} & set(map(fold, study.metrics)):
            raise BadInput(f'"{min(both)}" is both a parameter in [options] grid and a metric')
    if space.size is not None and space.size < study.design.sample:
        raise BadInput(
            f"[design] sample is {study.design.sample}, but there are only {space.size} options; lower it"
        )
    if options.descriptors:
        space = space.with_columns(add_descriptors(space.columns, options, folder, warnings, metrics))
    return space


def _controls(study: Study) -> Controls:
    steering = {key: study.evaluator[key] for key in _CONTROLS if key in study.evaluator}
    return Controls.parse({**steering, "budget": study.budget}, "evaluator")


@dataclass
class _Planner:
    study: Study
    folder: Path
    space: Space
    warnings: list[str]
    blobs: dict[str, bytes] = field(default_factory=dict)
    _costs: dict[bytes, Usage] = field(default_factory=dict)
    _answers: dict[str, str] = field(default_factory=dict)

    def plan(self, recall: Recall) -> Plan:
        study, baseline = self.study, self.study.options.baseline
        space = self._keep(self.space.encode())
        evaluator = self._bind("evaluator", {k: v for k, v in study.evaluator.items() if k not in _CONTROLS})
        return Plan(
            protocol=PROTOCOL,
            name=study.name,
            seed=study.seed,
            metrics=tuple(study.metrics.values()),
            design=study.design.model_copy(update={"arms": None}),
            arms=self._arms(),
            allocator=self._bind("allocator", study.allocator),
            evaluator=evaluator,
            space=space,
            catalogue=None if self.space.listed is None else space,
            baseline=None
            if baseline is None
            else dict(self.space.option(baseline, "[options] baseline").params),
            memory=study.memory and self._memory(study.memory, recall),
        )

    def estimate(self, plan: Plan) -> Usage:
        design = plan.design
        each_round = sum((self._costs[arm.forecaster.encode()] for arm in plan.arms), Usage())
        evaluations = plan.evaluations
        if design.reuse != "per-arm" and self.space.size is not None:
            most = self.space.size * (1 if design.reuse == "per-run" else design.replicates)
            evaluations -= max(plan.search_evaluations - most, 0)
        each_evaluation = self._costs[plan.evaluator.encode()] + Usage(evaluations=1)
        return each_round * (design.rounds * design.replicates) + each_evaluation * evaluations

    def _keep(self, payload: bytes) -> str:
        self.blobs[name := digest(payload)] = payload
        return name

    def _arms(self) -> tuple[ArmPlan, ...]:
        shared = self._bind("forecaster", self.study.forecaster)
        arms = []
        for name in self.study.arm_names:
            arm = self.study.arms.get(name) or Arm(evidence=STANDARD_ARMS[name])
            own = arm.forecaster is not None and self._bind(
                "forecaster", arm.forecaster, f"arms.{name}.forecaster"
            )
            arms.append(ArmPlan(name=name, evidence=arm.evidence, forecaster=own or shared))
        return tuple(arms)

    def _bind(self, role: str, table: Json, place: str | None = None) -> Binding:
        place = place or role
        kind = table.get("kind", _DEFAULT_KINDS.get(role))
        if not isinstance(kind, str):
            raise BadInput(f'[{place}] needs the key "kind", such as kind = "command"')
        plugin: Plugin = find(role, kind).parse({k: v for k, v in table.items() if k != "kind"}, place)
        pinning = Pinning(self.study, self.folder, place, self.space.columns, self.space.listed)
        traits = plugin.bind(pinning)
        if role == "evaluator":
            self._answers = _answers(pinning)
        elif leaked := sorted(self._answers[name] for name in pinning.blobs if name in self._answers):
            raise BadInput(
                f"[{place}] pins {leaked[0]}, which holds outcomes or sealed cases that it must not see"
            )
        self.blobs |= pinning.blobs | pinning.sealed_blobs
        self.warnings += pinning.warnings
        binding = Binding(
            kind=kind,
            version=plugin.version,
            settings=plugin.model_dump(mode="json", exclude_defaults=True),
            traits=traits,
            needs=tuple(sorted(pinning.blobs)),
            sealed=pinning.sealed,
        )
        self._costs[binding.encode()] = plugin.estimate(traits, pinning)
        return binding

    def _memory(self, memory: Memory, recall: Recall) -> str:
        names = list(self.study.metrics)
        found = []
        if memory.file is not None:
            found += read_results(memory, self.folder, "memory", self.space.columns, names, self.warnings)
        for run in memory.runs:
            for one in recall(run):
                outcome = one.outcome
                if outcome.status == "ok":
                    outcome = Outcome.measured(outcome.metrics, names, outcome.notes)
                    if outcome.status != "ok":
                        raise BadInput(f"[memory] runs: in {run}, {outcome.reason}")
                found.append(
                    Observation(self.space.option(dict(one.option.params), f"[memory] run {run}"), outcome)
                )
        return self._keep(encode([one.to_json() for one in found]))


def _answers(pinning: Pinning) -> dict[str, str]:
    """The names, by digest, of files that no forecaster or allocator may pin."""
    study = pinning.study
    tables = [study.memory and study.memory.file, study.options.file]
    paths = pinning.answers | {pinning.folder / name for name in tables if name}
    names = {digest(path.read_bytes()): path.name for path in paths if path.is_file()}
    sealed = {
        file["digest"]: name for name, file in pinning.sealed.items() if pinning.sealed_blobs[file["digest"]]
    }
    return names | sealed


def _design_warnings(study: Study, space: Space, estimate: Usage) -> list[str]:
    warnings = []
    if limit := estimate.exceeds(study.budget):
        verb = "needs" if limit == "evaluations" else "may need"
        warnings.append(
            f"the design {verb} {limit} = {getattr(estimate, limit)}, but the budget is "
            f"{getattr(study.budget, limit)}; the run will pause if it gets there"
        )
    design = study.design
    if space.listed is not None:
        if estimate.evaluations > len(space.listed) and study.evaluator.get("kind") != "table":
            warnings.append(
                f"the design makes {estimate.evaluations:,} evaluations, which costs more than measuring "
                f"every one of the {len(space.listed):,} options once"
            )
        if design.sample + design.rounds * design.batch > len(space.listed):
            warnings.append(f"each arm runs out of the {len(space.listed):,} options before its last round")
    return warnings
