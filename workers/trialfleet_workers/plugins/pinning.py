"""What a plug-in may read and store while a study is turned into a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trialfleet_core.digests import digest
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.trees import matches
from trialfleet_core.space.options import Catalogue, Column
from trialfleet_core.study.lfs import pointer_warnings
from trialfleet_core.study.pinned import Manifest, match_files, pin_files
from trialfleet_core.study.spec import StudySpec
from trialfleet_core.versions import Rules, newest_protocol, rules_of


@dataclass(frozen=True)
class StartingTree:
    """The part of an evolved repository's starting tree that one plug-in may see."""

    root: Path
    files: Manifest
    contents: Mapping[str, bytes]


@dataclass
class Pinning:
    """One plug-in's view of the study. Its tasks can read only the blobs that were stored through it."""

    study: StudySpec
    folder: Path
    """Paths in the study are relative to this."""
    place: str
    """The plug-in's table in the study file, such as "evaluator", for messages."""
    columns: Sequence[Column]
    listed: Catalogue | None
    """Every option, unless the space has a range or is too large to list."""
    start: StartingTree | None = None
    study_file: Path | None = None
    blobs: dict[str, bytes] = field(default_factory=dict)
    sealed: Manifest = field(default_factory=dict)
    sealed_blobs: dict[str, bytes] = field(default_factory=dict)
    answers: set[Path] = field(default_factory=set)
    """Files that hold outcomes. The study is refused if a forecaster pins one."""
    warnings: list[str] = field(default_factory=list)
    rules: Rules = field(default_factory=lambda: rules_of(newest_protocol()))
    """Those of the protocol version with which the study is planned."""

    def keep(self, data: bytes) -> str:
        """Store `data` with the run, and return the digest by which `context.blob` reads it."""
        self.blobs[name := digest(data)] = data
        return name

    def files(self, patterns: Sequence[str], key: str = "files", without: Sequence[str] = ()) -> Manifest:
        """Pin the files that `patterns` match, except sealed ones and those under a path in `without`.

        A wildcard never pins the study file, because raising a budget in it would then start a new run.
        """
        paths = match_files(self.folder, patterns, f"[{self.place}] {key}", without)
        if self.study_file and self.study_file.name not in patterns:
            paths.pop(self.study_file.name, None)
        unsealed = {name: path for name, path in paths.items() if name not in self.sealed}
        manifest = pin_files(unsealed, self.keep, f"[{self.place}] {key}")
        self.warnings += pointer_warnings(manifest, self.blobs, f"[{self.place}] {key}")
        return manifest

    def starting_tree(self) -> Manifest:
        """Pin the starting tree of an evolved repository, if there is one, except its sealed files."""
        if self.start is None:
            return {}
        files = {name: file for name, file in self.start.files.items() if name not in self.sealed}
        self.blobs |= {file["digest"]: self.start.contents[file["digest"]] for file in files.values()}
        return files

    def seal(self, patterns: Sequence[str]) -> dict[str, Path]:
        """Pin files that only the final measurements receive, as `context.sealed`. Return their paths by
        name.

        A file inside an evolved repository is named by its path in that repository.
        """
        key, paths = f"[{self.place}] sealed", {}
        for name in match_files(self.folder, patterns, key):
            path = self.folder.resolve() / name
            inside = self.start and path.is_relative_to(self.start.root) and path.relative_to(self.start.root)
            paths[inside.as_posix() if inside else name] = path
        self.sealed |= pin_files(paths, self._keep_sealed, key)
        self.warnings += pointer_warnings(self.sealed, self.sealed_blobs, key)
        committed = self.start.files if self.start else {}
        if gone := [name for name in committed if matches(name, patterns) and name not in paths]:
            raise BadInput(f'{key}: "{gone[0]}" is committed but not on disk, so it would not be sealed')
        return paths

    def _keep_sealed(self, data: bytes) -> str:
        self.sealed_blobs[name := digest(data)] = data
        return name
