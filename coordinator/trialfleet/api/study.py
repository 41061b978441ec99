"""A study that is built in code or loaded from its file."""

import math
import os
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Required, Self, TypedDict, Unpack

from trialfleet_core.errors import BadInput
from trialfleet_core.study import spec as core
from trialfleet_core.study.file import MAX_NESTING, load_study

Table = Mapping[str, Any]
MAX_VALUES = 1_000_000


class Keys(TypedDict, total=False):
    """The top-level keys and tables of a study file."""

    name: Required[str]
    seed: int
    options: Table
    metrics: Required[Table]
    design: Table
    forecaster: Table
    allocator: Table
    evaluator: Required[Table | Callable[..., Any]]
    arms: Table
    memory: Table
    budget: Table
    gateway: Table
    evolve: Table
    proposer: Table


class Study:
    """What to search, how to measure, and the design, with the keys of a study file.

    `evaluator` may also be a function. Paths are relative to `folder`. A wrong key raises `BadInput`
    at once; files and plug-ins' keys are read when the study is run or submitted.
    """

    def __init__(self, *, folder: str | os.PathLike[str] = ".", **keys: Unpack[Keys]) -> None:
        tables: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
        self._function: Callable[..., Any] | None = None
        if callable(tables.get("evaluator")):
            self._function, tables["evaluator"] = tables["evaluator"], {"kind": "function"}
        self._parsed = core.StudySpec.parse(
            {key: _to_toml_types(value, (key,)) for key, value in tables.items()}
        )
        self._folder = Path(folder).absolute()
        self._file: Path | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The study in a TOML file. Its paths are relative to that file."""
        study = cls.__new__(cls)
        study._function, study._parsed = None, load_study(Path(path))
        study._file = Path(path).absolute()
        study._folder = study._file.parent
        return study

    @property
    def name(self) -> str:
        return self._parsed.name

    def __repr__(self) -> str:
        return f"<Study {self.name}>"


def _to_toml_types(value: Any, path: tuple[str, ...]) -> Any:
    """Copy a value into the types that a study file would give, so that both ways give the same run id."""
    place = f"[{path[0]}] {'.'.join(filter(None, path[1:]))}".rstrip()
    if len(path) > MAX_NESTING:
        raise BadInput(f"[{path[0]}]: lists and tables may be nested at most {MAX_NESTING} deep")
    if hasattr(value, "tolist"):  # NumPy and pandas
        value = value.tolist()
    if isinstance(value, Mapping):
        if non_strings := [key for key in value if not isinstance(key, str)]:
            raise BadInput(f"{place} has the key {non_strings[0]!r:.60}; keys must be strings")
        return {key: _to_toml_types(inner, (*path, key)) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        if value[MAX_VALUES:]:
            raise BadInput(f"{place} lists more than {MAX_VALUES:,} values; give a min and a max instead")
        return [_to_toml_types(inner, (*path, "")) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return float(value)
    if value is None or isinstance(value, str) or (isinstance(value, int) and value.bit_length() <= 1000):
        return value
    shown = "a huge integer" if isinstance(value, int) else f"{value!r:.60}"
    raise BadInput(
        f"{place} has {shown}, which a study cannot record; use strings, finite numbers, booleans, lists "
        "and dicts" + " (a function can only be the evaluator itself)" * callable(value)
    )
