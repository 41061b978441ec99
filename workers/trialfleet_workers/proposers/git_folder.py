"""Gives a proposer's work folder a `.git`, and reads its `.gitignore` files. Workers need no git for it."""

import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from io import BytesIO
from pathlib import Path, PurePosixPath

from dulwich.ignore import IgnoreFilter, Pattern, read_ignore_patterns
from dulwich.index import Index, index_entry_from_stat
from dulwich.objects import Blob, Commit
from dulwich.refs import HEADREF
from dulwich.repo import Repo

MAX_IGNORE_BYTES = 64 * 1024
MAX_WILDCARDS = 4
"""A proposer can write these patterns, and the time to match one grows exponentially with its wildcards."""

_NAME, _EMAIL = b"trialfleet", b"trialfleet@localhost"
_COMMIT_TIME = 946_684_800
"""It is fixed, so that the same files give the same commit in every attempt."""


def commit_all(folder: Path) -> None:
    """Make `folder` a repository whose only commit has its files. Call this before any program has run."""
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    with Repo.init(folder, default_branch=b"main") as repo:
        index = Index(repo.index_path(), read=False)
        for path in paths:
            repo.object_store.add_object(blob := Blob.from_string(path.read_bytes()))
            index[os.fsencode(path.relative_to(folder))] = index_entry_from_stat(path.lstat(), blob.id)
        index.write()
        commit = Commit()
        commit.tree, commit.message = index.commit(repo.object_store), b"The files to improve\n"
        commit.author = commit.committer = b"%s <%s>" % (_NAME, _EMAIL)
        commit.author_time = commit.commit_time = _COMMIT_TIME
        commit.author_timezone = commit.commit_timezone = 0
        repo.object_store.add_object(commit)
        repo.refs[HEADREF] = commit.id
        config = repo.get_config()
        config.set(b"user", b"name", _NAME)
        config.set(b"user", b"email", _EMAIL)
        config.write_to_path()


class IgnoredFiles:
    """What git would leave out of a folder. As in git, a tracked file is never ignored.

    `above` has, for each `.gitignore` above `root`, nearest first: the path down to `root`, and its text.
    """

    def __init__(self, root: Path, tracked: Collection[str], above: Sequence[Sequence[str]] = ()) -> None:
        self._root = root
        self._above = [(way, _parse_patterns(text.encode())) for way, text in above]
        self._tracked = {*tracked, *(str(one) for name in tracked for one in PurePosixPath(name).parents)}
        self._patterns: dict[PurePosixPath, list[Pattern]] = {}
        self._ignored_folders: set[PurePosixPath] = set()

    def __call__(self, name: str, is_folder: bool) -> bool:
        """Ask about a folder before what it holds, and never about what lies under a link."""
        path = PurePosixPath(name)
        ignored = name == ".git" or path.parent in self._ignored_folders or self._matches(path, is_folder)
        if ignored and is_folder:
            self._ignored_folders.add(path)
        return ignored and name not in self._tracked

    def _matches(self, path: PurePosixPath, is_folder: bool) -> bool:
        """The last pattern that matches, in the nearest `.gitignore`, decides."""
        for relative, patterns in self._applying_to(path):
            for pattern in reversed(patterns):
                if pattern.matches(os.fsencode(relative), is_folder):
                    return pattern.is_exclude
        return False

    def _applying_to(self, path: PurePosixPath) -> Iterator[tuple[PurePosixPath, list[Pattern]]]:
        """For each `.gitignore`, nearest first: the path as seen from its folder, and its patterns."""
        for folder in path.parents:
            if folder not in self._patterns:
                self._patterns[folder] = _read_patterns(self._root / folder / ".gitignore")
            yield path.relative_to(folder), self._patterns[folder]
        for way, patterns in self._above:
            yield way / path, patterns


def _read_patterns(path: Path) -> list[Pattern]:
    """Only a regular file is opened, since a link may lead out of the folder and a pipe would block."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_IGNORE_BYTES:
            return []
        return _parse_patterns(path.read_bytes())
    except OSError:
        return []


def _parse_patterns(data: bytes) -> list[Pattern]:
    lines = read_ignore_patterns(BytesIO(data.removeprefix(b"\xef\xbb\xbf")))
    return IgnoreFilter(line for line in lines if len(re.findall(rb"\*+", line)) <= MAX_WILDCARDS).patterns
