"""The data that every section of the report starts from, and what a section returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from trialfleet.report.evaluations import IN_PROGRESS, EvaluationTable, Rows
from trialfleet.report.options import OptionTable
from trialfleet.report.panels import Link
from trialfleet.report.text import clipped
from trialfleet.results.branch import kept
from trialfleet.results.history import History
from trialfleet.results.presentation.registry import presentation_of
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.rounds.design import RoundsDesign
from trialfleet_core.designs.rounds.verdict import Scores, replicate_scores
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.steps import Step
from trialfleet_core.study.spec import Metric

# Mid-tones, which show on a light page and on a dark one.
BLUE, ORANGE, GREY, GREEN = "#2b74d9", "#e08214", "#8a9099", "#14997a"
PINK, RED, BROWN = "#c65ba6", "#d6504a", "#9a6a44"
FURTHER = (GREEN, PINK, "#7d62d9", "#b59a10", RED, "#2fa8c9", BROWN)
_STANDARD = {"memory": BLUE, "placebo": ORANGE, "neutral": GREY}
STATUS_COLOURS = {"ok": BLUE, "pruned": "#b08be0", "failed": RED, IN_PROGRESS: ORANGE}
ROWS_IN_REPORT = 500


@dataclass(frozen=True)
class ReportSection:
    """`name` is its anchor and its template, which sees the keys of `content`."""

    name: str
    title: str
    content: Mapping[str, object]


class ReportData:
    """A run, with the values that several sections need computed once."""

    def __init__(self, history: History, live: bool = False) -> None:
        """If `live`, it is for the dashboard, whose pages can link to others and are not kept."""
        self.history, self.live = history, live
        self.running_steps: Mapping[str, Sequence[Step]] = {}
        """By task key. The dashboard replaces them as they grow, without reading the rest again."""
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
    def table(self) -> EvaluationTable:
        return EvaluationTable(self.shown)

    @cached_property
    def options(self) -> OptionTable:
        return OptionTable(self.table, self.plan.metrics)

    @cached_property
    def listed(self) -> Rows:
        """The rows of the table that a report has room for."""
        return self.table.best_first[:ROWS_IN_REPORT]

    @property
    def steps(self) -> dict[int, Sequence[Step]]:
        """By row, for the evaluations that have reported any."""
        if not (running := self.running_steps):
            return self._final_steps
        rows = self.table.row_of_key
        return {rows[key]: steps for key, steps in running.items() if key in rows} | self._final_steps

    @cached_property
    def _final_steps(self) -> dict[int, Sequence[Step]]:
        rows = enumerate(self.table.rows)
        return {row: one.outcome.steps for row, one in rows if one.outcome and one.outcome.steps}

    @cached_property
    def _listed(self) -> set[int]:
        return set(self.listed.tolist())

    def href(self, row: int) -> str | None:
        """An evaluation's page in the dashboard, or its row in the report if it has one."""
        if self.live:
            return f"evaluations/{self.table.id_of(row)}"
        return f"#row-{row + 1}" if row in self._listed else None

    def links(self, rows: Iterable[int]) -> list[Link]:
        return [
            Link(self.table.id_of(row), self.href(row), self._label(row), row + 1) for row in map(int, rows)
        ]

    def _label(self, row: int) -> str:
        outcome, status = self.table.rows[row].outcome, self.table.status
        result = outcome and self.shown.measured(outcome.metrics)
        result = clipped(result or status.label(status.values[row]))
        return f"#{row + 1:,}: {result}\n{clipped(self.table.setting(row, 8), 200)}"

    @cached_property
    def starts(self) -> list[Evaluation]:
        """Round 0 of each replicate."""
        return [one for one in self.history.picks if one.round == 0 and not isinstance(one, Candidate)]

    @cached_property
    def keeps(self) -> list[Candidate]:
        """Of an evolved repository, the candidates that lead to the best tree."""
        return kept(self.history)


def direction(metric: Metric) -> str:
    if metric.goal is None:
        return metric.aim
    return f"{'higher' if metric.goal == 'max' else 'lower'} is better"


def axis_name(metric: Metric) -> str:
    """For an axis of the metric's `quantity`."""
    return f"{metric.label} ({'higher' if metric.sign > 0 else 'lower'} is better)"
