"""The async design."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar

from trialfleet_core.designs.asynchronous.comparisons import Comparisons
from trialfleet_core.designs.asynchronous.manual import ManualSearch, manual_steps, read_rows
from trialfleet_core.designs.asynchronous.picks import Pick, read_inherited
from trialfleet_core.designs.asynchronous.search import Search
from trialfleet_core.designs.interface import SHARED_PHASES, Design, PhaseOrder, Read, Searched
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import TELL, Fork, Lane, Steps
from trialfleet_core.protocol.receipts import Receipt

_SEARCH_PHASES = ("decide", "allocate", "prune", TELL, "close", "evaluate")


class AsyncDesign(Design):
    phase_order: ClassVar[PhaseOrder] = {
        **SHARED_PHASES,
        "sample": {None: 0},
        "decide": {"sample": 1, "allocate": 1},
        "allocate": {"decide": 0},
        "close": {"sample": 0, "decide": 0, "allocate": 0},
        "evaluate": {"close": 0},
    }
    picking_phases = frozenset({"sample", "allocate", "finalists", "choose", TELL})
    reuses_results = False  # it inherits outcomes instead, and the user is told which
    paced = True
    added_fields = ("started", "ended", "inherited", "comparison", "steps", "artifacts")

    def search(self, jobs: Jobs, lane: Lane, read: Read) -> Steps[Searched]:
        own = Lane(0, lane.after)
        given = (self.plan, jobs, own, *self.read_space(read), read_inherited(self.plan, read))
        if self.plan.evaluator.traits.manual:
            yield from manual_steps(self, jobs, own, ManualSearch(*given))
        search = Search(*given)
        [(picks, cause)] = yield Fork([search.steps()])
        lane.after = own.after
        return Searched(list(picks), facts={"stopped_by": cause})

    @property
    def search_evaluations(self) -> int:
        return self.plan.design.evaluations or 0

    @property
    def evaluations(self) -> int:
        return super().evaluations if self.search_evaluations else 0

    def contenders(self, evaluations: Sequence[Evaluation]) -> Sequence[Evaluation]:
        return [one for one in evaluations if not isinstance(one, Pick) or one.in_space]

    def verdict(self, evaluations: Sequence[Evaluation], ended: Searched | None) -> Json:
        return Comparisons.among(self.plan, evaluations).verdict(final=ended is not None)

    def interim_verdict(self, verdict: Json, active: bool) -> Json | None:
        """An e-value stays valid however often it is looked at."""
        return verdict

    def read_picks(self, outputs: Iterable[tuple[Receipt, Json]], read: Read) -> list[Evaluation]:
        if self.plan.evaluator.traits.manual:
            return read_rows(read_inherited(self.plan, read), outputs)
        return super().read_picks(outputs, read)

    def read_search(self, outputs: Sequence[tuple[Receipt, Json]], read: Read) -> list[Evaluation]:
        inherited: list[Evaluation] = [pick for pick in read_inherited(self.plan, read) if pick.outcome]
        return inherited + [
            Pick.from_pick(receipt, "evaluate", pick, **pick.get("extra", {}))
            for receipt, output in outputs
            for pick in output["picks"]
        ]

    def binding_phases(self, task_phases: Sequence[str]) -> Collection[str]:
        """A result is bound by whichever receipt comes next after it."""
        of_search = {"reflect", "forecast", "allocate", "evaluate"}.intersection(task_phases)
        return {*task_phases, *(_SEARCH_PHASES if of_search else ())}

    def exported(
        self, picks: Sequence[Evaluation], arrival: Mapping[str, int], active: bool
    ) -> list[Evaluation]:
        """In the order in which their results arrived, so that lines are only ever appended."""
        measured = super().exported(picks, arrival, active)
        return sorted(measured, key=lambda one: -1 if one.inherited_from else arrival.get(one.key, -1))

    def export_line(self, pick: Evaluation, times: tuple[float | None, float | None]) -> Json:
        added = dict.fromkeys(self.added_fields) | {"started": times[0], "ended": times[1]}
        return (line := pick.to_json()) | added | {"steps": [], "artifacts": []} | line
