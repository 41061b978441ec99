"""Finding a study's parameters and metrics among the columns that Optuna, MLflow and W&B export."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trialfleet_core.space.options import fold
from trialfleet_core.tables.cells import Cells
from trialfleet_core.tables.frames import cell_text
from trialfleet_core.tables.table import Table

# In order of preference. The plain name is not first, because a tool's own columns, such as "number" and
# "duration", have plain names.
_PARAMETER_PREFIXES = ("params_", "params.", "", "config.", "config/", "config_", "param_")
_METRIC_PREFIXES = ("metrics.", "values_", "value_", "user_attrs_", "", "metrics_", "summary.", "summary/")
_OBJECTIVE = re.compile(r"value|values_\d+")


def with_study_names(
    table: Table,
    parameters: Sequence[str],
    metrics: Sequence[str],
    warnings: list[str],
    written: Sequence[str],
) -> Table:
    """The table with the study's own names on its columns. A name that is not found is left to the caller.

    `metrics` has the objectives first. `written` has them in the user's order, if that is another.
    """
    table, own = _with_dictionaries_expanded(table), set(map(fold, (*parameters, *metrics)))
    found: dict[str, str] = {}
    for names, prefixes in (parameters, _PARAMETER_PREFIXES), (metrics, _METRIC_PREFIXES):
        for name in names:
            headings = (prefix + name for prefix in prefixes if not prefix or fold(prefix + name) not in own)
            if heading := next((heading for heading in headings if heading in table), None):
                found[name] = heading
    for name, heading in _unnamed_objectives(table, metrics, written or metrics, found):
        found[name] = heading
        warnings.append(f'{table.file}: Optuna\'s "{heading}" is read as the metric "{name}"')
    for heading in found.values():
        table.cells(heading)
        if others := [name for name in table.clashes.get(fold(heading), ()) if name != heading]:
            warnings.append(f'{table.file}: "{heading}" is read, and "{others[0]}" is not')
    unused = [name for name in table.names if name.startswith(("params_", "params."))]
    for name in [name for name in unused if fold(name[7:]) not in own and _varies(table.cells(name))][:5]:
        warnings.append(
            f'{table.file}: "{name}" varies, but is not a parameter of this study, and is not read'
        )
    renamed = {name: heading for name, heading in found.items() if heading != name}
    if not renamed:
        return table
    gone = set(map(fold, (*renamed, *renamed.values())))
    named = [(name, table.cells(name)) for name in table.names if fold(name) not in gone]
    named += [(name, table.cells(heading)) for name, heading in renamed.items()]
    return Table.of(table.file, table.place, named, table.rows, table.separator, table.decimal)


def _varies(cells: Cells) -> bool:
    return sum(map(bool, cells.texts)) > 1


def _unnamed_objectives(
    table: Table, metrics: Sequence[str], written: Sequence[str], found: dict[str, str]
) -> list[tuple[str, str]]:
    """Optuna numbers its objectives. They stand, in order, for the metrics that have no column by name."""
    if not any(fold(name).startswith("params_") for name in table.names):
        return []
    objectives = [
        name for name in table.names if _OBJECTIVE.fullmatch(fold(name)) and name not in found.values()
    ]
    objectives.sort(key=lambda name: (len(name), name))
    if len(objectives) == len(metrics):
        return [pair for pair in zip(written, objectives, strict=True) if pair[0] not in found]
    if metrics[0] in found:
        return []
    if len(unnamed := [name for name in written if name not in found]) == len(objectives):
        return list(zip(unnamed, objectives, strict=True))
    return list(zip((name for name in metrics if name not in found), objectives, strict=False))


def _with_dictionaries_expanded(table: Table) -> Table:
    """The export script in W&B's manual writes a run's whole "config" and "summary" into one cell each."""
    names, columns = list(table.names), dict(table.columns)
    for group in ("config", "summary"):
        if group not in table.names or not (cells := table.cells(group)).texts[0].startswith("{"):
            continue
        entries = [dict(_entries(text)) for text in cells.texts]
        for key in dict.fromkeys(key for entry in entries for key in entry):
            if (name := f"{group}.{key}") not in table and fold(name) not in columns:
                distinct = Cells.of([entry.get(key, "") for entry in entries])
                names.append(name)
                columns[fold(name)] = Cells(distinct.texts, distinct.codes[cells.codes])
    return replace(table, names=tuple(names), columns=columns)


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """The entries of a dictionary as Python prints it. It is parsed, and never evaluated as code."""
    try:
        yield from _flattened(ast.parse(text, mode="eval").body, "")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return


def _flattened(node: ast.expr, prefix: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant):
                yield from _flattened(value, f"{prefix}{key.value!s}.")
        return
    try:
        yield prefix[:-1], cell_text(ast.literal_eval(node))
    except (ValueError, TypeError):  # such as nan, which is printed as a name
        yield prefix[:-1], ast.unparse(node)
