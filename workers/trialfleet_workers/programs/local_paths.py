"""Files and folders that a program uses where they are, instead of from a pinned copy."""

import os
from pathlib import Path

from trialfleet_core.digests import Json
from trialfleet_core.protocol.plan import Record

DATA_KEY = "paths"
"""Their key in a plug-in's `Traits.data`. They say where a project lies, and not what is measured."""


class LocalPaths(Record):
    """Paths that the study gives relative to its folder, made absolute. Workers must have them there too."""

    cwd: str | None = None
    links: dict[str, str] = {}
    """The relative `mounts`, by their place in the work folder."""
    program: str | None = None
    """The command's program, if it is in a virtual environment."""

    @classmethod
    def of(cls, data: Json) -> "LocalPaths":
        return cls.model_validate(data.get(DATA_KEY, {}))

    def as_data(self) -> Json:
        return {DATA_KEY: paths} if (paths := self.to_json()) else {}


def absolute(folder: Path, path: str) -> str:
    """Symbolic links are not resolved, because a virtual environment's interpreter is one."""
    return os.path.abspath(folder / path)
