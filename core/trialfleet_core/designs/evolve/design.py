"""Evolving a repository in rounds."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from trialfleet_core.designs.evolve.candidates import Candidate, Repeat, candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.designs.evolve.evolution import Evolution
from trialfleet_core.designs.evolve.lineage import tips
from trialfleet_core.designs.evolve.review import settle_reviews
from trialfleet_core.designs.findings import best_seen, shown
from trialfleet_core.designs.interface import SHARED_PHASES, Design, Read, Searched
from trialfleet_core.designs.rounds.design import RoundsDesign
from trialfleet_core.designs.rounds.verdict import completed
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Lane, Steps
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import EvolvePlan
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Job, Task
from trialfleet_core.protocol.trees import START
from trialfleet_core.space.options import Option


class TreeDesign(Design):
    """What the designs that evolve a repository share."""

    @property
    def evolve(self) -> EvolvePlan:
        assert self.plan.evolve
        return self.plan.evolve

    @property
    def confined(self) -> bool:
        """Whether neither a proposer nor a candidate can reach outside its sandbox."""
        return self.plan.evaluator.traits.confined and self.evolve.proposer.traits.confined

    def proposer_job(self, jobs: Jobs) -> Job:
        return jobs.job("proposer", "propose", self.evolve.proposer, metrics=self.plan.metrics)

    def finalists(self, search: Sequence[Evaluation]) -> list[Option]:
        """Only the lineages' final trees."""
        return list({one.option.id: one.option for one in tips(search, self.plan.metrics)}.values()) or [
            START
        ]

    def best(self, measured: Sequence[Evaluation]) -> Json | None:
        """The best tree that has been kept, or else the starting one. No other candidate is ever the best."""
        for one in tips(measured, self.plan.metrics):
            assert one.retest
            return {
                **shown(one.option, one.retested),
                "confirmed": False,
                "n": one.retest.n,
                "interval": None,
            }
        return best_seen([one for one in measured if not isinstance(one, Candidate)], self.plan)

    def credited(self, pick: Evaluation) -> Outcome | None:
        """A candidate that was not kept may owe its score to noise."""
        if not isinstance(pick, Candidate):
            return pick.outcome
        return pick.retested if pick.decision == Decision.KEEP and pick.precedence else None

    def digested(self, evaluations: Sequence[Evaluation], verdict: Json) -> list[object]:
        return [
            *super().digested(evaluations, verdict),
            *(one.decision for one in candidates_in(evaluations)),
        ]

    def read_repeats(self, tasks: Iterable[Task]) -> Iterator[Evaluation]:
        for task in tasks:
            if task.phase == "retest":
                option, position = Option(task.args["option"], task.args["params"]), task.position
                yield Repeat("retest", position.replicate, position.round, position.arm, option, task.key)


class EvolveDesign(TreeDesign, RoundsDesign):
    """It has the replicates, arms and verdict of the rounds design, and proposes its options."""

    phase_order = {
        **SHARED_PHASES,
        "sample": {None: 0, "hold": 0},
        "evaluate": {"sample": 0, "select": 0},
        "hold": {"evaluate": 0, "decide": 0},
        "propose": {"evaluate": 1, "decide": 1, "hold": 1},
        "reflect": {"propose": 0},
        "forecast": {"reflect": 0, "propose": 0},
        "allocate": {"forecast": 0},
        "select": {"propose": 0, "allocate": 0},
        "challenge": {"evaluate": 0, "retest": 0},
        "retest": {"challenge": 0},
        "decide": {"evaluate": 0, "retest": 0},
        "review": {"study": 0, "prepare": 0},
        "finalists": {"study": 0, "prepare": 0, "review": 0},
    }
    picking_phases = frozenset({"sample", "select", "decide", "review", "finalists", "choose"})

    def search(self, jobs: Jobs, lane: Lane, read: Read) -> Steps[Searched]:
        plan, proposer = self.plan, self.proposer_job(jobs)
        searched = yield from self.replicated(
            lane, lambda own: Evolution(plan, jobs, own, proposer, self.confined).steps()
        )
        yield from settle_reviews(lane, searched.evaluations, plan.metrics)
        return searched

    @property
    def most_finalists(self) -> int:
        return min(super().most_finalists, self.plan.design.replicates * len(self.plan.arms))

    def compared(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """A proposal that could not be measured counts as failed, unless a forecaster passed it over."""
        chosen = (one for one in evaluations if not isinstance(one, Candidate) or one.chosen)
        return completed([one if one.key else replace(one, outcome=Outcome("failed")) for one in chosen])

    def read_search(self, outputs: Sequence[tuple[Receipt, Json]], read: Read) -> list[Evaluation]:
        latest = {one["candidate"]: one for _, output in outputs for one in output.get("decisions", ())}
        return [
            replace(one, **Candidate.fields_from(latest[one.name]))
            if isinstance(one, Candidate) and one.name in latest
            else one
            for one in super().read_search(outputs, read)
        ]

    def read_pick(self, receipt: Receipt, pick: Json) -> Evaluation:
        if receipt.phase == "sample":
            return super().read_pick(receipt, pick)
        return Candidate.from_pick(receipt, "evaluate", pick, **Candidate.fields_from(pick["extra"]))

    def binding_phases(self, task_phases: Sequence[str]) -> Collection[str]:
        """The incumbent is measured again among the candidates."""
        return [*task_phases, "evaluate"] if "retest" in task_phases else task_phases

    def exported(
        self, picks: Sequence[Evaluation], arrival: Mapping[str, int], active: bool
    ) -> list[Evaluation]:
        return [pick for pick in picks if pick.outcome or isinstance(pick, Candidate)]

    def export_line(self, pick: Evaluation, times: tuple[float | None, float | None]) -> Json:
        return (line := pick.to_json()) | {"decision": line.get("decision")}
