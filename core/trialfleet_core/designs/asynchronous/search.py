"""The lane of an async search.

It takes results as they arrive, and makes one decision at a time. A `decide` receipt binds the outcomes
that a decision starts from, and an `allocate` receipt commits its picks. `close` ends the picking, and
`evaluate` binds the outcomes of the evaluations that were still running then. A `prune` receipt, which can
come between any of them, stops one evaluation.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from trialfleet_core.designs.asynchronous.comparisons import COMPARED_PICKS
from trialfleet_core.designs.asynchronous.decision import Choice, decide
from trialfleet_core.designs.asynchronous.picks import InheritedPick, Pick
from trialfleet_core.designs.asynchronous.state import SearchState
from trialfleet_core.digests import Json, derive_seed
from trialfleet_core.protocol.guidance import Guidance
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import (
    Arrival,
    Drain,
    Lane,
    NextEvent,
    Reached,
    Schedule,
    Start,
    Steps,
    StopTask,
    picks_output,
)
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.steps import AtRung
from trialfleet_core.protocol.tasks import Position, Task
from trialfleet_core.protocol.views import CompactView
from trialfleet_core.space.batches import sample_batch
from trialfleet_core.space.options import Option
from trialfleet_core.space.space import Space

MAX_BATCH = 256
"""The most picks of one decision."""
PAID_BATCH = 4
"""The fewest picks that are asked of a forecast which calls a model."""


@dataclass
class _Decision:
    """A decision that is under way."""

    stages: Generator[list[Task], list[Json], list[Choice]]
    serial: bool
    """Whether its picks wait for all open ones, so that the run does not depend on which is ready first."""
    values: dict[str, Json | None] = field(default_factory=dict)
    """The value of each task of the present stage, by key, once it has arrived."""
    choices: list[Choice] | None = None


class Search:
    def __init__(
        self,
        plan: Plan,
        jobs: Jobs,
        lane: Lane,
        space: Space,
        earlier: Sequence[Observation],
        inherited: Sequence[InheritedPick],
    ) -> None:
        self._plan, self._jobs, self._lane, self._space = plan, jobs, lane, space
        self._unmeasured = [pick for pick in inherited if not pick.closed]
        self._state = SearchState(plan, space, earlier, [pick for pick in inherited if pick.outcome])
        self._inherited = len(self._state.picks)
        self._round = 0
        self._arrived: list[Arrival | Reached] = []
        """The results and rungs that have come since the last receipt."""
        self._sampling: set[str] = set()
        """The keys of the first picks, as long as they have no outcome."""
        self._compared_at = 0
        """How many observations the last comparison was made from."""
        self._sheet_picks = 0
        """How many picks have been made since a decision began with none open."""
        self._decision: _Decision | None = None
        self._exhausted = False

    def steps(self) -> Steps[tuple[list[Pick], str]]:
        """Return every pick, and why the search ended."""
        yield from self._commit_picks("sample", self._first_picks())
        self._sampling = set(self._state.open)
        return (yield from self._pick_until_closed())

    def _pick_until_closed(self) -> Steps[tuple[list[Pick], str]]:
        state = self._state
        while True:
            event = yield from self._next_event()
            if isinstance(event, Arrival):
                self._take(event)
                yield from self._continue_decision()
            elif isinstance(event, Reached):
                yield from self._judge(event)
            elif cause := state.stop or event.stop or self._end_of_options():
                break
            elif self._decision is None and (picks := self._wanted(event)):
                yield from self._begin_decision(event, picks)
        yield Drain()
        yield from self._commit("close", {"schedule": event.to_json(), "cause": cause})
        while True:
            event = yield NextEvent(state.progress)
            if isinstance(event, Arrival):
                self._take(event)
            elif isinstance(event, Reached):
                yield from self._judge(event)
            elif not event.running:
                yield from self._commit("evaluate", {"schedule": event.to_json()})
                return state.picks, cause

    def _next_event(self) -> Steps[Arrival | Reached | Schedule]:
        event: Arrival | Reached | Schedule = yield NextEvent(self._state.progress)
        return event

    def _seed(self, purpose: str) -> int:
        """A run that continues another must not repeat that run's seeds."""
        return derive_seed(self._plan.seed, purpose, self._inherited, self._round)

    def _first_picks(self) -> list[tuple[Pick, Task]]:
        """`design.first`, then what an earlier run left to be measured, then the rest of the sample."""
        state, design = self._state, self._plan.design
        measured = {pick.option.id for pick in state.picks}
        options = {one.id: one for one in map(Option.of, design.first) if one.id not in measured}
        options |= {pick.option.id: pick.option for pick in self._unmeasured}
        missing = design.sample - len(state.evidence.observations) - len(self._unmeasured)
        taken, given = state.taken.ids | options.keys(), list(options.values())
        sample = sample_batch(
            self._space, self._plan.same_in_batch, missing, self._seed("sample"), taken, given
        )
        chosen = [] if state.stop else [*options.values(), *sample][: state.room]
        first_keys = {pick.option.id: pick.first_key for pick in self._unmeasured}
        picks = [self._pick(option, None) for option in chosen]
        for pick, _ in picks:
            pick.first_key = first_keys.get(pick.option.id)
        return picks

    def _pick(self, option: Option, arm: str | None, retake: int = 0) -> tuple[Pick, Task]:
        position = Position("evaluate", 0, self._round, arm)
        task = self._jobs.evaluation(option, position, ["evaluate", 0], retake)
        return Pick("evaluate", 0, self._round, arm, option, task.key), task

    def _take(self, arrival: Arrival) -> None:
        self._arrived.append(arrival)
        if (key := arrival.task.key) in self._state.open:
            self._state.record(key, Outcome.from_json(arrival.result.value))
            self._sampling.discard(key)
        elif self._decision:
            self._decision.values[key] = arrival.result.value

    def _judge(self, event: Reached) -> Steps[None]:
        key, pruner = event.key, self._state.pruner
        if not (pruner and key in self._state.open and pruner.is_new(key, event.rung)):
            return
        self._arrived.append(event)
        if reason := pruner.judge(key, AtRung(event.rung, event.step, event.value)):
            yield StopTask(key, event.step, reason)
            yield from self._commit("prune", {"key": key, "step": event.step, "reason": reason})

    def _end_of_options(self) -> str | None:
        state = self._state
        if state.open or self._decision:
            return None
        if not state.room:
            return "evaluations"
        return "options" if self._exhausted or state.taken.left == 0 else None

    def _wanted(self, schedule: Schedule) -> int:
        """How many picks the next decision is to make, which is 0 if none is due."""
        state = self._state
        if self._exhausted or len(state.open) >= (1 if schedule.lockstep else schedule.open_picks):
            return 0
        wanted = max(schedule.open_picks - len(state.open), schedule.batch)
        # Picking most of a shortlist would be no better than picking at random.
        shortlist = self._plan.arms[0].forecaster.traits.shortlist
        most = max(shortlist // 4, COMPARED_PICKS) if shortlist else MAX_BATCH
        return min(wanted, most, state.room, MAX_BATCH if state.taken.left is None else state.taken.left)

    def _begin_decision(self, schedule: Schedule, picks: int) -> Steps[None]:
        plan, state = self._plan, self._state
        self._round += 1
        yield from self._commit("decide", {"schedule": schedule.to_json()})
        known = len(state.evidence.observations)
        like, rows_left = self._rest_of_sheet(schedule)
        picks = min(picks, rows_left) if like else picks
        may_compare = not self._sampling and known > self._compared_at and not like
        if controls := state.comparisons.next_controls(state.room) if may_compare else []:
            self._compared_at = known
            alone = schedule.lockstep and not plan.same_in_batch
            picks = max(0 if alone else picks, COMPARED_PICKS + len(controls))
        pending = [pick.option for pick in state.open.values()]
        # With one evaluation at a time, how far the running one has come must not affect any pick.
        evidence = state.evidence.with_running(state.running() if schedule.window != 1 else [])
        memory, *others = (
            CompactView(
                plan,
                arm,
                evidence.shown_to(arm.evidence, self._seed("placebo")),
                state.taken,
                self._seed("eligible"),
                picks - len(controls),
                pending,
            )
            for arm in plan.arms
            if arm.name == "memory" or arm.name in controls
        )
        guidance, secret = (
            Guidance(self._jobs, 0, self._round, self._seed),
            state.evidence.secret(self._seed("decide")),
        )
        self._decision = _Decision(
            decide(guidance, memory, others, picks, secret, plan.same_in_batch, like),
            serial=schedule.window == 1,
        )
        yield from self._start_stage(self._decision, next(self._decision.stages))

    def _rest_of_sheet(self, schedule: Schedule) -> tuple[Option | None, int]:
        """In a lab, the pick whose shared values the next ones must have to fill its sheet, and how many.

        A sample or a comparison need not be a whole number of sheets, but a sheet is run as one batch.
        """
        plan, waiting = self._plan, self._state.open.values()
        if not (plan.same_in_batch and plan.evaluator.traits.manual and waiting):
            self._sheet_picks = 0
            return None, 0
        rows_left = -self._sheet_picks % schedule.open_picks
        return [*waiting][-1].option if rows_left else None, rows_left

    def _start_stage(self, decision: _Decision, tasks: list[Task]) -> Steps[None]:
        decision.values = dict.fromkeys(task.key for task in tasks)
        yield Start(tasks)

    def _continue_decision(self) -> Steps[None]:
        """A search that has to stop commits no picks, but it still starts the next stage.

        A restart takes unbound results in another order, so the stop can come sooner than it did before.
        The next stage may have results already, and they are bound only if their tasks are started.
        """
        decision, state = self._decision, self._state
        if decision is None or None in decision.values.values():
            return
        if decision.choices is None:
            try:
                tasks = decision.stages.send([value or {} for value in decision.values.values()])
            except StopIteration as end:
                decision.choices = end.value
            else:
                return (yield from self._start_stage(decision, tasks))
        if not (state.stop or (decision.serial and state.open)):
            self._decision, self._exhausted = None, not decision.choices
            yield from self._commit_picks(
                "allocate", [self._chosen(choice) for choice in decision.choices or ()]
            )

    def _chosen(self, choice: Choice) -> tuple[Pick, Task]:
        pick, task = self._pick(choice.option, choice.arm)
        if choice.compared:
            pick.comparison, pick.control_of = self._state.comparisons.count + 1, choice.control_of
        return pick, task

    def _commit_picks(self, phase: str, picks: Sequence[tuple[Pick, Task]]) -> Steps[None]:
        yield from self._commit(phase, picks_output(picks, "evaluate"))
        self._state.add([pick for pick, _ in picks])
        self._sheet_picks += len(picks)
        yield Start([task for _, task in picks], queued=True)

    def _commit(self, phase: str, output: Json) -> Steps[None]:
        events, self._arrived = self._arrived, []
        return self._lane.commit_events(phase, self._round, output, events)
