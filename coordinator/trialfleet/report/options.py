"""Each option that the search measured, once, with its mean outcome and its rank."""

from functools import cached_property

import numpy as np

from trialfleet.report.evaluations import EvaluationTable, Mask, scores, within_limits
from trialfleet.report.scales import Numbers
from trialfleet_core.study.spec import Metric


class OptionTable:
    """Each array has an entry for each option. A measurement that picks share counts once."""

    def __init__(self, table: EvaluationTable, metrics: tuple[Metric, ...]) -> None:
        self._table, self._metrics = table, metrics
        searched = np.flatnonzero(table.searched)
        once = {table.rows[row].key: row for row in searched[::-1].tolist()}
        measured = np.sort(np.array(list(once.values()), np.intp))
        # Successes come first, so that an option's own row is a success if it has one.
        self._measured = measured[np.argsort(~table.succeeded[measured], kind="stable")]
        ids = [table.rows[row].option.id for row in self._measured.tolist()]
        self.index = {option: place for place, option in enumerate(dict.fromkeys(ids))}
        self._of_measured = np.array([self.index[option] for option in ids], np.intp)
        self.rows = self._measured[np.unique(self._of_measured, return_index=True)[1]]
        """The row of the evaluation table that stands for each option."""
        self.measurements = np.bincount(self._of_measured, minlength=len(self))
        self.means = [self._mean(column.values) for column in table.metrics]
        """For each metric, the mean of the option's successes, or NaN."""

    def __len__(self) -> int:
        return len(self.rows)

    def _mean(self, values: Numbers) -> Numbers:
        """It averages differences from one value, so that equal values keep their exact value and ties."""
        known = ~np.isnan(values[self._measured])
        values, options = values[self._measured][known], self._of_measured[known]
        first = np.full(len(self), np.nan)
        first[options] = values
        counts = np.bincount(options, minlength=len(self))[options]
        half = np.bincount(options, values / 2 / counts - first[options] / 2 / counts, len(self))
        return np.asarray(first + half + half)

    @cached_property
    def feasible(self) -> Mask:
        return within_limits(self._metrics, self.means)

    @cached_property
    def can_be_best(self) -> Mask:
        return self.feasible & self._table.contends[self.rows]

    @cached_property
    def ranked(self) -> Mask:
        """An inherited success may lack the first metric. It has no rank, and must not count as a failure."""
        return ~(self._table.succeeded[self.rows] & np.isnan(self.means[0]))

    @cached_property
    def ranks(self) -> Numbers:
        """Higher is better: failures, then pruned options, those that break a limit, and the rest."""
        score = scores(self._metrics[0], self.means[0])
        grade = np.select([self.feasible, ~np.isnan(score), self._table.pruned[self.rows]], [3, 2, 1], 0)
        by_score = np.unique(np.nan_to_num(score), return_inverse=True)[1]
        standing = (grade * len(self) + by_score)[self.ranked]
        _, group, sizes = np.unique(standing, return_inverse=True, return_counts=True)
        ranks = np.full(len(self), np.nan)
        ranks[self.ranked] = (np.cumsum(sizes) - sizes / 2)[group]
        return ranks
