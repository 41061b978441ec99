"""Planning the evolve design."""

import json

from trialfleet.planning.binding import Binder
from trialfleet.planning.describing import describe_arms, describe_cost
from trialfleet.planning.interface import DesignPlanner
from trialfleet.planning.repository import COLUMNS, bind_evolution, repository
from trialfleet.planning.rounds import cost_of_rounds
from trialfleet.results.text import Block, count, few
from trialfleet_core.designs.evolve.design import EvolveDesign
from trialfleet_core.designs.rounds.verdict import MIN_REPLICATES
from trialfleet_core.digests import Json
from trialfleet_core.protocol.outcomes import WALL_SECONDS
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.trees import START, matches
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Confirm, StudySpec


class TreePlanner(DesignPlanner):
    """What the designs that evolve a repository share."""

    def implied(self, study: StudySpec) -> Json:
        """The final tree is always confirmed against the starting one."""
        return {
            "confirm": study.design.confirm or (Confirm() if study.design.retests else Confirm(repeats=2))
        }

    def bind(self) -> Json:
        assert self.study.evolve
        self.binder = Binder(self.study, self.folder, COLUMNS, None, self.warnings, self.file, self.versions)
        evolve, evaluator = bind_evolution(self.binder, self.study.evolve)
        return {"evolve": evolve, "evaluator": evaluator, "baseline": START.params}

    def config(self) -> Json:
        assert self.study.evolve
        return {"repo": str(repository(self.study.evolve, self.folder))}

    def cost_of(self, plan: Plan, proposals: int, evaluations: int) -> Usage:
        """Each of an agent's checks is an evaluation too."""
        proposer, cost = EvolveDesign(plan).evolve.proposer, self.binder.cost
        evaluations += proposals * proposer.traits.checks
        return cost(proposer) * proposals + (cost(plan.evaluator) + Usage(evaluations=1)) * evaluations

    def check(self, plan: Plan, estimate: Usage) -> None:
        if not EvolveDesign(plan).confined:
            self.warnings.append(
                'isolation = "process" confines nothing: hidden files can be read, and every gain will await '
                '`trialfleet approve`; use "bubblewrap" or "podman" for the proposer and the evaluator'
            )
        if not plan.design.retests and plan.metrics[0].name == WALL_SECONDS:
            self.warnings.append(
                f"[design] retests = 0 declares the evaluator deterministic, but {WALL_SECONDS} never "
                "repeats exactly, so changes will be kept for their luck"
            )

    def describe_options(self, plan: Plan) -> Block:
        evolve = EvolveDesign(plan).evolve
        rules = evolve.proposer.traits.data["evolve"]
        seen = json.loads(self.binder.blobs[rules["tree"]])
        editable = [name for name in seen if matches(name, rules["editable"])]
        groups = {"editable": editable, "protected": seen.keys() - editable, "unseen": rules["closed"]}
        rows = [(kind, count(len(names), "file"), few(sorted(names))) for kind, names in groups.items()]
        return Block(f"Starting tree: commit {evolve.commit[:12]}", rows)


class EvolvePlanner(TreePlanner):
    def implied(self, study: StudySpec) -> Json:
        """The sample is the starting tree."""
        return super().implied(study) | {"sample": 1}

    def estimate(self, plan: Plan) -> Usage:
        """It leaves out the retests, whose number depends on what is proposed."""
        keys = plan.design
        rounds = keys.rounds * keys.replicates
        proposals = rounds * len(plan.arms) * (keys.proposals or keys.batch)
        incumbents = rounds * len(plan.arms) if keys.retests else 0
        forecasts = [self.binder.cost(arm.forecaster) * rounds for arm in plan.arms if _forecasts(plan)]
        return sum(forecasts, self.cost_of(plan, proposals, EvolveDesign(plan).evaluations + incumbents))

    def check(self, plan: Plan, estimate: Usage) -> None:
        super().check(plan, estimate)
        if len(plan.arms) > 1 and plan.design.replicates < MIN_REPLICATES:
            self.warnings.append(
                f"each of the {len(plan.arms)} arms pays for its own proposals, and a verdict needs "
                f'{MIN_REPLICATES} replicates; for improvement alone, set [design] arms = ["memory"]'
            )
        runs = [
            run for run in self.earlier.named(plan.name) if run.plan.evolve and run.plan.seed == plan.seed
        ]
        if (
            runs
            and runs[0].row.evaluations > 1
            and all(_proposer(run.plan) != _proposer(plan) for run in runs)
        ):
            self.warnings.append(
                f"the proposer has changed since {runs[0].row.id}, so in rounds the search starts again from "
                'the starting tree; with [design] kind = "async" it inherits the candidates and goes on'
            )

    def describe_design(self, plan: Plan, estimate: Usage) -> list[Block]:
        lines = describe_cost(plan, estimate, ", before retests" if plan.design.retests else "")
        if plan.design.retests:
            retests = f"up to {2 * plan.design.retests} more for each apparent gain"
            lines.insert(1, f"including the incumbent's in each round; and {retests}")
        return [describe_arms(plan, _forecasts(plan)), Block(cost_of_rounds(plan), paragraphs=lines)]


def _proposer(plan: Plan) -> tuple[object, ...]:
    proposer = EvolveDesign(plan).evolve.proposer
    return proposer.kind, proposer.identity or proposer.settings, proposer.needs


def _forecasts(plan: Plan) -> bool:
    """Whether there are more proposals than are measured, so that a forecaster chooses among them."""
    return (plan.design.proposals or 0) > plan.design.batch
