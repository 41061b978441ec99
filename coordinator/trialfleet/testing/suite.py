"""The base of the suites. It finds, binds and loads a plug-in as a run does, for tests to call directly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from trialfleet.planning.planner import plan_study
from trialfleet_core.protocol.jobs import prepare_job
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_core.study.spec import Metric, StudySpec
from trialfleet_workers.plugins.context import Context, Slot
from trialfleet_workers.runtime.actions import TaskCall, load_plugin
from trialfleet_workers.runtime.blobs import BlobCache, RunBlobs

Table = Mapping[str, Any]

GRID: Table = {"grid": {"x": list(range(12)), "mode": ["a", "b", "c"]}}
SCORE: Table = {"score": "max"}
PENDING = tuple(Option.of({"x": x + 0.5, "mode": mode}) for x in range(21) for mode in "abz")
"""Picks in flight. As in a space of ranges, their values are not among the levels of `GRID`."""


@dataclass(frozen=True)
class BoundPlugin:
    plugin: Any
    traits: Traits
    options: Catalogue
    metrics: Sequence[Metric]
    context: Callable[[], Context]
    """Makes a new context, since each task has its own."""

    def sample(self, count: int) -> list[Option]:
        return list(self.options.take(range(count)))

    def evidence(self, count: int, measure: Callable[[Table], float | None]) -> list[Observation]:
        """Observations of the first options. `measure` gives every metric's value, or `None` to fail."""
        names = [metric.name for metric in self.metrics]
        return [
            Observation(option, Outcome.measured(dict.fromkeys(names, measure(option.params)), names))
            for option in self.sample(count)
        ]


class Suite:
    role: ClassVar[str]
    kind: ClassVar[str]
    """The name of the plug-in's entry point."""
    settings: ClassVar[Table] = {}
    """Its keys in a study."""
    folder: ClassVar[str | Path] = "."
    """The folder that paths in `settings` are relative to."""

    @contextmanager
    def _bound(self, options: Table = GRID, metrics: Table = SCORE) -> Iterator[BoundPlugin]:
        tables = {"evaluator": {"kind": "manual"}, self.role: {"kind": self.kind, **self.settings}}
        study = StudySpec.parse(
            {"name": "suite", "options": options, "metrics": metrics, "design": {"sample": 1}, **tables}
        )
        planned = plan_study(study, Path(self.folder))
        binding = dict(planned.plan.plugins)[self.role]
        job, space = prepare_job(self.role, binding), planned.space
        plugin, blobs = load_plugin(job), RunBlobs(BlobCache(None), planned.blobs.get)
        with TemporaryDirectory() as scratch:

            def context() -> Context:
                return TaskCall(
                    job, TaskMessage("", {}, ()), blobs, Slot(Path(scratch)), plugin=plugin
                ).context

            prepared = plugin.prepare(context()) if binding.traits.prepares else {}
            assert space
            listed = space.draw(40, 1, (), ()) if space.listed is None else space.listed
            yield BoundPlugin(
                plugin,
                binding.traits,
                listed,
                planned.plan.metrics,
                lambda: replace(context(), prepared=prepared),
            )


def require_repeatable(answer: Callable[[int], object]) -> None:
    """Assert that `answer(seed)` is the same in any order and thread, as one plug-in serves every arm."""
    seeds = [1, 2, 3, 4]
    first = [answer(seed) for seed in seeds]
    again = [answer(seed) for seed in reversed(seeds)][::-1]
    assert again == first, "the same request got another answer; take all randomness from request.seed"
    with ThreadPoolExecutor(len(seeds)) as threads:
        together = list(threads.map(answer, seeds))
    assert together == first, "answers change when threads share the plug-in; keep no state in it"
