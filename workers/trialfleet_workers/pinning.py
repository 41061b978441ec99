"""What a plug-in may read, and keep, while a study is turned into a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trialfleet_core.digests import digest
from trialfleet_core.files import Manifest, match_files, pin_files
from trialfleet_core.options import Catalogue, Column
from trialfleet_core.study import Study


@dataclass
class Pinning:
    """One plug-in's view of the study. Its tasks can read only the blobs that were kept here."""

    study: Study
    folder: Path
    """Paths in the study are relative to this."""
    place: str
    """The plug-in's table in the study file, such as "evaluator", for messages."""
    columns: Sequence[Column]
    listed: Catalogue | None
    """Every option, unless the space has a range or is too large to list."""
    blobs: dict[str, bytes] = field(default_factory=dict)
    sealed: Manifest = field(default_factory=dict)
    sealed_blobs: dict[str, bytes] = field(default_factory=dict)
    answers: set[Path] = field(default_factory=set)
    """Files that hold outcomes. The study is refused if a forecaster pins one."""
    warnings: list[str] = field(default_factory=list)

    def keep(self, data: bytes) -> str:
        """Store `data` with the run, and return the digest by which `context.blob` reads it."""
        self.blobs[name := digest(data)] = data
        return name

    def files(self, patterns: Sequence[str], key: str = "files") -> Manifest:
        """Pin the files that `patterns` match, leaving out any that were sealed before."""
        paths = match_files(self.folder, patterns, f"[{self.place}] {key}")
        unsealed = {name: path for name, path in paths.items() if name not in self.sealed}
        return pin_files(unsealed, self.keep, f"[{self.place}] {key}")

    def seal(self, patterns: Sequence[str]) -> Manifest:
        """Pin files that only the final measurements get, as `context.sealed`."""
        key = f"[{self.place}] sealed"
        self.sealed |= pin_files(match_files(self.folder, patterns, key), self._keep_sealed, key)
        return self.sealed

    def _keep_sealed(self, data: bytes) -> str:
        self.sealed_blobs[name := digest(data)] = data
        return name
