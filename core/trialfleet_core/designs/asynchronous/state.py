"""What an async search knows at one moment: its picks, their outcomes, and whether it has to stop."""

from collections.abc import Sequence

from trialfleet_core.designs.asynchronous.comparisons import Comparisons
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.designs.asynchronous.pruning import Pruner
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.steps import STEP
from trialfleet_core.protocol.views import Taken
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import MAX_EVALUATIONS


def cause_to_stop(plan: Plan, best: float | None, since_best: int) -> str | None:
    """`best` is the best value of the first metric within the limits, found `since_best` outcomes ago."""
    design, score = plan.design, plan.metrics[0].score
    if best is not None and design.stop_at is not None and score(best) >= score(design.stop_at):
        return "stop_at"
    return "patience" if design.patience and since_best >= design.patience else None


class SearchState:
    def __init__(
        self, plan: Plan, space: Space, earlier: Sequence[Observation], inherited: Sequence[Pick]
    ) -> None:
        """`earlier` are the results in `[memory]`, and `inherited` are picks with outcomes."""
        self._plan, self._space, self._earlier = plan, space, earlier
        self.comparisons = Comparisons(plan)
        self.start_from(inherited)

    def start_from(self, inherited: Sequence[Pick], own: Sequence[Pick] = ()) -> None:
        """Know only these picks, whose outcomes came in this order. The comparisons stay as they are."""
        plan, space, earlier = self._plan, self._space, self._earlier
        self.picks: list[Pick] = []
        self.open: dict[str, Pick] = {}
        """The picks that have no outcome yet, by the key of their task."""
        self.evidence = EvidenceLog(plan, earlier)
        self.taken = Taken(space, () if plan.design.repeats else (one.option.id for one in earlier))
        self.pruner = Pruner(plan.prune, plan.metrics) if plan.prune else None
        self.stop: str | None = None
        """Why the search makes no more picks, once that is so."""
        self._best: float | None = None
        self._failures = self._pruned = self._since_best = 0
        for pick in inherited:
            assert pick.outcome
            self.picks.append(pick)
            self.taken.add(pick.option.id)
            self._learn(pick, pick.outcome)
        self.reconsider_stop()
        for pick in own:
            self._open(pick)
            if pick.outcome:
                self.record(pick.key, pick.outcome)

    @property
    def room(self) -> int:
        """How many more picks `design.evaluations` allows."""
        return max((self._plan.design.evaluations or MAX_EVALUATIONS) - len(self.picks), 0)

    def add(self, picks: Sequence[Pick]) -> None:
        for pick in picks:
            self._open(pick)
        if members := [pick for pick in picks if pick.comparison]:
            self.comparisons.add(members)

    def _open(self, pick: Pick) -> None:
        self.picks.append(pick)
        self.open[pick.key] = pick
        self.taken.add(pick.option.id)

    def record(self, key: str, outcome: Outcome) -> None:
        pick = self.open.pop(key)
        pick.outcome = outcome
        self._since_best += 1
        self._learn(pick, outcome)
        self.stop = self.stop or self._cause_to_stop()

    def reconsider_stop(self) -> None:
        """For outcomes that came together, of which a later one may undo what an earlier one caused."""
        self.stop = self._cause_to_stop()

    def _cause_to_stop(self) -> str | None:
        return cause_to_stop(self._plan, self._best, self._since_best)

    def _learn(self, pick: Pick, outcome: Outcome) -> None:
        metrics = self._plan.metrics
        self.evidence.add(Observation(pick.option, outcome))
        self._failures += outcome.is_failure
        self._pruned += outcome.status == "pruned"
        if self.pruner and pick.in_space:
            self.pruner.ended(pick.key, outcome)
        if pick.in_space and outcome.feasible(metrics):
            value, score = outcome.metrics[metrics[0].name], metrics[0].score
            if self._best is None or score(value) > score(self._best):
                self._best, self._since_best = value, 0

    def running(self) -> list[Observation]:
        """The open picks that have reached a rung, each with its first metric at those rungs."""
        name = self._plan.metrics[0].name
        return [
            Observation(
                self.open[key].option,
                Outcome("running", steps=[{STEP: at.rung, name: at.value} for at in reached]),
            )
            for key, reached in (self.pruner.running.items() if self.pruner else ())
        ]

    def progress(self) -> Json:
        primary = self._plan.metrics[0]
        return {
            "evaluations": len(self.picks) - len(self.open),
            "failures": self._failures,
            **({"pruned": self._pruned} if self._pruned else {}),
            "best": None if self._best is None else {primary.name: self._best},
            "e_values": self.comparisons.e_values(),
        }
