"""One replicate's search: a shared sample, then rounds of forecast, allocation and evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from trialfleet_core.digests import Json, derive_seed, shuffled
from trialfleet_core.evaluations import Evaluation
from trialfleet_core.options import Option
from trialfleet_core.outcomes import Observation
from trialfleet_core.plan import ArmPlan, Plan
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Lane, Picks, Steps, picks_output
from trialfleet_core.protocol.views import View, arm_evidence, arm_view
from trialfleet_core.space import Space
from trialfleet_core.tasks import HOLD, Task


@dataclass
class Search:
    plan: Plan
    space: Space
    jobs: Jobs
    memory: Sequence[Observation]
    lane: Lane
    evaluations: list[Evaluation] = field(default_factory=list)

    def steps(self) -> Steps[list[Evaluation]]:
        yield from self._sample()
        for round in range(1, self.plan.design.rounds + 1):
            views = [view for arm in self.plan.arms if (view := self._view(arm, round)).size]
            if not views:
                break
            cards = yield from self._reflect(round, views)
            forecasts = yield from self._forecast(round, views, cards)
            picks = yield from self._allocate(round, views, forecasts)
            self.evaluations += yield from self._evaluate(round, picks)
        return self.evaluations

    def _seed(self, purpose: str, *position: object) -> int:
        """No arm is part of a position, so all arms have the same seeds."""
        return derive_seed(self.plan.seed, purpose, self.lane.replicate, *position)

    def _sample(self) -> Steps[None]:
        """If nothing succeeds, the cause is most often outside the study, so resuming measures it again."""
        options = self.space.sample(self.plan.design.sample, self._seed("sample"))
        for retake in count():
            picks = self._picks(0, None, options, retake)
            yield from self.lane.commit("sample", 0, picks_output(picks, "evaluate"))
            self.evaluations = yield from self._evaluate(0, picks)
            outcomes = [one.outcome for one in self.evaluations if one.outcome]
            if any(outcome.status == "ok" for outcome in outcomes):
                return
            reason = (
                f"nothing succeeded in the sample of replicate {self.lane.replicate} "
                f"({outcomes[0].reason or outcomes[0].status}). Mend the study or raise design.sample; "
                "if the cause was outside the study, running it again measures the sample again"
            )
            args = {"reason": reason, "until": "resumed", "after": picks[0][1].key}
            yield from self.lane.phase("hold", 0, [Task(HOLD, ["hold", self.lane.replicate, retake], args)])

    def _view(self, arm: ArmPlan, round: int) -> View:
        own = [one for one in self.evaluations if one.arm in (None, arm.name)]
        seen = [*self.memory, *(Observation(one.option, one.outcome) for one in own if one.outcome)]
        evidence = arm_evidence(arm.evidence, seen, self.plan.design.notes, self._seed("placebo", round))
        taken = sorted(one.option.id for one in own)
        return arm_view(self.plan, self.space, arm, evidence, taken, self._seed("eligible", round))

    def _task(self, phase: str, round: int, view: View, args: Json, *needs: str) -> Task:
        arm = view.arm.name
        slot = [phase, self.lane.replicate, round, arm]
        args = {"evidence": self.lane.keep(view.evidence), "seed": self._seed(phase, round), **args}
        if phase != "reflect":
            args["eligible"] = self.lane.keep(view.eligible)
            needs += (args["eligible"], *map(self.lane.keep, view.drawn))
        return Task(self.jobs.of(phase, arm), slot, args, (args["evidence"], *needs), arm)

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

    def _allocate(
        self, round: int, views: Sequence[View], forecasts: dict[str | None, list[str]]
    ) -> Steps[Picks]:
        tasks = []
        for view in views:
            parts = forecasts[view.arm.name]
            args = {"forecast": parts, "batch": min(self.plan.design.batch, view.size)}
            tasks.append(self._task("allocate", round, view, args, *parts))
        results = yield from self.lane.work(tasks)
        picks = []
        for view, result in zip(views, results, strict=True):
            picks += self._picks(round, view.arm.name, list(view.options(result.value["rows"])))
        yield from self.lane.commit("allocate", round, picks_output(picks, "evaluate"), tasks, results)
        return picks

    def _picks(self, round: int, arm: str | None, options: Sequence[Option], retake: int = 0) -> Picks:
        replicate = self.lane.replicate
        width = {"per-arm": 4, "per-replicate": 2, "per-run": 1}[self.plan.design.reuse]
        slot = ["evaluate", replicate, round, arm][:width]
        tasks = [
            self.jobs.evaluation(option, slot, arm if width == 4 else None, retake) for option in options
        ]
        return [
            (Evaluation("evaluate", replicate, round, arm, option, task.key), task)
            for option, task in zip(options, tasks, strict=True)
        ]

    def _evaluate(self, round: int, picks: Picks) -> Steps[list[Evaluation]]:
        """In an order shuffled across arms, so that a warm cache or a drifting machine favours none."""
        return self.lane.measure("evaluate", round, picks, partial(shuffled, seed=self._seed("order", round)))
