"""The phases that every replicate has, whether its options are listed or proposed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, ClassVar

from trialfleet_core.digests import Json, derive_seed, shuffled
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Lane, Picks, Steps, picks_output
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.tasks import HOLD, Position, Task
from trialfleet_core.protocol.views import View
from trialfleet_core.space.options import Option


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
            yield from self._hold(outcomes[0].reason or outcomes[0].status, picks[0][1].key, retake)

    def _hold(self, cause: str, after: str, retake: int) -> Steps[None]:
        """Pause until the run is resumed. The reason is part of the task's key, so the protocol fixes it."""
        replicate = self.lane.replicate
        start = self.failed_sample.format(replicate=replicate, cause=cause, fix=self.plan.rules.fix_word)
        reason = f"{start} or, if the cause was elsewhere, run the study again to repeat these measurements"
        args = {"reason": reason, "until": "resumed", "after": after}
        task = Task(HOLD, Position("hold", replicate, 0), ["hold", replicate, retake], args)
        yield from self.lane.phase("hold", 0, [task])

    def guide(self, round: int, views: Sequence[View]) -> Steps[Picks]:
        """Reflect, forecast and allocate for each view, and return the picks, which are then committed."""
        cards = yield from self._reflect(round, views)
        forecasts = yield from self._forecast(round, views, cards)
        tasks = []
        for view in views:
            parts = forecasts[view.arm.name]
            args = {"forecast": parts, "batch": min(self.plan.design.batch, view.size)}
            tasks.append(self._task("allocate", round, view, args, *parts))
        results = yield from self.lane.work(tasks)
        picks = []
        for view, result in zip(views, results, strict=True):
            picks += self.picks(round, view.arm.name, list(view.options(result.value["rows"])))
        yield from self.lane.commit("allocate", round, self.allocated(picks), tasks, results)
        return picks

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

    def _task(self, phase: str, round: int, view: View, args: Json, *needs: str) -> Task:
        arm = view.arm.name
        position = Position(phase, self.lane.replicate, round, arm)
        args = {"evidence": self.lane.keep(view.evidence), "seed": self.seed(phase, round), **args}
        if phase != "reflect":
            args["eligible"] = self.lane.keep(view.eligible)
            needs += (args["eligible"], *map(self.lane.keep, view.drawn))
        return Task(self.jobs.of(phase, arm), position, position.label(), args, (args["evidence"], *needs))

    def _reflect(self, round: int, views: Sequence[View]) -> Steps[dict[str | None, Json]]:
        tasks = [self._task("reflect", round, v, {}) for v in views if v.arm.forecaster.traits.reflects]
        values = (yield from self.lane.phase("reflect", round, tasks)) if tasks else []
        return {task.arm: {"cards": value["cards"]} for task, value in zip(tasks, values, strict=True)}

    def _forecast(
        self, round: int, views: Sequence[View], cards: dict[str | None, Json]
    ) -> Steps[dict[str | None, list[str]]]:
        tasks = [
            self._task("forecast", round, view, {"part": part, **cards.get(view.arm.name, {})})
            for view in views
            for part in view.parts
        ]
        values = yield from self.lane.phase("forecast", round, tasks)
        forecasts: dict[str | None, list[str]] = {}
        for task, value in zip(tasks, values, strict=True):
            forecasts.setdefault(task.arm, []).append(value["blobs"]["forecast"])
        return forecasts
