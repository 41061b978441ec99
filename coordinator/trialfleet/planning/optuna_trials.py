"""The trials of an Optuna study as a table. Optuna is imported only if a study names its storage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.study.spec import Metric
from trialfleet_core.tables.frames import table_of
from trialfleet_core.tables.table import Table


@contextmanager
def stored_study(address: str, name: str | None, folder: Path) -> Iterator[Any]:
    """The study of this name, or the only one. No message repeats the address, which may hold a password."""
    try:
        import optuna
    except ImportError:
        raise BadInput("[memory] storage needs Optuna, which is not installed: pip install optuna") from None
    try:
        storage = optuna.storages.RDBStorage(_existing(address, folder), skip_table_creation=True)
        try:
            names = optuna.get_all_study_names(storage)
            yield optuna.load_study(study_name=_chosen(name, names), storage=storage)
        finally:
            storage.remove_session()
            storage.engine.dispose()
    except (SQLAlchemyError, optuna.exceptions.OptunaError, RuntimeError, ImportError) as error:
        cause = error.__cause__ or error
        text = str(getattr(cause, "orig", None) or cause).partition("\n")[0]
        raise BadInput(f"[memory] storage cannot be read as Optuna's: {text:.300}") from None


def _existing(address: str, folder: Path) -> str:
    """SQLite's path is relative to the study, and must exist, because connecting would create it."""
    try:
        url = make_url(address)
    except (SQLAlchemyError, ValueError):
        raise BadInput('[memory] storage is not an address such as "sqlite:///optuna.db"') from None
    if url.get_backend_name() == "sqlite":
        if not (path := (folder / (url.database or "")).absolute()).is_file():
            raise BadInput(f"[memory] storage: there is no file {path}")
        url = url.set(database=str(path))
    return url.render_as_string(hide_password=False)


def _chosen(name: str | None, names: Sequence[str]) -> str:
    if name is None and len(names) == 1:
        return names[0]
    if not names:
        raise BadInput("[memory] storage holds no study")
    if name is None:
        raise BadInput(f"[memory] storage holds several studies, so set study_name{suggestion('', names)}")
    if name not in names:
        raise BadInput(f'[memory] storage has no study "{name}"{suggestion(name, names)}')
    return name


def trials_table(study: Any, metrics: Sequence[Metric], written: Sequence[str], warnings: list[str]) -> Table:
    """The columns are named as in Optuna's own `trials_dataframe`, which needs pandas."""
    title, directions = f'the Optuna study "{study.study_name:.60}"', study.directions
    names = study.metric_names or range(len(directions))
    by_name = set(names) <= {metric.name for metric in metrics}
    headings = [f"values_{name if by_name else index}" for index, name in enumerate(names)]
    headings = headings if by_name or len(headings) > 1 else ["value"]
    trials = study.get_trials(deepcopy=False)
    attributes = {name for trial in trials for name in trial.user_attrs}
    in_order = sorted(metrics, key=lambda one: written.index(one.name)) if written else metrics
    unnamed = [one for one in in_order if one.name not in attributes]
    numbered = next((some for some in (in_order, unnamed) if len(some) == len(directions)), metrics)
    ours = [next(one for one in metrics if one.name == name) for name in names] if by_name else numbered
    for metric, direction in zip(ours, directions, strict=False):
        if metric.goal and not direction.name.lower().startswith(metric.goal):
            warnings.append(
                f'{title} is to {direction.name.lower()} its value, but "{metric.name}" is "{metric.goal}"; '
                "if its objective returned the negative or another metric, give a corrected data frame"
            )
    rows = [
        {"state": trial.state.name}
        | dict(zip(headings, trial.values or [None] * len(headings), strict=True))
        | {f"params_{name}": value for name, value in trial.params.items()}
        | {f"user_attrs_{name}": value for name, value in trial.user_attrs.items()}
        for trial in trials
    ]
    columns = dict.fromkeys(name for row in rows for name in row)
    return table_of(title, "memory", [(name, [row.get(name) for row in rows]) for name in columns])
