"""Finding and opening files in a folder that an untrusted program writes to, perhaps at this moment."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple, Self

from trialfleet_core.protocol.trees import matches

MAX_BYTES = 2**40
"""The most that one set of files may total, unless the program's disk has a lower limit.

A sparse file can be far larger than the disk that it is on.
"""
_MAX_DEPTH = 64


class Version(NamedTuple):
    """What changes when a file is written to or replaced."""

    inode: int
    bytes: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass
class Found:
    files: dict[str, Version] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)
    """The patterns that name no file."""
    left_out: list[str] = field(default_factory=list)
    """A sentence for each file that a pattern names and that cannot be kept."""
    over_limit: bool = False


class OutputFolder:
    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        """`path` itself is trusted, and nothing under it is."""
        self._root = path.parent.resolve() / path.name
        self._max_bytes = max_bytes

    def find(self, patterns: Sequence[str], most: int) -> Found:
        found, total = Found(), 0
        for pattern in patterns:
            matched = False
            for name in self._matching(pattern):
                matched = True
                if name in found.files:
                    continue
                try:
                    name.encode()
                    with self.open(name) as file:
                        version = Version.of(os.fstat(file.fileno()))
                except UnicodeEncodeError:
                    found.left_out.append(f"{name!r} was left out: its name is not UTF-8")
                    continue
                except OSError as error:
                    found.left_out.append(f'"{name}" was left out: {error.strerror or error}')
                    continue
                if len(found.files) == most or (total := total + version.bytes) > self._max_bytes:
                    limits = f"{most:,} files and {self._max_bytes >> 20:,} MB"
                    found.over_limit = True
                    found.left_out.insert(
                        0, f'"{name}" and any after it were left out: the limit is {limits}'
                    )
                    return found
                found.files[name] = version
            if not matched:
                found.unmatched.append(pattern)
        return found

    def open(self, name: str) -> BinaryIO:
        """Open a regular file, or a link to one inside the folder. Raise `OSError` for anything else."""
        target = Path(os.path.realpath(self._root / name))
        if self._root not in target.parents:
            raise OSError("it is a link that leads out of the output folder")
        # The program could replace any part of the path by a link after that check, so none is followed now.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with ExitStack() as folders:
            descriptor = os.open(self._root, flags)
            for part in target.relative_to(self._root).parts:
                folders.callback(os.close, descriptor)
                descriptor = os.open(part, flags, dir_fd=descriptor)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError("it is not a regular file")
        return os.fdopen(descriptor, "rb", buffering=0)

    def _matching(self, pattern: str) -> Iterator[str]:
        """Everything but folders that a pattern names. Only folders that could hold a match are read."""
        parts = PurePosixPath(pattern).parts
        fixed = next((depth for depth, part in enumerate(parts) if "**" in part), len(parts))
        pending: list[tuple[str, ...]] = [()]
        while pending:
            parent, folders = pending.pop(), []
            for entry in self._entries(parent):
                path = (*parent, entry.name)
                if len(path) <= fixed and not matches(entry.name, [parts[len(parent)]]):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders += [path] if len(path) < _MAX_DEPTH else []
                elif matches(name := "/".join(path), [pattern]):
                    yield name
            pending += reversed(folders)

    def _entries(self, parent: tuple[str, ...]) -> list[os.DirEntry[str]]:
        with suppress(OSError), os.scandir(self._root.joinpath(*parent)) as entries:
            return sorted(entries, key=lambda entry: entry.name)
        return []
