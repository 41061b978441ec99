"""Pinned files: those that a study names by pattern, and that a run stores by digest."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from trialfleet_core.errors import BadInput

MAX_FILES = 50_000
MAX_FILE_BYTES = 256 * 2**20
MAX_TOTAL_BYTES = 2**30

_MOUNT_IT = 'put large data under mounts, as in mounts = ["data"], and the program reads it where it is'

# These change as a side effect of running a study, and would give each run a new id.
_NEVER_MATCHED = frozenset({".trialfleet", ".git", "__pycache__", ".DS_Store"})


class Pinned(TypedDict):
    digest: str
    executable: bool


Manifest = dict[str, Pinned]
"""Pinned files by their relative path, written with forward slashes."""


def match_files(
    folder: Path, patterns: Sequence[str], key: str, without: Sequence[str] = ()
) -> dict[str, Path]:
    """The files that the patterns of the study key `key` name. A folder stands for its files.

    Files at or under one of the relative paths in `without` are left out.
    """
    skipped = tuple(f"{path}/" for path in without)
    found: dict[str, Path] = {}
    for pattern in patterns:
        if not pattern or PurePath(pattern).is_absolute() or ".." in PurePath(pattern).parts:
            raise BadInput(f'{key}: "{pattern}" must be a path inside the folder of the study file')
        matched = False
        for path in _expand(folder, pattern):
            matched = True
            if not f"{(name := path.relative_to(folder).as_posix())}/".startswith(skipped):
                found[name] = path
            if len(found) > MAX_FILES:
                raise BadInput(f"{key} names more than {MAX_FILES:,} files; {_MOUNT_IT}")
        if not matched:
            raise BadInput(f'{key}: no file matches "{pattern}" in {folder}')
    return dict(sorted(found.items()))


def pin_files(paths: dict[str, Path], keep: Callable[[bytes], str], key: str) -> Manifest:
    """Pass the contents of each file to `keep`, which stores them and returns their digest."""
    try:
        check_sizes({name: path.stat().st_size for name, path in paths.items()}, key)
        return {
            name: Pinned(digest=keep(path.read_bytes()), executable=bool(path.stat().st_mode & 0o100))
            for name, path in paths.items()
        }
    except OSError as error:
        raise BadInput(f"{key}: cannot read {error.filename}: {error.strerror}") from None


def check_sizes(sizes: Mapping[str, int], key: str) -> None:
    """Refuse files, given as their sizes by name, that are too many or too large to pin."""
    largest = max(sizes, key=sizes.__getitem__, default="")
    total = sum(sizes.values())
    if len(sizes) > MAX_FILES:
        problem = f"there are {len(sizes):,} files, and at most {MAX_FILES:,} can be pinned"
    elif total > MAX_TOTAL_BYTES:
        problem = (
            f"the files total {_megabytes(total)}, and pinned files are limited to "
            f"{_megabytes(MAX_TOTAL_BYTES)} together and {_megabytes(MAX_FILE_BYTES)} each; "
            f'the largest of the {len(sizes):,} is "{largest}", with {_megabytes(sizes[largest])}'
        )
    elif sizes.get(largest, 0) > MAX_FILE_BYTES:
        problem = (
            f'"{largest}" has {_megabytes(sizes[largest])}, '
            f"and pinned files are limited to {_megabytes(MAX_FILE_BYTES)} each"
        )
    else:
        return
    raise BadInput(f"{key}: {problem}; {_MOUNT_IT}")


def _megabytes(size: int) -> str:
    """Round up, so that a size just over a limit does not read as equal to it."""
    return f"{math.ceil(size / 2**20):,} MB"


def _expand(folder: Path, pattern: str) -> Iterator[Path]:
    literal = folder / pattern
    try:
        matches = [literal] if literal.exists() else list(folder.glob(pattern))
    except ValueError as error:
        raise BadInput(f'"{pattern}" is not a file pattern: {error}') from None
    walked: set[Path] = set()
    for match in sorted(matches):
        if _NEVER_MATCHED.intersection(match.relative_to(folder).parts) or walked.intersection(match.parents):
            continue
        if match.is_file():
            yield match
        walked.add(match)
        for parent, folders, names in os.walk(match, followlinks=True):
            folders[:] = [
                name for name in folders if name not in _NEVER_MATCHED and not _loops(Path(parent, name))
            ]
            inside = (Path(parent, name) for name in names if name not in _NEVER_MATCHED)
            yield from filter(Path.is_file, inside)


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))
