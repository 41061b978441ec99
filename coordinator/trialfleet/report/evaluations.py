"""Every evaluation of a run as a row of one table, from which the lists and pictures are made."""

from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from trialfleet.ledger.records import Attempt, AttemptState, State
from trialfleet.report.columns import Column
from trialfleet.report.scales import Numbers
from trialfleet.report.text import clipped
from trialfleet.results.presentation.interface import Presentation
from trialfleet_core.designs.async_evolve.candidates import AsyncCandidate
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.study.spec import Metric, objectives

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]

IN_PROGRESS = "in progress"
"""The status of a pick that has been sent to a queue. The ledger does not know when a worker takes it."""
_ID_CHARACTERS = 12


class EvaluationTable:
    """Its rows are the picks, with or without an outcome, and then the measurements that are not picks."""

    def __init__(self, shown: Presentation) -> None:
        self._shown, self._history, self._metrics = shown, shown.history, shown.plan.metrics
        self.rows = [*self._history.picks, *self._history.repeats]
        self.params = [shown.described(one.option.id, one.option.params) for one in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def id_of(self, row: int) -> str:
        """What a row is called in an address. Unlike its number, it does not change as the run grows."""
        one = self.rows[row]
        return one.name if isinstance(one, Candidate) else one.key[:_ID_CHARACTERS]

    def setting(self, row: int, most: int = 100) -> str:
        """A row's parameters on one line."""
        labels = ((column.name, column.label(column.values[row])) for column in self.parameters[:most])
        return ", ".join(
            f"{clipped(name, 60)} = {label}" for name, label in labels if name in self.params[row]
        )

    def rows_called(self, name: str) -> list[int]:
        """Several picks can share one measurement."""
        return [row for row in range(len(self)) if self.id_of(row) == name]

    @cached_property
    def row_of_key(self) -> dict[str, int]:
        return {one.key: row for row, one in reversed(list(enumerate(self.rows)))}

    @cached_property
    def open_attempts(self) -> dict[str, Attempt]:
        """The attempt that is out for each task, by the task's key."""
        attempts = self._history.attempts
        return {key: one for one in attempts if one.state is AttemptState.OPEN for key in one.tasks}

    def _status_without_outcome(self, one: Evaluation) -> str:
        if one.key in self.open_attempts:
            return IN_PROGRESS
        if isinstance(one, Pick) and one.withdrawn:
            return "skipped"
        if isinstance(one, AsyncCandidate) and one.proposing:
            return "being proposed"
        return "waiting" if one.key and self._history.row.state != State.FINISHED else "not measured"

    @cached_property
    def status(self) -> Column:
        found = [
            one.outcome.status if one.outcome else self._status_without_outcome(one) for one in self.rows
        ]
        return Column.of("status", "status", found)

    @cached_property
    def origin(self) -> Column:
        """The arm that picked each row, or else why it was measured."""
        start = "sample" if self._history.plan.evolve is None else "start"
        found = [
            one.phase if one.phase != "evaluate" else "inherited" if one.inherited_from else one.arm or start
            for one in self.rows
        ]
        return Column.of("origin", "picked by", found)

    @cached_property
    def metrics(self) -> list[Column]:
        measured = [one.outcome.metrics if one.outcome else {} for one in self.rows]
        return [
            Column(f"metrics.{name}", name, np.array([one.get(name) for one in measured], np.float64))
            for name in (metric.name for metric in self._metrics)
        ]

    @cached_property
    def parameters(self) -> list[Column]:
        return [
            Column.of(f"params.{name}", name, [one.get(name) for one in self.params])
            for name in dict.fromkeys(chain.from_iterable(self.params))
        ]

    @cached_property
    def columns(self) -> dict[str, Column]:
        """By key, in the order in which they are shown."""
        number = Column("number", "#", np.arange(1, len(self) + 1, dtype=np.float64))
        found = [number, self.status, *self.metrics, *self.parameters, *self._optional_columns()]
        return {column.key: column for column in found}

    def _optional_columns(self) -> list[Column]:
        """Those that tell something about this run."""
        rows, plan, found = self.rows, self._history.plan, [self.origin]
        if len(objectives(self._metrics)) > 1:
            found.append(Column("front", "Pareto front", np.where(self.on_front, 0.0, np.nan), ["yes"]))
        if plan.evolve:
            decisions = [
                str(one.decision or "") or None if isinstance(one, Candidate) else None for one in rows
            ]
            found.append(Column.of("decision", "decision", decisions))
        if plan.design.replicates > 1:
            found.append(Column.of("replicate", "replicate", [one.replicate for one in rows]))
        if not self._history.design.paced:
            found.append(Column.of("round", "round", [one.round for one in rows]))
        if not (plan.evaluator.traits.cheap or plan.evaluator.traits.manual):
            times = np.array([self._history.times(one.key) for one in rows], np.float64).reshape(-1, 2)
            found.append(Column("seconds", "seconds", (times[:, 1] - times[:, 0]).round(2)))
        return found

    def having(self, column: Column, *levels: str) -> Mask:
        return np.isin(column.values, [column.codes[level] for level in levels if level in column.codes])

    @cached_property
    def succeeded(self) -> Mask:
        return self.having(self.status, "ok")

    @cached_property
    def failed(self) -> Mask:
        return self.having(self.status, "failed", "timeout")

    @cached_property
    def pruned(self) -> Mask:
        return self.having(self.status, "pruned")

    @cached_property
    def searched(self) -> Mask:
        """The rows of the search itself that have an outcome."""
        of_search = np.array([one.phase == "evaluate" for one in self.rows], bool)
        return np.asarray(of_search & (self.succeeded | self.failed | self.pruned))

    @cached_property
    def contends(self) -> Mask:
        """Whether a row's option can be the best. An inherited one may be outside the space."""
        contenders = set(map(id, self._history.design.contenders(self.rows)))
        return np.array([id(one) in contenders for one in self.rows], bool)

    @cached_property
    def feasible(self) -> Mask:
        return within_limits(self._metrics, [column.values for column in self.metrics])

    @cached_property
    def on_front(self) -> Mask:
        front = {member["option"] for member in self._shown.summary.get("pareto", ())}
        return np.asarray(self.succeeded & np.array([one.option.id in front for one in self.rows], bool))

    @cached_property
    def best_first(self) -> Rows:
        """All rows, ordered by the limits and then the first metric."""
        score = np.nan_to_num(scores(self._metrics[0], self.metrics[0].values), nan=-np.inf)
        return np.lexsort((-score, ~(self.feasible & self.contends)))


def quantities(metric: Metric, values: Numbers) -> Numbers:
    """`Metric.quantity`, for a whole column."""
    if metric.target is None:
        return values
    different, places = np.unique(values, return_inverse=True)
    return np.array([one if np.isnan(one) else metric.quantity(one) for one in different])[places]


def scores(metric: Metric, values: Numbers) -> Numbers:
    """More is better."""
    return metric.sign * quantities(metric, values)


def within_limits(metrics: tuple[Metric, ...], values: list[Numbers]) -> Mask:
    """`Outcome.feasible`, for whole columns of metrics."""
    allowed = ~np.isnan(values[0])
    for metric, own in zip(metrics, values, strict=True):
        if metric.at_least is not None:
            allowed &= own >= metric.at_least
        if metric.at_most is not None:
            allowed &= own <= metric.at_most
    return allowed
