"""The interface of a design, and the outline of a run that all designs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from trialfleet_core.designs import findings
from trialfleet_core.designs.confirm import Confirmation, confirm, confirmed_best
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.evidence import read_evidence
from trialfleet_core.protocol.jobs import Jobs, prepare_jobs
from trialfleet_core.protocol.lane import Commit, Lane, Steps
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.receipts import Entry, Receipt
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.space.options import Option
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import objectives

Read: TypeAlias = Callable[[str], bytes]
"""Gives the payload that a digest in the plan stands for."""

PhaseOrder: TypeAlias = Mapping[str, Mapping[str | None, int]]
"""For each phase, the phases that may come just before it in its lane, each with the amount by which the
round then grows. `None` is the start of a lane. A phase that has no entry may stand anywhere."""

SHARED_PHASES: PhaseOrder = {
    "study": {None: 0},
    "prepare": {"study": 0},
    "finalists": {"study": 0, "prepare": 0},
    "confirm": {"finalists": 0, "choose": 0},
    "choose": {"confirm": 0},
    "verdict": {"study": 0, "prepare": 0, "confirm": 0},
}


@dataclass(frozen=True)
class Searched:
    evaluations: list[Evaluation]
    second_look: bool = False
    """Whether it reused outcomes that have already been part of another verdict."""
    facts: Json = field(default_factory=dict)
    """Further fields of the run's conclusion."""


