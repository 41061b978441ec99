"""A study that is built in code or loaded from its file."""

import math
import os
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Required, Self, TypedDict, Unpack

from trialfleet.api.objective import Objective
from trialfleet.planning.memory import GivenResults, can_be_given
from trialfleet.results.text import few, printable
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
    evaluator: Table | Callable[..., Any]
    arms: Table
    memory: Any
    budget: Table
    scorer: Table
    gateway: Table
    evolve: Table
    proposer: Table
    prune: Table
    artifacts: Table


class Study:
    """What to search, how to measure, and the design, with the keys of a study file.

    `evaluator` may also be a function, and without one the study is for `Run.ask` and `Run.tell`. `version`
    is short for `evaluator.version`. `memory` may also be a path, a data frame, an Optuna study or the
    address of one. Paths are relative to `folder`. A wrong key raises `BadInput` at once; files, data frames
    and plug-ins' keys are read when the study is run or submitted.
    """

    def __init__(
        self,
        *,
        folder: str | os.PathLike[str] = ".",
        version: str | float | None = None,
        **keys: Unpack[Keys],
    ) -> None:
        tables: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
        self._own_loop = "evaluator" not in tables
        if self._own_loop:
            tables |= {"evaluator": {"kind": "manual"}, "design": _one_at_a_time(tables.get("design", {}))}
        self._objective = _take_objective(tables, version)
        given = _take_memory(tables)
        self._parsed = core.StudySpec.parse(
            {key: _to_toml_types(value, (key,)) for key, value in tables.items()}
        )
        if given is not None:
            others = dict(self._parsed.memory or core.EarlierResults.model_construct())
            memory = GivenResults.model_construct(**others, given=given)
            self._parsed = self._parsed.model_copy(update={"memory": memory})
        self._folder = Path(folder).absolute()
        self._file: Path | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The study in a TOML file. Its paths are relative to that file."""
        study = cls.__new__(cls)
        study._objective, study._own_loop, study._parsed = None, False, load_study(Path(path))
        study._file = Path(path).absolute()
        study._folder = study._file.parent
        return study

    @property
    def name(self) -> str:
        return self._parsed.name

    def __repr__(self) -> str:
        parsed = self._parsed
        metrics = ", ".join(f"{metric.name} ({metric.aim})" for metric in parsed.metrics.values())
        over = parsed.options.file or few(list(parsed.options.grid or ())) or "a repository"
        return printable(f"<Study {self.name}: {metrics} over {over}>")


def _one_at_a_time(design: Any) -> Any:
    """In the user's own loop, each pick should know every result that was told before it."""
    if not isinstance(design, Mapping) or design.get("kind", "async") != "async":
        return design
    return {"kind": "async", "parallel": 1, **design}


def _take_objective(tables: dict[str, Any], version: object) -> Objective | None:
    """Replace a function in `tables` by the keys that a study can record."""
    evaluator = {"function": tables["evaluator"]} if callable(tables["evaluator"]) else tables["evaluator"]
    if not isinstance(evaluator, Mapping):
        return None
    evaluator = tables["evaluator"] = dict(evaluator)
    if version is not None and evaluator.setdefault("version", version) != version:
        raise BadInput("version is given twice, for the study and in its evaluator; keep one")
    if not callable(evaluator.get("function")):
        return None
    if evaluator.setdefault("kind", "function") != "function":
        raise BadInput('[evaluator] function is a function itself, so remove "kind"')
    version, design = evaluator.get("version"), tables.get("design")
    if isinstance(version, bool) or not isinstance(version, str | int | float | None):
        raise BadInput(f"version is {version!r:.60}, but should be text or a number")
    if not (isinstance(design, Mapping) and design.get("kind") == "async"):
        evaluator.pop("version", None)  # In rounds nothing is inherited, and it only stands for the code.
    return Objective(
        evaluator.pop("function"), tables.get("name", ""), None if version is None else str(version)
    )


def _take_memory(tables: dict[str, Any]) -> object:
    """Expand a path or an address to a table, and remove and return an object that a study cannot record."""
    memory = tables.get("memory")
    if isinstance(memory, str | os.PathLike):
        tables["memory"] = {"storage" if "://" in os.fspath(memory) else "file": memory}
    elif can_be_given(memory):
        return tables.pop("memory")
    elif isinstance(memory, Mapping) and can_be_given(memory.get("file")):
        tables["memory"] = {key: value for key, value in memory.items() if key != "file"}
        if not tables["memory"]:
            del tables["memory"]
        return memory["file"]
    return None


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
