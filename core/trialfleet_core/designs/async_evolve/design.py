"""The async design for a repository."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from trialfleet_core.designs.async_evolve.candidates import AsyncCandidate, inherited_candidates, link_repeats
from trialfleet_core.designs.async_evolve.search import Search
from trialfleet_core.designs.asynchronous.design import AsyncDesign
from trialfleet_core.designs.asynchronous.picks import Pick, read_inherited
from trialfleet_core.designs.evolve.design import TreeDesign
from trialfleet_core.designs.evolve.review import settle_reviews
from trialfleet_core.designs.interface import SHARED_PHASES, PhaseOrder, Read, Searched
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.lane import Fork, Lane, Steps
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.space.options import Option

_OPEN = ("evaluate", "inherit", "propose", "select", "screen", "decide")
_AFTER_SEARCH = ("study", "prepare", "screen", "decide")


def _after(*phases: str | None, rounds: int = 0) -> dict[str | None, int]:
    return dict.fromkeys(phases, rounds)


class AsyncEvolveDesign(TreeDesign, AsyncDesign):
    phase_order: ClassVar[PhaseOrder] = {
        **SHARED_PHASES,
        "sample": _after(None, "hold"),
        "hold": _after("evaluate"),
        "inherit": _after(None, "evaluate"),
        "propose": _after(*_OPEN, rounds=1),
        "select": _after(*_OPEN, "close"),
        "screen": _after(*_OPEN, "close", *_AFTER_SEARCH),
        "decide": _after(*_OPEN, "close", *_AFTER_SEARCH),
        "close": _after(*_OPEN),
        "evaluate": _after("sample", "close", "select", "screen", "decide"),
        "review": _after(*_AFTER_SEARCH),
        "finalists": _after(*_AFTER_SEARCH, "review"),
    }
    picking_phases = frozenset({"sample", *_OPEN, "review", "finalists", "choose"})
    picks_take_slots = True

    @property
    def confined(self) -> bool:
        """A gain may be built on an inherited tree whose proposer could read the hidden files."""
        return super().confined and not (self.plan.inheritance and self.plan.inheritance.unconfined)

    def search(self, jobs: Jobs, lane: Lane, read: Read) -> Steps[Searched]:
        own = Lane(0, lane.after)
        steps = Search.run(self.plan, jobs, own, self.proposer_job(jobs), self.confined, read)
        [(search, cause)] = yield Fork([steps])
        lane.after = own.after
        picks = yield from search.complete(lane)
        yield from settle_reviews(lane, picks, self.plan.metrics)
        return Searched(picks, facts={"stopped_by": cause})

    @property
    def search_evaluations(self) -> int:
        """The candidates and the starting tree."""
        return self.plan.design.evaluations + 1 if self.plan.design.evaluations else 0

    @property
    def most_finalists(self) -> int:
        return 1

    def read_search(self, outputs: Sequence[tuple[Receipt, Json]], read: Read) -> list[Evaluation]:
        """A receipt lists each candidate that has changed, so the last entry for it holds."""
        starts = list[Evaluation](read_inherited(self.plan, read))
        named = {one.name: one for one in inherited_candidates(self.plan, read)}
        for receipt, output in outputs:
            if receipt.phase == "sample":
                starts = [Pick.from_pick(receipt, "evaluate", pick) for pick in output["picks"]]
                continue
            for pick in output.get("picks", ()):
                fields = AsyncCandidate.fields_from(pick["extra"])
                if known := named.get(fields["name"]):
                    option = Option(pick["option"], pick["params"])
                    named[known.name] = replace(known, option=option, key=pick["key"], **fields)
                else:
                    named[fields["name"]] = AsyncCandidate.from_pick(receipt, "evaluate", pick, **fields)
            for fields in map(AsyncCandidate.fields_from, output.get("decisions", ())):
                named[fields["name"]] = replace(named[fields["name"]], **fields)
        link_repeats(picks := [*starts, *named.values()])
        return picks

    def binding_phases(self, task_phases: Sequence[str]) -> Collection[str]:
        """A result is bound by whichever receipt comes next after it."""
        of_search = {"propose", "evaluate", "retest"}.intersection(task_phases)
        return {*task_phases, *((*_OPEN, "close") if of_search else ())}

    def exported(
        self, picks: Sequence[Evaluation], arrival: Mapping[str, int], active: bool
    ) -> list[Evaluation]:
        """While the run is active, only decided candidates have lines, so that no line changes."""
        candidates = [one for one in picks if isinstance(one, AsyncCandidate)]
        others = super().exported(
            [one for one in picks if not isinstance(one, AsyncCandidate)], arrival, active
        )
        decided = sorted((one for one in candidates if one.settled), key=lambda one: one.place)
        undecided = [] if active else [one for one in candidates if one.key and not one.settled]
        return [*others[:1], *decided, *undecided, *others[1:]]

    def export_line(self, pick: Evaluation, times: tuple[float | None, float | None]) -> Json:
        return (line := super().export_line(pick, times)) | {"decision": line.get("decision")}
