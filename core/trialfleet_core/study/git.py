"""Reading a commit's files from git's objects alone, so that no working tree or index is touched."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trialfleet_core.errors import BadInput
from trialfleet_core.study.pinned import Manifest, Pinned, check_sizes

_REMOTE = re.compile(r"[a-z]+://.+|[\w.-]+@[\w.-]+:.+")
_CREDENTIALS = re.compile(r"https?://[^/]*@|[a-z]+://[^/]*:[^/]*@")
_LINK, _SUBMODULE, _EXECUTABLE = "120000", "160000", "100755"
_MAX_LINK_HOPS = 40

# Git sets these inside a hook, where they would point it at a different repository from the one named.
_REPOSITORY_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
)


@dataclass(frozen=True)
class Tree:
    commit: str
    """The full hash."""
    files: Manifest
    """A link to a file of the same commit is here as a copy of that file."""
    left_out: tuple[str, ...]
    """Submodules, and links that lead to no file of the commit. A manifest cannot hold them."""


class _TreeEntry(NamedTuple):
    mode: str
    object: str
    size: int


def git(repo: Path, *arguments: str, key: str, stdin: bytes = b"") -> bytes:
    """Run git in `repo` and return its output. A failure raises `BadInput` that names the study key `key`."""
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_REPLACE_OBJECTS": "1"}
    try:
        done = subprocess.run(["git", "-C", repo, *arguments], input=stdin, env=env, capture_output=True)
    except (OSError, ValueError) as error:
        raise BadInput(f"{key}: git cannot be run ({error}); is it installed?") from None
    if done.returncode:
        raise BadInput(f"{key}: git says: {' '.join(done.stderr.decode(errors='replace').split()):.400}")
    return done.stdout


def read_tree(
    repo: str,
    commit: str,
    folder: Path,
    keep: Callable[[bytes], str],
    key: str,
    without: Collection[str] = (),
) -> Tree:
    """Pass each file of a commit to `keep`, except the paths in `without`.

    `repo` is a URL, or a path relative to `folder`.
    """
    with _local(repo, folder, key) as path:
        resolved = _resolve(path, commit, repo, key)
        entries = {name: entry for name, entry in _entries(path, resolved, key) if name not in without}
        links = [name for name, entry in entries.items() if entry.mode == _LINK]
        targets = dict(zip(links, _contents(path, [entries[name] for name in links], key), strict=True))
        followed = {name: _follow(name, entries, targets) for name in entries}
        files = {name: entry for name, entry in followed.items() if entry}
        check_sizes({name: entry.size for name, entry in files.items()}, key)
        contents = _contents(path, list(files.values()), key)
    manifest = {
        name: Pinned(digest=keep(data), executable=entry.mode == _EXECUTABLE)
        for (name, entry), data in zip(files.items(), contents, strict=True)
    }
    return Tree(resolved, manifest, tuple(name for name in entries if name not in files))


@contextmanager
def _local(repo: str, folder: Path, key: str) -> Iterator[Path]:
    if _CREDENTIALS.match(repo):
        raise BadInput(f"{key}: the URL holds credentials, which would be recorded; use a credential helper")
    if not _REMOTE.fullmatch(repo):
        yield folder / os.path.expanduser(repo)
        return
    with tempfile.TemporaryDirectory(prefix="trialfleet-git-") as clone:
        git(Path(clone), "clone", "--quiet", "--bare", "--", repo, ".", key=key)
        yield Path(clone)


def _resolve(path: Path, commit: str, repo: str, key: str) -> str:
    git(path, "rev-parse", "--git-dir", key=key)
    try:
        found = git(path, "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}", key=key)
    except BadInput:
        raise BadInput(f'{key}: {repo} has no commit, branch or tag "{commit}"') from None
    return found.decode().strip()


def _entries(path: Path, commit: str, key: str) -> Iterator[tuple[str, _TreeEntry]]:
    records = git(path, "ls-tree", "-r", "-l", "-z", commit, key=key).split(b"\0")[:-1]
    if not records:
        raise BadInput(f"{key}: the commit {commit[:12]} has no files in {path}")
    for record in records:
        metadata, _, raw_name = record.partition(b"\t")
        mode, _, object_name, size = metadata.decode().split()
        name = os.fsdecode(raw_name)
        if {"", ".", "..", ".git"} & set(name.casefold().split("/")):
            raise BadInput(f"{key}: the commit holds the path {name!r:.200}, which is not safe to write")
        yield name, _TreeEntry(mode, object_name, int(size) if size.isdigit() else 0)


def _follow(name: str, entries: dict[str, _TreeEntry], targets: dict[str, bytes]) -> _TreeEntry | None:
    for _ in range(_MAX_LINK_HOPS):
        if name not in targets:
            entry = entries.get(name)
            return entry if entry and entry.mode != _SUBMODULE else None
        name = os.path.normpath(PurePosixPath(name).parent / os.fsdecode(targets[name]))
    return None


def _contents(path: Path, entries: Sequence[_TreeEntry], key: str) -> list[bytes]:
    wanted = "".join(f"{entry.object}\n" for entry in entries).encode()
    stream, contents = BytesIO(git(path, "cat-file", "--batch", key=key, stdin=wanted)), []
    for entry in entries:
        if stream.readline().endswith(b" missing\n"):
            raise BadInput(f"{key}: the repository lacks the object {entry.object}; fetch it in full")
        contents.append(stream.read(entry.size))
        stream.readline()
    return contents
