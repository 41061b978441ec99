"""Trees as changes to the starting one, and the patterns that name their files."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePosixPath

from trialfleet_core.digests import digest, encode
from trialfleet_core.space.options import Option
from trialfleet_core.study.pinned import Manifest, Pinned

Changes = Mapping[str, Pinned | None]
"""The files that differ from the starting tree. `None` is a file that was deleted."""

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def tree_option(changes: Changes) -> Option:
    """The option that stands for a tree, so two routes to the same tree are one option."""
    return Option.of({"tree": digest(encode(changes))})


START = tree_option({})


def changed(files: Manifest, changes: Changes) -> Manifest:
    return {name: file for name, file in {**files, **changes}.items() if file is not None}


def blobs_of(changes: Changes) -> tuple[str, ...]:
    return tuple(sorted({file["digest"] for file in changes.values() if file}))


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a path is named by a pattern, or lies in a folder that is."""
    return any(_compiled(pattern).fullmatch(name) for pattern in patterns)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", str(PurePosixPath(pattern)))
    body = ".*" if parts == ["."] else "".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
    return re.compile(f"{body}(?:/.*)?", re.DOTALL)
