"""A private copy of what an untrusted program has changed in a folder, made while the program runs."""

import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from trialfleet_core.digests import Json, digest
from trialfleet_core.study.pinned import MAX_FILE_BYTES, MAX_FILES, MAX_TOTAL_BYTES
from trialfleet_workers.sandboxes.output import Mask
from trialfleet_workers.sandboxes.workspace import Contents, File, UnusableFiles

_CACHES = frozenset(
    {"__pycache__", ".cache", ".mypy_cache", ".npm", ".pytest_cache", ".ruff_cache", "node_modules"}
)
_MAX_DEPTH = 64
_CLOCK_TICK_NS = 50_000_000
"""A file that was written this recently could be written again without its time changing."""

_Version = tuple[int, int, int, int]


class Mirror:
    """It follows no link, so the program cannot make it read a file outside the folder."""

    def __init__(self, source: Path, copy: Path, secrets: Mask | None = None) -> None:
        """What `source` holds now counts as unchanged. A file that has one of `secrets` is not copied."""
        self._source, self._copy, self._secrets = source, copy, secrets or Mask()
        self._start = {name: _version(status) for name, status, _ in self._walk()}
        self._versions: dict[str, _Version | None] = dict(self._start)
        self.digests: dict[str, tuple[str, bool]] = {}
        """For each file in the copy, its digest and whether it is executable."""
        self._links: dict[str, str] = {}
        self._deleted: list[str] = []

    def update(self) -> bool:
        """Bring the copy up to date, and return whether anything differed."""
        before, present, links, total = (dict(self.digests), self.state()), set(), {}, 0
        for name, status, folder in self._walk():
            with suppress(FileNotFoundError, PermissionError):
                if stat.S_ISLNK(status.st_mode):
                    links[name] = os.readlink(os.path.basename(name), dir_fd=folder)
                    continue
                present.add(name)
                total += status.st_size
                if len(present) > 2 * MAX_FILES or total > MAX_TOTAL_BYTES or status.st_size > MAX_FILE_BYTES:
                    raise UnusableFiles("the agent's folders hold too many files, or too large ones")
                if self._versions.get(name) != _version(status):
                    self._take(name, status, folder)
        for name in self._versions.keys() - present:
            del self._versions[name]
            self._drop(name)
        self._links, self._deleted = links, sorted(self._start.keys() - present)
        return before != (self.digests, self.state())

    def state(self) -> Json:
        """The changes that the copy cannot hold as files."""
        return {"links": self._links, "deleted": self._deleted}

    def applied_to(self, start: Mapping[str, File]) -> Contents:
        """What the folder held at the last update, given the files that it started with."""
        deleted = set(self._deleted)
        files = {name: file for name, file in start.items() if name not in deleted}
        for name, (_, executable) in self.digests.items():
            files[name] = File((self._copy / name).read_bytes(), executable)
        return Contents(files, dict(self._links))

    def restore(self, saved: Path, state: Json) -> None:
        """Repeat the changes of an earlier mirror, before any program runs. Links are made last."""
        for name in state["deleted"]:
            (self._source / name).unlink(missing_ok=True)
        for path in [path for path in saved.rglob("*") if path.is_file()]:
            path.replace(_cleared(self._source, path.relative_to(saved)))
        for name, target in state["links"].items():
            _cleared(self._source, Path(name)).symlink_to(target)

    def _walk(self) -> Iterator[tuple[str, os.stat_result, int]]:
        """Each file and link, with a descriptor of its folder."""
        for parent, folders, files, descriptor in os.fwalk(self._source):
            place = Path(parent).relative_to(self._source)
            for name in (*folders, *files):
                with suppress(FileNotFoundError, PermissionError):
                    status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                    if not stat.S_ISDIR(status.st_mode) and name in folders:
                        folders.remove(name)
                    if name.isprintable() and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK):
                        yield (place / name).as_posix(), status, descriptor
            wanted = (name for name in folders if name not in _CACHES and name.isprintable())
            folders[:] = wanted if len(place.parts) < _MAX_DEPTH else ()

    def _take(self, name: str, status: os.stat_result, folder: int) -> None:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(os.path.basename(name), flags, dir_fd=folder), "rb") as source:
            if not stat.S_ISREG(os.fstat(source.fileno()).st_mode):
                return
            is_settled = time.time_ns() - status.st_mtime_ns > _CLOCK_TICK_NS
            data = source.read(status.st_size)
        self._versions[name] = _version(status) if is_settled else None
        entry = digest(data), bool(status.st_mode & stat.S_IXUSR)
        if self._secrets.data(data) != data:
            self._drop(name)
        elif self.digests.get(name) != entry:
            (path := _cleared(self._copy, Path(name))).write_bytes(data)
            path.chmod(0o700 if entry[1] else 0o600)
            self.digests[name] = entry

    def _drop(self, name: str) -> None:
        if self.digests.pop(name, None) and (path := self._copy / name).is_file():
            path.unlink()


def _version(status: os.stat_result) -> _Version:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode


def _cleared(root: Path, name: Path) -> Path:
    """Make room for a file, where a folder may have become a file or a file a folder."""
    for parent in reversed(name.parents[:-1]):
        if (root / parent).is_symlink() or (root / parent).is_file():
            (root / parent).unlink()
    if (path := root / name).is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path
