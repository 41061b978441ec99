"""Turning a study into a plan: read its options, bind its plug-ins, pin its files. Nothing is recorded."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trialfleet.planning.artifacts import describe_files, store_config
from trialfleet.planning.async_evolve import AsyncEvolvePlanner
from trialfleet.planning.asynchronous import AsyncPlanner
from trialfleet.planning.binding import CONTROLS
from trialfleet.planning.command_preview import describe_program, describe_proposer
from trialfleet.planning.describing import describe_metrics
from trialfleet.planning.earlier import NO_FLAGS, NO_RUNS, EarlierRuns, Flags
from trialfleet.planning.evolve import EvolvePlanner
from trialfleet.planning.interface import DesignPlanner
from trialfleet.planning.rounds import RoundsPlanner
from trialfleet.planning.versions import Versions
from trialfleet.results.text import Block, few
from trialfleet_core.designs.async_evolve.design import AsyncEvolveDesign
from trialfleet_core.designs.asynchronous.design import AsyncDesign
from trialfleet_core.designs.evolve.design import EvolveDesign
from trialfleet_core.designs.interface import Design
from trialfleet_core.designs.registry import design_class
from trialfleet_core.designs.rounds.design import RoundsDesign
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Plan, RunConfig
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.space import Space
from trialfleet_core.study.file import load_study
from trialfleet_core.study.spec import StudySpec
from trialfleet_core.versions import RULES
from trialfleet_workers.programs.confinement import secret_variables
from trialfleet_workers.runtime.spans import incoming_span

_PLANNERS: dict[type[Design], type[DesignPlanner]] = {
    RoundsDesign: RoundsPlanner,
    EvolveDesign: EvolvePlanner,
    AsyncDesign: AsyncPlanner,
    AsyncEvolveDesign: AsyncEvolvePlanner,
}
_LENGTH_KEYS = ("rounds", "replicates", "confirm", "plateau")
"""Keys of `[design]` that can change without changing the tasks that a run has already done."""


@dataclass(frozen=True)
class Planned:
    plan: Plan
    config: RunConfig
    blobs: dict[str, bytes]
    space: Space | None
    estimate: Usage
    """The evaluations that the design needs, and at most what its models cost if nothing is tried twice."""
    warnings: list[str]
    description: list[Block]
    """What `check` prints."""
    notices: list[str]
    supersedes: str | None
    inherited: int
    """See `DesignPlanner`."""


def plan_file(path: Path, earlier: EarlierRuns = NO_RUNS, flags: Flags = NO_FLAGS) -> Planned:
    study = load_study(path)
    try:
        return plan_study(study, path.parent, earlier, path, flags)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def plan_study(
    study: StudySpec,
    folder: Path,
    earlier: EarlierRuns = NO_RUNS,
    file: Path | None = None,
    flags: Flags = NO_FLAGS,
) -> Planned:
    """`file` is where the study was read from, if anywhere."""
    plan_with = partial(_plan, study, folder, file, earlier, flags)
    newest = plan_with(Versions())
    return (
        _with_older_versions(newest.plan, plan_with, [run.plan for run in earlier.named(study.name)])
        or newest
    )


def _with_older_versions(
    newest: Plan, plan_with: Callable[[Versions], Planned], recorded: list[Plan]
) -> Planned | None:
    """The study planned as an older release would have, if that gives a recorded run or only lengthens one.

    With newer versions the same study would pick other options, and pay for them.
    """
    older: list[Versions] = []
    for versions in map(Versions.of, recorded):
        if (
            versions not in older
            and versions.protocol in RULES
            and not versions.agrees_with(Versions.of(newest))
        ):
            older.append(versions)
    alternatives = []
    for versions in older:
        with suppress(BadInput):  # those versions are no longer installed, or lack a key that the study uses
            alternatives.append(plan_with(versions))
    for matches in (_same_run, _same_but_for_length):
        for plan in recorded:
            if matches(newest, plan):
                return None
            if found := next((one for one in alternatives if matches(one.plan, plan)), None):
                return found
    return None


def _same_but_for_length(ours: Plan, theirs: Plan) -> bool:
    """Whether the plans differ only in ways that leave the tasks which they share as they are."""
    design = ours.design.model_copy(update={key: getattr(theirs.design, key) for key in _LENGTH_KEYS})
    shares_arm = any(arm in theirs.arms for arm in ours.arms)
    same = {"design": design, "baseline": theirs.baseline, "arms": theirs.arms if shares_arm else ours.arms}
    return ours.model_copy(update=same).run_id == theirs.run_id


def _same_run(ours: Plan, theirs: Plan) -> bool:
    return ours.run_id == theirs.run_id


def _plan(
    study: StudySpec, folder: Path, file: Path | None, earlier: EarlierRuns, flags: Flags, versions: Versions
) -> Planned:
    planner = _PLANNERS[design_class(study)](study, folder, file, earlier, versions)
    fields = planner.bind()
    study, binder, warnings = planner.study, planner.binder, planner.warnings
    plan = Plan(
        protocol=versions.protocol,
        name=study.name,
        seed=study.seed,
        metrics=tuple(study.metrics.values()),
        written_order=study.written_order,
        design=planner.plan_keys(),
        arms=binder.arms(),
        allocator=binder.bind("allocator", study.allocator),
        secrets=secret_variables(study),
        prune=study.prune,
        **fields,
    )
    if study.gateway is not None and not any("gateway" in plugin.traits.data for _, plugin in plan.plugins):
        raise BadInput(
            f'[gateway] is for programs, and an evaluator of kind "{plan.evaluator.kind}" runs none'
        )
    if plan.evaluator.traits.manual or plan.evaluator.kind == "table":
        warnings += [
            f"[metrics] {one.name}.reduce has no effect, as a {plan.evaluator.kind} evaluator has no steps"
            for one in plan.metrics
            if one.reduce
        ]
    plan = planner.follow(plan, flags)
    estimate = planner.estimate(plan)
    if limit := estimate.exceeds(study.budget):
        verb = "needs" if limit == "evaluations" else "may need"
        warnings.append(
            f"the design {verb} {limit} = {getattr(estimate, limit)}, but the budget is "
            f"{getattr(study.budget, limit)}; the run will pause if it gets there"
        )
    planner.check(plan, estimate)
    if looks := earlier.sealed_uses(plan):
        warnings.append(
            f"the sealed cases were already used by {few(looks)}, so new final measurements on them will be "
            "marked as a second look; seal new cases for an independent figure"
        )
    of_evaluator = {key: study.evaluator[key] for key in CONTROLS if key in study.evaluator}
    keys: Json = {"budget": study.budget, "remembers": study.memory.runs if study.memory else ()}
    keys |= store_config(study, plan, folder, warnings)
    if incoming_span(traceparent := os.environ.get("TRACEPARENT", "").strip())[0]:
        keys["traceparent"] = traceparent
    config = RunConfig.parse({**of_evaluator, **keys, **planner.config()}, "evaluator")
    description = [
        planner.describe_options(plan),
        describe_metrics(plan),
        *describe_proposer(plan),
        *describe_program(plan, planner.space, binder.blobs),
        *planner.describe_design(plan, estimate),
        *describe_files(plan, config),
    ]
    return Planned(
        plan,
        config,
        binder.blobs,
        planner.space,
        estimate,
        list(dict.fromkeys(warnings)),
        description,
        planner.notices,
        planner.supersedes,
        planner.inherited,
    )
