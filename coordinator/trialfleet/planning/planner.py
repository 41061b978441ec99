"""Turning a study into a plan: read its options, bind its plug-ins, pin its files. Nothing is recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trialfleet.planning.binding import CONTROLS, Binder
from trialfleet.planning.evolve import COLUMNS, bind_evolution, repository
from trialfleet_core.designs.rounds.verdict import MIN_REPLICATES
from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import PROTOCOL, Plan, RunConfig
from trialfleet_core.protocol.trees import START
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.options import fold
from trialfleet_core.space.space import Space
from trialfleet_core.study.file import load_study
from trialfleet_core.study.spec import Confirm, Memory, StudySpec
from trialfleet_core.tables.options import add_descriptors, read_options
from trialfleet_core.tables.results import read_results
from trialfleet_workers.programs.confinement import secret_variables

Recall = Callable[[str], Sequence[Observation]]
"""Gives the observations of an earlier run, for `[memory] runs`."""


@dataclass(frozen=True)
class Planned:
    plan: Plan
    config: RunConfig
    blobs: dict[str, bytes]
    space: Space | None
    estimate: Usage
    """The evaluations that the design needs, and at most what its models cost if nothing is tried twice."""
    warnings: list[str]


def plan_file(path: Path, recall: Recall) -> Planned:
    study = load_study(path)
    try:
        return plan_study(study, path.parent, recall, path)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def plan_study(study: StudySpec, folder: Path, recall: Recall, file: Path | None = None) -> Planned:
    """`file` is where the study was read from, if anywhere."""
    study, warnings = _with_implied(study), list[str]()
    space = None if study.evolve else _read_space(study, folder, warnings)
    columns, listed = (space.columns, space.listed) if space else (COLUMNS, None)
    binder = Binder(study, folder, columns, listed, warnings, file)
    if study.evolve:
        evolve, evaluator = bind_evolution(binder, study.evolve)
        searched: Json = {"evolve": evolve, "evaluator": evaluator, "baseline": START.params}
    else:
        assert space
        searched = _searched(binder, space, recall)
    plan = Plan(
        protocol=PROTOCOL,
        name=study.name,
        seed=study.seed,
        metrics=tuple(study.metrics.values()),
        design=study.design.model_copy(update={"arms": None}),
        arms=binder.arms(),
        allocator=binder.bind("allocator", study.allocator),
        secrets=secret_variables(study),
        **searched,
    )
    if study.gateway is not None and not any("gateway" in plugin.traits.data for _, plugin in plan.plugins):
        raise BadInput(
            f'[gateway] is for programs, and an evaluator of kind "{plan.evaluator.kind}" runs none'
        )
    estimate = _estimate(plan, space, binder)
    warnings += _design_warnings(study, space, estimate) + _evolve_warnings(plan)
    return Planned(
        plan, _controls(study, folder), binder.blobs, space, estimate, list(dict.fromkeys(warnings))
    )


def _with_implied(study: StudySpec) -> StudySpec:
    """A baseline, or a starting tree, is there to be compared with, which is done in `confirm`."""
    implied: Json = {"sample": 1} if study.evolve else {}
    if study.design.confirm is None and (study.evolve or study.options.baseline is not None):
        implied["confirm"] = Confirm()
    return study.model_copy(update={"design": study.design.model_copy(update=implied)})


def _read_space(study: StudySpec, folder: Path, warnings: list[str]) -> Space:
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


def _searched(binder: Binder, space: Space, recall: Recall) -> Json:
    """The fields of a plan that searches a space."""
    study, digest = binder.study, binder.keep(space.encode())
    baseline = study.options.baseline
    return {
        "evaluator": binder.evaluator(),
        "space": digest,
        "catalogue": None if space.listed is None else digest,
        "baseline": None if baseline is None else space.option(baseline, "[options] baseline").params,
        "memory": study.memory and binder.keep(_memory(study.memory, binder, space, recall)),
    }


def _memory(memory: Memory, binder: Binder, space: Space, recall: Recall) -> bytes:
    names = list(binder.study.metrics)
    found = []
    if memory.file is not None:
        found += read_results(memory, binder.folder, "memory", space.columns, names, binder.warnings)
    for run in memory.runs:
        for one in recall(run):
            outcome = one.outcome
            if outcome.status == "ok":
                outcome = Outcome.measured(outcome.metrics, names, outcome.notes)
                if outcome.status != "ok":
                    raise BadInput(f"[memory] runs: in {run}, {outcome.reason}")
            found.append(Observation(space.option(dict(one.option.params), f"[memory] run {run}"), outcome))
    return encode([one.to_json() for one in found])


def _controls(study: StudySpec, folder: Path) -> RunConfig:
    steering = {key: study.evaluator[key] for key in CONTROLS if key in study.evaluator}
    repo = study.evolve and str(repository(study.evolve, folder))
    return RunConfig.parse({**steering, "budget": study.budget, "repo": repo}, "evaluator")


def _estimate(plan: Plan, space: Space | None, binder: Binder) -> Usage:
    """Of an evolved repository, it leaves out the retests, whose number depends on what is proposed."""
    design, evaluations = plan.design, plan.evaluations
    rounds = design.rounds * design.replicates
    each_round = sum((binder.cost(arm.forecaster) for arm in plan.arms), Usage())
    if plan.evolve:
        proposals = design.proposals or design.batch
        each_round *= proposals > design.batch
        each_round += binder.cost(plan.evolve.proposer) * (proposals * len(plan.arms))
        evaluations += rounds * len(plan.arms)  # the incumbents
    elif design.reuse != "per-arm" and space and space.size is not None:
        most = space.size * (1 if design.reuse == "per-run" else design.replicates)
        evaluations -= max(plan.search_evaluations - most, 0)
    return each_round * rounds + (binder.cost(plan.evaluator) + Usage(evaluations=1)) * evaluations


def _design_warnings(study: StudySpec, space: Space | None, estimate: Usage) -> list[str]:
    warnings = []
    if limit := estimate.exceeds(study.budget):
        verb = "needs" if limit == "evaluations" else "may need"
        warnings.append(
            f"the design {verb} {limit} = {getattr(estimate, limit)}, but the budget is "
            f"{getattr(study.budget, limit)}; the run will pause if it gets there"
        )
    design = study.design
    if space and space.listed is not None:
        if estimate.evaluations > len(space.listed) and study.evaluator.get("kind") != "table":
            warnings.append(
                f"the design makes {estimate.evaluations:,} evaluations, which costs more than measuring "
                f"every one of the {len(space.listed):,} options once"
            )
        if design.sample + design.rounds * design.batch > len(space.listed):
            warnings.append(f"each arm runs out of the {len(space.listed):,} options before its last round")
    return warnings


def _evolve_warnings(plan: Plan) -> list[str]:
    warnings = []
    if not plan.confined and plan.evolve:
        warnings.append(
            'isolation = "process" confines nothing: hidden files can be read, and every gain will await '
            '`trialfleet approve`; use "bubblewrap" or "podman" for the proposer and the evaluator'
        )
    if plan.evolve and len(plan.arms) > 1 and plan.design.replicates < MIN_REPLICATES:
        warnings.append(
            f"each of the {len(plan.arms)} arms pays for its own proposals, and a verdict needs "
            f'{MIN_REPLICATES} replicates; for improvement alone, set [design] arms = ["memory"]'
        )
    return warnings