class Design(ABC):
    """How a run chooses, orders and judges its evaluations. `designs.registry.design_of` gives a plan's."""

    phase_order: ClassVar[PhaseOrder]
    """What `verify` checks the receipts against."""
    picking_phases: ClassVar[frozenset[str]]
    """The phases whose outputs `read_picks` needs."""
    reuses_results: ClassVar[bool]
    """Whether a task's result is taken from another run of the same name that has it."""
    paced: ClassVar[bool] = False
    """Whether its search picks whenever the coordinator's `Schedule` asks, and can end at any time."""
    picks_take_slots: ClassVar[bool] = False
    """Whether making a pick is itself a long task, so that it counts towards `design.parallel`."""
    added_fields: ClassVar[tuple[str, ...]] = ("steps",)
    """Fields of its export lines that give way, in a table, to a parameter or metric of the same name."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    # Running

    def steps(self, read: Read) -> Steps[None]:
        """The run's own lane: the study, the search, confirmation and the conclusion."""
        plan, first = self.plan, study_commit(self.plan)
        yield first
        lane = Lane(None, [first.entry.output])
        jobs = yield from prepare_jobs(plan, lane)
        searched = yield from self.search(jobs, lane, read)
        evaluations = list(searched.evaluations)
        if plan.design.confirm:
            evaluations += yield from confirm(
                plan, plan.design.confirm, jobs, lane, self.finalists(self.contenders(evaluations))
            )
        yield from lane.commit("verdict", None, self.conclude(evaluations, searched))

    @abstractmethod
    def search(self, jobs: Jobs, lane: Lane, read: Read) -> Steps[Searched]: ...

    def read_space(self, read: Read) -> tuple[Space, list[Observation]]:
        """The plan's space, and the results in its `[memory]`."""
        plan = self.plan
        assert plan.space
        earlier = read_evidence(read(plan.earlier_results)) if plan.earlier_results else []
        return Space.decode(read(plan.space), plan.rules.drawing), earlier

    def finalists(self, search: Sequence[Evaluation]) -> list[Option]:
        """The options that are worth confirming, best first."""
        metrics = self.plan.metrics
        feasible = {one.option.id for one in search if one.outcome and one.outcome.feasible(metrics)}
        return [option for option in findings.ranked(search, self.plan) if option.id in feasible]

    @property
    @abstractmethod
    def search_evaluations(self) -> int:
        """How many picks the search makes unless it ends early, or 0 if it has no limit."""

    @property
    def most_finalists(self) -> int:
        return self.plan.design.confirm.top if self.plan.design.confirm else 0

    @property
    def confirm_evaluations(self) -> int:
        if (confirming := self.plan.design.confirm) is None:
            return 0
        return confirming.repeats * (self.most_finalists + (1 if self.plan.baseline is None else 2))

    @property
    def evaluations(self) -> int:
        return self.search_evaluations + self.confirm_evaluations

    # Concluding

    def conclude(self, evaluations: Sequence[Evaluation], ended: Searched | None) -> Json:
        """The findings from picks in the order of `read_picks`. `ended` is `None` for an unfinished run."""
        metrics = self.plan.metrics
        measured = [one for one in evaluations if one.outcome]
        contenders, verdict = self.contenders(measured), self.verdict(evaluations, ended)
        found: Json = {
            **findings.counts(measured),
            "best": confirmed_best(evaluations, self.plan) or self.best(contenders),
            "verdict": verdict,
            "result_digest": digest(encode(self.digested(evaluations, verdict))) if ended else None,
        }
        if len(objectives(metrics)) > 1:
            found["pareto"] = [findings.shown(*member) for member in findings.pareto_set(contenders, metrics)]
        return found | (ended.facts if ended else {})

    def contenders(self, evaluations: Sequence[Evaluation]) -> Sequence[Evaluation]:
        """Those whose option can be the best."""
        return evaluations

    def best(self, measured: Sequence[Evaluation]) -> Json | None:
        """The best option as long as none has been confirmed."""
        return findings.best_seen(measured, self.plan)

    def credited(self, pick: Evaluation) -> Outcome | None:
        """The outcome with which a pick counts towards the best so far, if it counts."""
        return pick.outcome

    @abstractmethod
    def verdict(self, evaluations: Sequence[Evaluation], ended: Searched | None) -> Json: ...

    @abstractmethod
    def interim_verdict(self, verdict: Json, active: bool) -> Json | None:
        """The verdict of an unfinished run, or `None` if showing it now would mislead."""

    def digested(self, evaluations: Sequence[Evaluation], verdict: Json) -> list[object]:
        """What the result digest covers."""
        return [
            findings.outcome_lines(evaluations, self.plan.metrics),
            verdict["result"],
            verdict["comparisons"],
        ]

    # Reading a recorded run

    def read_picks(self, outputs: Iterable[tuple[Receipt, Json]], read: Read) -> list[Evaluation]:
        """Every committed pick, without its outcome, from the outputs of the `picking_phases`."""
        recorded = list(outputs)
        search = self.read_search([pair for pair in recorded if pair[1].get("for") != "confirm"], read)
        return search + [
            Confirmation.from_pick(receipt, "confirm", pick, **pick["extra"])
            for receipt, output in recorded
            if output.get("for") == "confirm"
            for pick in output["picks"]
        ]

    @abstractmethod
    def read_search(self, outputs: Sequence[tuple[Receipt, Json]], read: Read) -> list[Evaluation]:
        """The picks of the search, in the order in which `search` returns them."""

    def binding_phases(self, task_phases: Sequence[str]) -> Collection[str]:
        """The phases whose receipts can bind tasks of these phases."""
        return task_phases

    def read_repeats(self, tasks: Iterable[Task]) -> Iterator[Evaluation]:
        """Those of a run's evaluation tasks that measure no pick, without their outcomes."""
        return iter(())

    def exported(
        self, picks: Sequence[Evaluation], arrival: Mapping[str, int], active: bool
    ) -> list[Evaluation]:
        """The picks that have export lines, in order. `arrival` numbers the results, by key, as they came."""
        return [pick for pick in picks if pick.outcome]

    def export_line(self, pick: Evaluation, times: tuple[float | None, float | None]) -> Json:
        """`times` are when the attempt that measured it started and ended."""
        return pick.to_json()


def study_commit(plan: Plan) -> Commit:
    """The first receipt: its input is the plan, and its output lists everything that was pinned."""
    pinned = plan.pinned
    sealed = {file["digest"] for file in plan.evaluator.sealed.values()} - pinned
    given, made = plan.encode(), encode({"payloads": sorted(pinned), "sealed": sorted(sealed)})
    entry = Entry("study", None, None, digest(given), digest(made))
    return Commit(entry, {entry.input: given, entry.output: made})
