"""Reading `[memory]`: a file, a data frame, an Optuna study, or runs in the ledger."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialfleet.planning.earlier import EarlierRuns
from trialfleet.planning.optuna_trials import stored_study, trials_table
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.evidence import steps_shown
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.space.space import Space
from trialfleet_core.study.prune import Prune
from trialfleet_core.study.spec import EarlierResults, Metric
from trialfleet_core.tables.frames import table_of
from trialfleet_core.tables.reader import Table, read_table
from trialfleet_core.tables.results import observations_in


class GivenResults(EarlierResults):
    """`[memory]` as the Python API can give it, and a study file cannot."""

    given: Any = None
    """A pandas or polars data frame, a list of dicts, or an Optuna study."""


def can_be_given(value: object) -> bool:
    return hasattr(value, "columns") or hasattr(value, "get_trials") or isinstance(value, list)


def read_memory(
    source: EarlierResults,
    folder: Path,
    space: Space,
    metrics: Sequence[Metric],
    earlier: EarlierRuns,
    partial: bool,
    warnings: list[str],
    prune: Prune | None = None,
    written: Sequence[str] = (),
) -> list[Observation]:
    """With `partial`, a result may lack some of the metrics. `written` is the study's `written_order`."""
    names, found = [metric.name for metric in metrics], []
    for table in _tables(source, folder, metrics, written, warnings):
        found += observations_in(table, space.columns, names, warnings, partial, written)
    for run in source.runs:
        for one in earlier.observations(run):
            outcome = one.outcome
            if outcome.status == "ok":
                known = [name for name in names if name in outcome.metrics] if partial else []
                outcome = Outcome.measured(outcome.metrics, known or names, outcome.notes)
                if outcome.status != "ok":
                    raise BadInput(f"[memory] runs: in {run}, {outcome.reason}")
            outcome = replace(outcome, steps=steps_shown(one.outcome, metrics[0], prune))
            found.append(
                Observation(
                    space.option(dict(one.option.params), f"[memory] run {run}", strict=False), outcome
                )
            )
    return found


def _tables(
    source: EarlierResults,
    folder: Path,
    metrics: Sequence[Metric],
    written: Sequence[str],
    warnings: list[str],
) -> Iterator[Table]:
    if source.file is not None:
        yield read_table(source, folder, "memory", warnings, distinct=False)
    if source.storage is not None:
        with stored_study(source.storage, source.study_name, folder) as study:
            yield trials_table(study, metrics, written, warnings)
    if isinstance(source, GivenResults):
        given = source.given
        if hasattr(given, "columns") or isinstance(given, list):
            yield table_of("[memory]", "memory", _columns(given))
        else:
            yield trials_table(given, metrics, written, warnings)


def _columns(frame: Any) -> list[tuple[str, Any]]:
    if isinstance(frame, list):
        if not all(isinstance(row, dict) for row in frame):
            raise BadInput("[memory] is a list, so each item should be a dict of parameters and metrics")
        names = dict.fromkeys(name for row in frame for name in row)
        return [(str(name), [row.get(name) for row in frame]) for name in names]
    if hasattr(frame, "iter_columns"):  # polars
        return [(series.name, series.to_numpy()) for series in frame.iter_columns()]
    if not hasattr(frame, "reset_index"):
        raise BadInput(f"[memory] is a {type(frame).__name__}; convert it to a pandas or polars data frame")
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    # Optuna can give its headings as pairs, such as ("params", "rate") and ("value", "").
    return [
        ("_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name), series.to_numpy())
        for name, series in frame.items()
    ]
