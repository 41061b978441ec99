"""The data that every section of the report starts from, and what a section returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from trialfleet.results.branch import kept
from trialfleet.results.history import History
from trialfleet.results.presentation.registry import presentation_of
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.rounds.design import RoundsDesign
from trialfleet_core.designs.rounds.verdict import Scores, replicate_scores
from trialfleet_core.protocol.evaluations import Evaluation, average, by_option
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Metric

# Mid-tones, which show on a light page and on a dark one.
BLUE, ORANGE, GREY, GREEN = "#2b74d9", "#e08214", "#8a9099", "#14997a"
PINK, RED, BROWN = "#c65ba6", "#d6504a", "#9a6a44"
FURTHER = (GREEN, PINK, "#7d62d9", "#b59a10", RED, "#2fa8c9", BROWN)
_STANDARD = {"memory": BLUE, "placebo": ORANGE, "neutral": GREY}


@dataclass(frozen=True)
class ReportSection:
    """`name` is its anchor and its template, which sees the keys of `content`."""

    name: str
    title: str
    content: Mapping[str, object]


class ReportData:
    """A run, with the values that several sections need computed once."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.plan = history.plan
        self.shown = presentation_of(history)
        self.summary, self.finished = self.shown.summary, self.shown.finished
        self.primary = self.plan.metrics[0]
        further = cycle(FURTHER)
        self.colours = {arm.name: _STANDARD.get(arm.name) or next(further) for arm in self.plan.arms}

    @cached_property
    def compared(self) -> list[Evaluation]:
        """Of a run in rounds, the evaluations in the rounds that every arm has completed."""
        assert isinstance(self.history.design, RoundsDesign)
        return self.history.design.compared(self.history.picks)

    @cached_property
    def scores(self) -> Scores:
        return replicate_scores(self.compared, self.plan.metrics, list(self.colours))

    @cached_property
    def options(self) -> list[tuple[Option, Outcome]]:
        """Each option that the search measured, once, with its mean outcome."""
        search = [one for one in self.history.picks if one.phase == "evaluate"]
        return [(option, average(outcomes, self.plan.metrics)) for option, outcomes in by_option(search)]

    @cached_property
    def contenders(self) -> set[str]:
        """The ids of the options that can be the best. An inherited one may be outside the space."""
        return {one.option.id for one in self.history.design.contenders(self.history.picks)}

    @cached_property
    def starts(self) -> list[Evaluation]:
        """Round 0 of each replicate."""
        return [one for one in self.history.picks if one.round == 0]

    @cached_property
    def keeps(self) -> list[Candidate]:
        """Of an evolved repository, the candidates that lead to the best tree."""
        return kept(self.history)


def direction(metric: Metric) -> str:
    if metric.goal is None:
        return metric.aim
    return f"{'higher' if metric.goal == 'max' else 'lower'} is better"
