"""The phases that every replicate has, whether its options are listed or proposed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, ClassVar, TypeVar

from trialfleet_core.digests import Json, derive_seed, shuffled
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.guidance import Answers, Guidance
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Lane, Picks, Steps, picks_output
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.tasks import HOLD, Position, Result, Task
from trialfleet_core.protocol.views import CompactView, View
from trialfleet_core.space.batches import shared_by
from trialfleet_core.space.options import Option

T = TypeVar("T")


@dataclass
class Replicate:
    failed_sample: ClassVar[str] = (
        "nothing succeeded in the sample of replicate {replicate} ({cause}). {fix} the study"
    )
    """The start of the reason with which the run pauses if the whole sample fails."""

    plan: Plan
    jobs: Jobs
    lane: Lane

    def seed(self, purpose: str, *where: object) -> int:
        """It does not depend on the arm, so all arms have the same seeds."""
        return derive_seed(self.plan.seed, purpose, self.lane.replicate, *where)

    def sample(self, options: Sequence[Option]) -> Steps[list[Evaluation]]:
        """Measure the sample. If all of it fails the run pauses, and resuming measures it again."""
        retakes = count()
        while True:
            picks = self.picks(0, None, options, retake := next(retakes))
            yield from self.lane.commit("sample", 0, picks_output(picks, "evaluate"))
            evaluations = yield from self.evaluate(0, picks)
            outcomes = [one.outcome for one in evaluations if one.outcome]
            if any(outcome.status == "ok" for outcome in outcomes):
                return evaluations
            cause, rules = outcomes[0].cause or outcomes[0].status, self.plan.rules
            start = self.failed_sample.format(replicate=self.lane.replicate, cause=cause, fix=rules.fix_word)
            reason = (
                f"{start} or, if the cause was elsewhere, run the study again to repeat these measurements"
            )
            yield from self.hold(0, retake, reason, picks[0][1].key)

    def hold(self, round: int, number: int, reason: str, after: str) -> Steps[None]:
        """Pause until the run is resumed. The reason is part of the task's key, so the protocol fixes it."""
        replicate, args = self.lane.replicate, {"reason": reason, "until": "resumed", "after": after}
        task = Task(HOLD, Position("hold", replicate, round), ["hold", replicate, number], args)
        yield from self.lane.phase("hold", round, [task])

    def guide(self, round: int, views: Sequence[View], truth: EvidenceLog) -> Steps[Picks]:
        """Reflect, forecast and allocate for each view, and commit the picks."""
        guidance = Guidance(self.jobs, self.lane.replicate, round, lambda phase: self.seed(phase, round))
        sent = self.in_secret_order(round, views, truth)
        reflected = yield from self._phase("reflect", round, guidance.reflect(sent))
        if self.plan.same_in_batch:
            sent, forecasts = yield from self._forecast_batches(round, guidance, sent, reflected)
        else:
            forecasts = yield from self._phase("forecast", round, guidance.forecast(sent, reflected))
        tasks = [guidance.allocate(view, forecasts, self.plan.design.batch) for view in sent]
        results = yield from self.lane.work(tasks)
        values = {task.arm: result.value for task, result in zip(tasks, results, strict=True)}
        picks = []
        for view in views:
            picks += self.picks(round, view.arm.name, view.picked(values[view.arm.name]))
        yield from self.lane.commit("allocate", round, self.allocated(picks), tasks, results)
        return picks

    def _forecast_batches(
        self, round: int, guidance: Guidance, views: Sequence[View], reflected: Answers
    ) -> Steps[tuple[Sequence[View], Answers]]:
        """Let each arm's best option set the values that its batch shares, and forecast those that have them.

        Arms share no value with each other, because that would tell a control what memory has learned.
        """
        names, done, results = self.plan.same_in_batch, list[Task](), list[Result]()

        def work(tasks: Sequence[Task]) -> Steps[Answers]:
            found = yield from self.lane.work(tasks)
            done.extend(tasks)
            results.extend(found)
            return [(task, result.value) for task, result in zip(tasks, found, strict=True)]

        whole = [view for view in views if isinstance(view, CompactView)]
        leading = [view.filling(names, self.plan.design.batch) for view in whole]
        forecasts = yield from work(guidance.forecast(leading, reflected))
        leads = yield from work([guidance.allocate(view, forecasts, 1) for view in leading])
        narrowed = [
            view.sharing(shared_by(best[0], names)) if (best := view.picked(value)) else view
            for view, (_, value) in zip(whole, leads, strict=True)
        ]
        forecasts = yield from work(guidance.forecast(narrowed, reflected))
        yield from self.lane.commit("forecast", round, {}, done, results)
        return narrowed, forecasts

    def in_secret_order(self, round: int, by_arm: Sequence[T], truth: EvidenceLog) -> Sequence[T]:
        """The order in which arms' tasks are sent, so that a plug-in cannot tell its arm from its turn."""
        if not self.plan.rules.secret_shuffles:
            return by_arm
        return shuffled(by_arm, truth.secret(self.seed("turns", round)))

    def _phase(self, phase: str, round: int, tasks: Sequence[Task]) -> Steps[Answers]:
        values = (yield from self.lane.phase(phase, round, tasks)) if tasks else []
        return list(zip(tasks, values, strict=True))

    def allocated(self, picks: Picks) -> Json:
        """The output of the allocate phase."""
        return picks_output(picks, "evaluate")

    def picks(self, round: int, arm: str | None, options: Sequence[Option], retake: int = 0) -> Picks:
        replicate = self.lane.replicate
        by_reuse: dict[str, tuple[Position, list[Any]]] = {
            "per-arm": (Position("evaluate", replicate, round, arm), ["evaluate", replicate, round, arm]),
            "per-replicate": (Position("evaluate", replicate, round), ["evaluate", replicate]),
            "per-run": (Position("evaluate"), ["evaluate"]),
        }
        position, label = by_reuse[self.plan.design.reuse]
        tasks = [self.jobs.evaluation(option, position, label, retake) for option in options]
        return [
            (Evaluation("evaluate", replicate, round, arm, option, task.key), task)
            for option, task in zip(options, tasks, strict=True)
        ]

    def evaluate(self, round: int, picks: Picks) -> Steps[list[Evaluation]]:
        """Measure in an order shuffled across arms, so that caches and drift favour none of them."""
        return self.lane.measure("evaluate", round, picks, partial(shuffled, seed=self.seed("order", round)))
