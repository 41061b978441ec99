"""Merging the changes of a second parent into a tree, line by line, from their common ancestor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.sandboxes.workspace import File

MAX_MERGED_LINES = 10_000
"""Comparing lines can take quadratic time, so a longer file that both parents changed is a conflict."""

Hunk = tuple[int, int, tuple[bytes, ...]]
"""The lines of the ancestor from one index to another, and what replaces them."""


@dataclass(frozen=True)
class Merged:
    edits: dict[str, File | None]
    """What the tree needs in order to have the second parent's changes too."""
    conflicts: list[str]
    """The files in which both parents changed the same lines. `edits` leaves them out."""


def merge_trees(base: Manifest, ours: Manifest, theirs: Manifest, read: Callable[[str], bytes]) -> Merged:
    merged = Merged({}, [])
    for name in sorted(base.keys() | theirs.keys()):
        if theirs.get(name) in (base.get(name), ours.get(name)):
            continue
        old, own, other = (
            File(read(tree[name]["digest"]), tree[name]["executable"]) if name in tree else None
            for tree in (base, ours, theirs)
        )
        if ours.get(name) == base.get(name):
            merged.edits[name] = other
        elif old and own and other and (data := merge_lines(old.data, own.data, other.data)) is not None:
            merged.edits[name] = File(data, (other if own.executable == old.executable else own).executable)
        else:
            merged.conflicts.append(name)
    return merged


def merge_lines(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """`None` is a conflict. Unlike in git, changes to neighbouring lines are none: the result is measured."""
    if any(b"\0" in data or data.count(b"\n") > MAX_MERGED_LINES for data in (base, ours, theirs)):
        return None
    old, *sides = (data.splitlines(keepends=True) for data in (base, ours, theirs))
    lines, done, inserted_at = list[bytes](), 0, None
    for start, end, new in sorted({hunk for side in sides for hunk in _hunks(old, side)}):
        if start < done or start == end == inserted_at:
            return None
        lines += [*old[done:start], *new]
        done, inserted_at = end, start if start == end else None
    lines += old[done:]
    return b"".join(lines) if all(line.endswith((b"\n", b"\r")) for line in lines[:-1]) else None


def _hunks(old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[Hunk]:
    """Lines that were replaced one for one are a hunk each, so that both parents may share some of them."""
    for kind, start, end, first, last in SequenceMatcher(None, old, new).get_opcodes():
        if kind == "replace" and end - start == last - first:
            pairs = enumerate(new[first:last], start)
            yield from ((index, index + 1, (line,)) for index, line in pairs if line != old[index])
        elif kind != "equal":
            yield start, end, tuple(new[first:last])
