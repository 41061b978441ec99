"""The tasks that turn arms' views into picks: reflect, forecast and allocate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trialfleet_core.digests import Json
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.tasks import Position, Task
from trialfleet_core.protocol.views import View

Answers = Sequence[tuple[Task, Json]]
"""Tasks, each with the value of its result."""


@dataclass(frozen=True)
class Guidance:
    jobs: Jobs
    replicate: int | None
    round: int
    seed: Callable[[str], int]
    """Gives the seed of a phase, which is the same for every arm."""

    def reflect(self, views: Sequence[View]) -> list[Task]:
        return [self._task("reflect", view, {}) for view in views if view.arm.forecaster.traits.reflects]

    def forecast(self, views: Sequence[View], reflected: Answers, **args: object) -> list[Task]:
        cards = {task.arm: {"cards": value["cards"]} for task, value in reflected}
        return [
            self._task("forecast", view, {"part": part, **cards.get(view.arm.name, {}), **args})
            for view in views
            for part in view.parts
        ]

    def allocate(self, view: View, forecasts: Answers, batch: int) -> Task:
        own = [value for task, value in forecasts if task.arm == view.arm.name]
        own = [value for value in own if "forecast" in value.get("blobs", ())]  # a part may have no options
        args = {"forecast": [view.forecast_part(value) for value in own], "batch": min(batch, view.size)}
        return self._task("allocate", view, args, *(value["blobs"]["forecast"] for value in own))

    def _task(self, phase: str, view: View, own: Json, *needs: str) -> Task:
        position, inputs = Position(phase, self.replicate, self.round, view.arm.name), view.inputs(phase)
        job, args = self.jobs.of(phase, view.arm.name), {**inputs.args, "seed": self.seed(phase), **own}
        return Task(
            job, position, position.label(), args, (*inputs.needs, *needs), inputs.payloads, inputs.derived
        )
