"""EVOLVE-BLOCK markers, which limit the edits to a file to the lines between them."""

import re
from collections.abc import Collection, Mapping, Sequence

from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.protocol.trees import matches
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.sandboxes.workspace import File

# A comment of any language that begins with the marker. A line that only mentions one is not a marker.
_MARKER = re.compile(rb"(?:\xef\xbb\xbf)?[\s#/*;%!<({\[-]*EVOLVE-BLOCK-(START|END)\b")


class UnpairedMarker(Exception):
    pass


def fixed_lines(data: bytes) -> list[bytes] | None:
    """The markers and the lines outside them, or `None` if there is no marker.

    Blank lines and trailing spaces are left out, since editors and formatters change them unasked.
    """
    fixed, opened, marked = [], 0, False
    for number, line in enumerate(data.splitlines(), 1):
        if marker := _MARKER.match(line):
            if (marker[1] == b"START") == bool(opened):
                raise UnpairedMarker(f"EVOLVE-BLOCK-{marker[1].decode()} on line {number} is out of turn")
            opened, marked = 0 if opened else number, True
        if (marker or not opened) and line.strip():
            fixed.append(line.rstrip().removeprefix(b"\xef\xbb\xbf"))
    if opened:
        raise UnpairedMarker(f"EVOLVE-BLOCK-START on line {opened} has no end")
    return fixed if marked else None


def marked_files(pinning: Pinning, editable: Sequence[str]) -> tuple[str, ...]:
    """The editable files of the starting tree that have blocks."""
    marked = []
    for name, file in sorted(pinning.starting_tree().items()):
        if matches(name, editable) and b"EVOLVE-BLOCK-" in (data := pinning.blobs[file["digest"]]):
            try:
                marked += [name] if fixed_lines(data) else []
            except UnpairedMarker as problem:
                pinning.warnings.append(f"{name}: {problem}, so the whole file may be changed")
    return tuple(marked)


def outside_blocks(
    before: Mapping[str, File | None], after: Mapping[str, File | None], marked: Collection[str]
) -> Ruling | None:
    """Refuse edits that change one of the `marked` files anywhere but inside its blocks."""
    for name in (name for name in after if name in marked):
        try:
            old, new = (file and fixed_lines(file.data) for file in (before[name], after[name]))
        except UnpairedMarker as problem:
            return Ruling(Decision.INVALID, f"it changes the markers of {name!r:.200}: {problem}")
        if old != new:
            return Ruling(Decision.INVALID, f"it changes {name!r:.200} outside its EVOLVE-BLOCK markers")
    return None
