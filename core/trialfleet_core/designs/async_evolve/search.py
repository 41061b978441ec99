"""The lane of an async search that evolves a repository.

A `propose` receipt commits the requests of one decision. Each result that leads to something is bound by the
next receipt: `select` has a proposal and allows it to be measured, `screen` has decisions and allows retests,
and `decide` is a `screen` with a new incumbent. After `close` and `evaluate`, which end the lane as in any
async search, the run's own lane measures what has been proposed, and completes the retests.
"""

import json
from collections.abc import Sequence
from typing import Self

from trialfleet_core.designs.async_evolve.candidates import AsyncCandidate, inherited_candidates, read_stored
from trialfleet_core.designs.async_evolve.requests import Assignment
from trialfleet_core.designs.async_evolve.selection import Selection
from trialfleet_core.designs.asynchronous.comparisons import COMPARED_PICKS, Comparisons
from trialfleet_core.designs.asynchronous.picks import read_inherited
from trialfleet_core.designs.asynchronous.state import cause_to_stop
from trialfleet_core.designs.evolve import feedback
from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.designs.evolve.evolution import Evolution
from trialfleet_core.designs.evolve.proposals import Proposal
from trialfleet_core.designs.interface import Read
from trialfleet_core.digests import Json, derive_seed, encode, shuffled
from trialfleet_core.protocol.cases import clipped
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Arrival, Drain, Lane, NextEvent, Schedule, Start, Steps
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import ArmPlan, Plan
from trialfleet_core.protocol.tasks import Job, Position, Task
from trialfleet_core.protocol.trees import START, blobs_of, tree_option
from trialfleet_core.study.spec import MAX_EVALUATIONS

MAX_UNMEASURED = 3
"""After so many proposals in a row with no new tree, further ones wait for what is being measured."""


