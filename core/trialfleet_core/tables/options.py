"""Options listed in a file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trialfleet_core.errors import BadInput
from trialfleet_core.space.options import Catalogue, fold
from trialfleet_core.study.spec import Metric, Options
from trialfleet_core.tables.descriptors import add_descriptors, attach_own_columns, own_columns
from trialfleet_core.tables.reader import read_table
from trialfleet_core.tables.table import Table
from trialfleet_core.tables.warnings import parameter_warnings, role_warnings

__all__ = ["add_descriptors", "read_options"]


def read_options(options: Options, metrics: Sequence[Metric], folder: Path, warnings: list[str]) -> Catalogue:
    """The distinct rows of `options.file`, over the columns that are not metrics, descriptors or ignored."""
    table = read_table(options, folder, "options", warnings, distinct=False)
    names = _parameter_names(table, options, metrics)
    texts = set(map(fold, options.text))
    parameters = [table.parameter(name, fold(name) in texts) for name in names]
    for column, codes in parameters:
        warnings += parameter_warnings(table, column, codes)
    warnings += role_warnings(table, parameters)
    columns = attach_own_columns(table, parameters, options, metrics, warnings)
    return Catalogue.build(columns, np.column_stack([codes for _, codes in parameters]))


def _parameter_names(table: Table, options: Options, metrics: Sequence[Metric]) -> list[str]:
    listed = {"ignore": options.ignore, "descriptors": own_columns(options), "text": options.text}
    for key, names in listed.items():
        for name in names:
            table.cells(name, f"for [options] {key}")
    others = {fold(name) for name in (*options.ignore, *listed["descriptors"], *(m.name for m in metrics))}
    for name in table.clashes.keys() - set(map(fold, (*options.ignore, *listed["descriptors"]))):
        raise table.clash(name)
    for name in options.text:
        if fold(name) in others:
            raise BadInput(
                f'[options] text names "{name}", which is a metric, a descriptor or ignored; choose one'
            )
    parameters = [name for name in table.names if fold(name) not in others]
    if not parameters:
        raise BadInput(f"{table.file}: every column is a metric or ignored, so there is no parameter to vary")
    return parameters
