"""The table `[evolve]`, and which other keys a study that has it may have."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field, model_validator

from trialfleet_core.digests import Json
from trialfleet_core.study.sections import Names, Section

_NOT_FOR_ASYNC = {
    "plateau": "set patience, the candidates without a new best after which it ends",
    "proposals": "every proposal is measured; set parallel, the most at once",
    "first": "it begins with the starting tree",
    "repeats": "no tree is a candidate twice",
}


class Evolve(Section):
    """A repository to improve. Patterns are relative to `repo`; what is not editable is protected."""

    repo: str = "."
    commit: str = "HEAD"
    editable: Names = Field(min_length=1)
    hidden: Names = ()
    disjoint: Names = ()
    restore_protected: bool = False
    blocks: bool = True
    parents: Literal["best", "pareto", "archive"] = "best"
    features: Names = Field((), max_length=8)
    cells: int = Field(10, ge=2, le=1000)

    @model_validator(mode="after")
    def _grid_of_archive(self) -> Self:
        if self.parents == "archive" and not self.features:
            raise ValueError('parents = "archive" needs features, the metrics whose ranges make its cells')
        return self

    @property
    def grid(self) -> Json:
        """The keys that only an archive uses. A study may keep them while it tries other `parents`."""
        return {"features": self.features, "cells": self.cells} if self.parents == "archive" else {}

    def check_for_rounds(self, has_memory: bool) -> None:
        """Raise `ValueError` with the rest of a sentence that begins with "the study"."""
        if self.parents != "best" or has_memory:
            what = "[memory] with [evolve]" if has_memory else f'[evolve] parents = "{self.parents}"'
            raise ValueError(f'has {what}, which needs [design] kind = "async"')

    def check_for_async(
        self,
        design_keys: Collection[str],
        memory_keys: Collection[str],
        metrics: Collection[str],
        prunes: bool,
    ) -> None:
        """As `check_for_rounds`. The keys are those that the study gives."""
        for key in (key for key in _NOT_FOR_ASYNC if key in design_keys):
            raise ValueError(f"has [design] {key}, which an async [evolve] cannot use; {_NOT_FOR_ASYNC[key]}")
        if prunes:
            raise ValueError(
                "has [prune], which [evolve] cannot use; [design] first_stage stops candidates early"
            )
        if set(memory_keys) - {"runs"}:
            raise ValueError('has [evolve], so [memory] can only have "runs" that evolved a repository')
        if self.parents == "archive" and "first_stage" in design_keys:
            raise ValueError(
                'has [design] first_stage, which would stop the worse trees that an "archive" keeps'
            )
        for name in (name for name in self.grid.get("features", ()) if name not in metrics):
            raise ValueError(
                f'has "{name}" in [evolve] features, but not in [metrics]; add {name} = {{}} there'
            )