class Search:
    def __init__(
        self, plan: Plan, jobs: Jobs, lane: Lane, proposer: Job, start: Evaluation, confined: bool
    ) -> None:
        self._plan, self._jobs, self._lane, self._proposer, self._start = plan, jobs, lane, proposer, start
        self._selection = Selection(plan, jobs, start, confined)
        self._comparisons = Comparisons(plan)
        self._candidates: list[AsyncCandidate] = []
        self._remembered: list[Proposal] = []
        self._assigned: dict[str, tuple[AsyncCandidate, Assignment]] = {}
        """The candidates that are undecided, by name."""
        self._proposing: dict[str, AsyncCandidate] = {}
        """By the key of the proposer's task."""
        self._arrived: list[Arrival] = []
        self._round = self._inherited = self._failures = 0
        self._compared_at = 0
        """How long the history was at the last comparison."""
        self._closed = False

    @classmethod
    def run(
        cls, plan: Plan, jobs: Jobs, lane: Lane, proposer: Job, confined: bool, read: Read
    ) -> Steps[tuple[Self, str]]:
        """Return the search, on which `complete` must then be called, and why it ended."""
        starts: Sequence[Evaluation] = read_inherited(plan, read)
        starts = starts or (yield from Evolution(plan, jobs, lane, proposer, confined).sample([START]))
        search = cls(plan, jobs, lane, proposer, starts[0], confined)
        if plan.earlier_results or (
            plan.inheritance and (plan.inheritance.picks or plan.inheritance.candidates)
        ):
            yield from search._inherit(read)
        return search, (yield from search._propose_until_closed())

    def _inherit(self, read: Read) -> Steps[None]:
        """Its receipt lists the payloads of the earlier candidates, so that they are part of this run."""
        plan, payloads = self._plan, set[str | None]()
        self._candidates = inherited_candidates(plan, read)
        self._inherited, names = len(self._candidates), {one.name for one in self._candidates}
        remembered = [one for one in read_stored(plan.earlier_results, read) if one.name not in names]
        del remembered[: -feedback.MAX_HISTORY]
        for one in self._candidates:
            if tree := one.option.params["tree"]:
                self._jobs.changes[one.option.id] = changes = json.loads(read(str(tree)))
                payloads |= {str(tree), *blobs_of(changes)}
            self._failures += bool(one.outcome and one.outcome.is_failure)
        payloads |= {one.patch for one in (*self._candidates, *remembered)}
        self._remembered = _as_proposals(remembered, read)
        self._selection.inherit(
            list(zip(self._candidates, _as_proposals(self._candidates, read), strict=True))
        )
        yield from self._commit("inherit", {"payloads": sorted(filter(None, payloads))})

    def _propose_until_closed(self) -> Steps[str]:
        while True:
            event = yield NextEvent(self._progress)
            if isinstance(event, Arrival):
                yield from self._take(event)
            elif cause := self._cause_to_stop(event):
                break
            elif self._may_propose(event):
                yield from self._decide(event)
        self._closed = True
        yield Drain()
        yield from self._commit("close", {"schedule": event.to_json(), "cause": cause})
        while isinstance(event := (yield NextEvent(self._progress)), Arrival) or event.running:
            if isinstance(event, Arrival):
                yield from self._take(event)
        for candidate in self._proposing.values():
            candidate.amended = "withdrawn"
            self._selection.note(candidate)
        yield from self._commit("evaluate", {"schedule": event.to_json()})
        return cause

    def complete(self, lane: Lane) -> Steps[list[Evaluation]]:
        """Decide on every candidate that has been paid for, and return all picks."""
        selection = self._selection
        while tasks := [task for task, _ in selection.open.values()]:
            results, incumbent = (yield from lane.work(tasks)), selection.family.incumbent
            for result in results:
                selection.record(result.key, Outcome.from_json(result.value))
            phase = "screen" if selection.family.incumbent is incumbent else "decide"
            yield from lane.commit(phase, None, selection.take_changes()[0], tasks, results)
        return [self._start, *self._candidates]

    @property
    def _room(self) -> int:
        return max((self._plan.design.evaluations or MAX_EVALUATIONS) - len(self._candidates), 0)

    def _may_propose(self, schedule: Schedule) -> bool:
        """A proposer that has run out of ideas would use up the candidates during one slow evaluation."""
        selection = self._selection
        latest = [one.candidate.key for one in selection.history[-MAX_UNMEASURED:]]
        needs_news = selection.open and latest == [""] * MAX_UNMEASURED
        return (
            bool(self._room)
            and not needs_news
            and len(self._proposing) + len(selection.open) < schedule.open_picks
        )

    def _cause_to_stop(self, schedule: Schedule) -> str | None:
        """Patience does not run out during a retest, which may yet give a new best."""
        selection = self._selection
        cause = cause_to_stop(self._plan, self._best, 0 if selection.retesting else selection.since_best)
        made_all = not (self._room or self._proposing or selection.open)
        return cause or schedule.stop or ("evaluations" if made_all else None)

    @property
    def _best(self) -> float | None:
        best, metrics = self._selection.best, self._plan.metrics
        return best.metrics[metrics[0].name] if best.feasible(metrics) else None

    def _progress(self) -> Json:
        """The protocol itself counts the starting tree if this run measured it."""
        return {
            "evaluations": len(self._selection.history) + bool(self._start.inherited_from),
            "failures": self._failures,
            "best": None if (best := self._best) is None else {self._plan.metrics[0].name: best},
            "e_values": self._comparisons.e_values(),
        }

    def _take(self, arrival: Arrival) -> Steps[None]:
        self._arrived.append(arrival)
        selection, key, value = self._selection, arrival.task.key, arrival.result.value
        if candidate := self._proposing.pop(key, None):
            if not (ruling := take_proposal(candidate, value)):
                self._jobs.changes[candidate.option.id] = value["changes"]
                self._lane.keep(encode(value["changes"]))
            assignment = self._assigned[candidate.name][1]
            focus = assignment.cases(assignment.parent.outcome.case_scores)
            selection.proposed(candidate, Proposal(candidate, value.get("excerpt", "")), ruling, focus)
            return (yield from self._commit("select"))
        incumbent, decided, outcome = (
            selection.family.incumbent,
            len(selection.history),
            Outcome.from_json(value),
        )
        self._failures += outcome.is_failure and arrival.task.phase == "evaluate"
        selection.record(key, outcome)
        if selection.due or len(selection.history) > decided:
            yield from self._commit("screen" if selection.family.incumbent is incumbent else "decide")
        return None

    def _seed(self, purpose: str, *where: object) -> int:
        """A run that continues another must not repeat that run's seeds."""
        return derive_seed(self._plan.seed, purpose, self._inherited, self._round, *where)

    def _decide(self, schedule: Schedule) -> Steps[None]:
        """Ask for one proposal, or for all those of a comparison."""
        self._round += 1
        self._assigned = {name: pair for name, pair in self._assigned.items() if pair[0].decision is None}
        family, known = self._selection.family, len(self._selection.history)
        if merge := family.next_merge():
            tasks = [self._request(Assignment(family.incumbent, self._seed("propose"), merge=merge))]
        elif known >= max(self._plan.design.sample, self._compared_at + 1) and (
            controls := self._comparisons.next_controls(self._room)
        ):
            self._compared_at, tasks = known, self._compare(controls)
        else:
            tasks = [self._request(self._assignments(1)[0])]
        for task, candidate, assignment in tasks:
            self._candidates.append(candidate)
            self._proposing[task.key], self._assigned[candidate.name] = candidate, (candidate, assignment)
            self._selection.note(candidate)
            family.proposed(candidate)
        yield from self._commit("propose", {"schedule": schedule.to_json()}, [task for task, _, _ in tasks])

    def _assignments(self, count: int) -> list[Assignment]:
        """They share one parent."""
        running, made = [assignment for _, assignment in self._assigned.values()], list[Assignment]()
        parent = self._selection.family.next_parent({one.parent for one in running}, self._seed("parent"))
        experiments = len(self._selection.family.named) - 1 + len(self._remembered)
        for index in range(count):
            made.append(Assignment.beside(running + made, parent, self._seed("propose", index), experiments))
        return made

    def _compare(self, controls: Sequence[str]) -> list[tuple[Task, AsyncCandidate, Assignment]]:
        """Memory gets every assignment, and each control one of them, at a uniform position."""
        assignments, arms = self._assignments(COMPARED_PICKS), {arm.name: arm for arm in self._plan.arms}
        # A proposer knows its seed, but not these outcomes, so it cannot work out its arm.
        secret = self._seed(
            "secret", [one.candidate.key for one in self._selection.history[-COMPARED_PICKS:]]
        )
        chosen = [(one, "memory") for one in assignments]
        chosen += [(shuffled(assignments, derive_seed(secret, "position", arm))[0], arm) for arm in controls]
        requests = [
            self._request(one, arms[arm], [other for other in assignments if other is not one])
            for one, arm in shuffled(chosen, derive_seed(secret, "order"))
        ]
        for _, candidate, _ in requests:
            candidate.comparison = self._comparisons.count + 1
            candidate.control_of = [arm for arm in controls if arm == candidate.arm]
        self._comparisons.add([candidate for _, candidate, _ in requests])
        return requests

    def _request(
        self, assignment: Assignment, arm: ArmPlan | None = None, beside: Sequence[Assignment] = ()
    ) -> tuple[Task, AsyncCandidate, Assignment]:
        plan, selection, parent, merge = self._plan, self._selection, assignment.parent, assignment.merge
        arm = arm or plan.arms[0]
        history = self._remembered + selection.history[-feedback.MAX_HISTORY :]
        told = feedback.briefing(
            plan, arm.evidence, history, selection.outcomes_of(parent), self._seed("placebo")
        )
        siblings = [
            (one, candidate.hypothesis if candidate.key else None)
            for candidate, one in self._assigned.values()
        ]
        briefing = assignment.briefing(told, [*siblings, *((one, None) for one in beside)], plan.metrics)
        trees = (parent, merge.donor, merge.base) if merge else (parent,)
        changes, *merged = (self._jobs.changes.get(tree.option.id, {}) for tree in trees)
        args: Json = {
            "briefing": self._lane.keep(encode(briefing)),
            "changes": changes,
            "seed": assignment.seed,
        }
        args |= {"merge": {"donor": merged[0], "base": merged[1]}} if merge else {}
        needs = (args["briefing"], *(blob for one in (changes, *merged) for blob in blobs_of(one)))
        position = Position("propose", 0, self._round, arm.name)
        task = Task(self._proposer, position, position.label(), args, needs)
        candidate = AsyncCandidate.awaited(task.key, self._round, arm.name, parent.name)
        candidate.second_parent = merge.donor.name if merge else None
        return task, candidate, assignment

    def _commit(self, phase: str, output: Json | None = None, proposals: Sequence[Task] = ()) -> Steps[None]:
        """Measurements that are due after the search is closed are left for `complete`."""
        (changes, due), events, self._arrived = self._selection.take_changes(), self._arrived, []
        yield from self._lane.commit_events(phase, self._round, changes | (output or {}), events)
        if not self._closed:
            yield Start([*due, *proposals], queued=True)


def take_proposal(candidate: AsyncCandidate, value: Json) -> Ruling | None:
    """Give a candidate what its proposer answered, and return why it cannot be measured, if so."""
    candidate.hypothesis, candidate.patch = value["hypothesis"], value.get("blobs", {}).get("patch")
    if "decision" in value:
        return Ruling(Decision(value["decision"]), value["why"])
    candidate.option = tree_option(value["changes"])
    return None


def _as_proposals(candidates: Sequence[AsyncCandidate], read: Read) -> list[Proposal]:
    """Only the latest can be in a history, so only their diffs are read."""
    proposals = [Proposal(one, "", advances=bool(one.best_number)) for one in candidates]
    for proposal in proposals[-feedback.MAX_HISTORY :]:
        if patch := proposal.candidate.patch:
            proposal.excerpt = clipped(read(patch).decode(), feedback.MAX_DIFF)
    return proposals
