"""The `table` evaluator: outcomes looked up in measured results."""

import json
from collections.abc import Sequence
from os.path import normpath
from typing import ClassVar

import numpy as np

from trialfleet_core.digests import encode
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.space.options import Catalogue, Params, fold
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import TableFile
from trialfleet_core.tables.descriptors import own_columns
from trialfleet_core.tables.marks import marks_failures, status_columns
from trialfleet_core.tables.reader import Table, read_table
from trialfleet_core.tables.results import Results, results_in, row_outcome
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator
from trialfleet_workers.plugins.pinning import Pinning

Measurements = dict[str, list[list[float | None]]]
"""By option id, a row of metrics for each time that it was measured."""


class TableEvaluator(Evaluator, TableFile):
    """Repeated rows are repeated measurements, of which an evaluation draws one by its seed."""

    version: ClassVar[str] = "1"

    def bind(self, pinning: Pinning) -> Traits:
        if pinning.listed is None:
            raise BadInput(
                f'[{pinning.place}] kind = "table" needs a row for every option, so [options] cannot have '
                "a range or be too large to list; give lists of values, or the table as [options] file"
            )
        metrics = list(pinning.study.metrics)
        warnings: list[str] = []
        table = read_table(self._spec(pinning), pinning.folder, pinning.place, warnings, distinct=False)
        statuses = _unignored_statuses(table, pinning)
        results = results_in(
            table, pinning.columns, metrics, warnings, statuses=statuses, written=pinning.study.written_order
        )
        pinning.warnings += [warning for warning in warnings if warning not in pinning.warnings]
        pinning.answers.add((pinning.folder / table.file).resolve())
        listed = _with_results(table, results, pinning.listed, pinning)
        measurements, marks = _measurements(results, _required_ids(table, results, listed, pinning))
        if any(len(rows) > 1 for rows in measurements.values()):
            pinning.warnings += _unused_column_warnings(results.table, pinning)
            pinning.warnings += _repeat_warnings(table, measurements, pinning)
        data = {"table": pinning.keep(encode([metrics, measurements]))}
        if marks:
            data["marks"] = pinning.keep(encode(marks))
        return Traits(cheap=True, recorded=True, data=data)

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        metrics, measurements = context.parsed(context.data["table"], _decode)
        if (rows := measurements.get(request.option.id)) is None:
            raise Fault(f"{self.file}: has no row for {_describe(request.option.params)}", FaultKind.FATAL)
        drawn = request.seed % len(rows)
        row = dict(zip(metrics, rows[drawn], strict=True))
        marks = context.parsed(context.data["marks"], json.loads) if "marks" in context.data else {}
        mark = marks.get(f"{request.option.id} {drawn}", "")
        return row_outcome(request.metrics, [row.get(name) for name in request.metrics], mark)

    def _spec(self, pinning: Pinning) -> TableFile:
        """The keys for reading the table. If [options] names the same file, its keys are the defaults."""
        options, folder = pinning.study.options, pinning.folder
        if not (
            self.file and options.file and normpath(folder / self.file) == normpath(folder / options.file)
        ):
            return self
        return TableFile(
            **{key: getattr(self, key) or getattr(options, key) for key in TableFile.model_fields}
        )


def _unignored_statuses(table: Table, pinning: Pinning) -> list[str]:
    """Every column of an options file is a parameter unless it is ignored, and so a status column may be."""
    names = [column.name for column in pinning.columns] if pinning.study.options.file else []
    return [name for name in names if name in table and marks_failures(table, name)]


def _with_results(table: Table, results: Results, listed: Catalogue, pinning: Pinning) -> Catalogue:
    """The options, less those whose only rows were pruned or are not measured yet."""
    lacking = np.isin(listed.ids, np.setdiff1d(results.left_out, results.options.ids))
    if lacking.all():
        raise BadInput(f"{table.file}: none of the options has a result yet")
    for example in listed.take(np.flatnonzero(lacking)[:1]):
        pinning.warnings.append(
            f"{table.file}: has no result for {lacking.sum():,} of the {len(listed):,} options, such as "
            f"{_describe(example.params)}; they are left out of the search"
        )
        pinning.listed = listed = listed.take(np.flatnonzero(~lacking))
    return listed


def _required_ids(table: Table, results: Results, listed: Catalogue, pinning: Pinning) -> set[int]:
    """The ids of the options that a run can ask for, each of which must have a row."""
    absent = np.flatnonzero(~np.isin(listed.ids, results.options.ids))
    for example in listed.take(absent[:1]):
        raise BadInput(
            f"{table.file}: has no row for {len(absent):,} of the {len(listed):,} options, such as "
            f"{_describe(example.params)}; add the rows, or leave those options out of [options]"
        )
    wanted = set(listed.ids.tolist())
    if (baseline := pinning.study.options.baseline) is not None:
        option = Space(tuple(pinning.columns), listed).option(baseline, "[options] baseline")
        if np.uint64(int(option.id, 16)) not in results.options.ids:
            raise BadInput(f"{table.file}: has no row for [options] baseline, {_describe(baseline)}; add one")
        wanted.add(int(option.id, 16))
    return wanted


def _measurements(results: Results, wanted: set[int]) -> tuple[Measurements, dict[str, str]]:
    """Also return the marks of rows, each under its option's id and its place among that option's rows."""
    rows = results.measured.astype(object)
    rows[np.isnan(results.measured)] = None
    measurements: Measurements = {}
    marks = {}
    for number, row, mark in zip(
        results.options.ids.tolist(), rows.tolist(), results.marks.tolist(), strict=True
    ):
        if number in wanted:
            (own := measurements.setdefault(f"{number:016x}", [])).append(row)
            if mark:
                marks[f"{number:016x} {len(own) - 1}"] = mark
    return measurements, marks


def _repeat_warnings(table: Table, measurements: Measurements, pinning: Pinning) -> Sequence[str]:
    differing = sum(rows[0] != rows[-1] for rows in measurements.values())
    if not differing or pinning.study.design.confirm:
        return []
    return [
        f"{table.file}: {differing:,} of the {len(measurements):,} options have repeated rows with different "
        "results. An evaluation draws one row, so the best result is one draw and probably too good; "
        "[design] confirm ranks the best options by the mean of several draws"
    ]


def _unused_column_warnings(table: Table, pinning: Pinning) -> Sequence[str]:
    """Warn of columns that the study never mentions: rows that differ there may not be true repeats."""
    study = pinning.study
    known = {
        fold(name) for name in (*study.metrics, *study.options.ignore, *(c.name for c in pinning.columns))
    }
    known |= set(map(fold, (*own_columns(study.options), *status_columns(table, ()))))
    others = [name for name in table.names if fold(name) not in known and len(table.cells(name).texts) > 1]
    return [
        f'{table.file}: "{name}" is not a parameter, '
        "so rows that differ only there count as repeated measurements"
        for name in others[:5]
    ]


def _decode(payload: bytes) -> tuple[list[str], Measurements]:
    metrics, measurements = json.loads(payload)
    return metrics, measurements


def _describe(params: Params) -> str:
    return ", ".join(
        f"{name} = {json.dumps(value, ensure_ascii=False):.60}" for name, value in params.items()
    )
