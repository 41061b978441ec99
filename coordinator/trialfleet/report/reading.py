"""What every section starts from, and what it hands back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from trialfleet.ledger.records import State
from trialfleet.results.branch import kept
from trialfleet.results.history import History
from trialfleet_core.designs.rounds.verdict import Scores, completed, replicate_scores
from trialfleet_core.protocol.evaluations import Evaluation, average, by_option
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option, Params
from trialfleet_core.study.spec import Metric

# Mid-tones, which show on a light page and on a dark one.
BLUE, ORANGE, GREY, GREEN = "#2b74d9", "#e08214", "#8a9099", "#14997a"
FURTHER = (GREEN, "#c65ba6", "#7d62d9", "#b59a10", "#d6504a", "#2fa8c9", "#9a6a44")
_STANDARD = {"memory": BLUE, "placebo": ORANGE, "neutral": GREY}


@dataclass(frozen=True)
class Section:
    """`name` is its anchor and its template, which sees the keys of `content`."""

    name: str
    title: str
    content: Mapping[str, object]


class Reading:
    """A run, with whatever several sections need worked out once."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.plan = history.plan
        self.summary = history.summary()
        self.finished = history.row.state == State.FINISHED
        self.primary = self.plan.metrics[0]
        further = cycle(FURTHER)
        self.colours = {arm.name: _STANDARD.get(arm.name) or next(further) for arm in self.plan.arms}

    @cached_property
    def compared(self) -> list[Evaluation]:
        """The search's evaluations, in the rounds that every arm has completed."""
        return completed(self.history.picks)

    @cached_property
    def scores(self) -> Scores:
        return replicate_scores(self.compared, self.plan.metrics, list(self.colours))

    @cached_property
    def options(self) -> list[tuple[Option, Outcome]]:
        """Each option that the search measured, once, with its mean outcome."""
        search = [one for one in self.history.picks if one.phase == "evaluate"]
        return [(option, average(outcomes, self.plan.metrics)) for option, outcomes in by_option(search)]

    @cached_property
    def starts(self) -> list[Evaluation]:
        """Round 0 of each replicate."""
        return [one for one in self.history.picks if one.round == 0]

    @cached_property
    def keeps(self) -> list[Evaluation]:
        """Of an evolved repository, the candidates that lead to the best tree."""
        return kept(self.history)

    def described(self, option: str, params: Params) -> Params:
        """A tree's only parameter is a digest, so it is known by the hypothesis that led to it."""
        if not self.plan.evolve:
            return params
        return {"change": self._hypotheses.get(option, "none, the starting tree")}

    @cached_property
    def _hypotheses(self) -> dict[str, str]:
        proposed = (one for one in reversed(self.history.picks) if "hypothesis" in one.extra)
        return {one.option.id: one.extra["hypothesis"] for one in proposed}


def direction(metric: Metric) -> str:
    return f"{'higher' if metric.goal == 'max' else 'lower'} is better"
