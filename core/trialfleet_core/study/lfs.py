"""Recognising Git LFS pointers: the small text files that git stores in place of large ones."""

import re
from collections.abc import Mapping

from trialfleet_core.study.pinned import Manifest

MAX_POINTER_BYTES = 1024
FETCH_REMEDY = "run `git lfs pull` to fetch the real contents"

_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\n(?:.+\n)*?oid sha256:[0-9a-f]+\r?\nsize \d+\s*")


def is_pointer(data: bytes) -> bool:
    return len(data) < MAX_POINTER_BYTES and _POINTER.fullmatch(data) is not None


def pointer_warnings(
    files: Manifest, blobs: Mapping[str, bytes], key: str, remedy: str = FETCH_REMEDY
) -> list[str]:
    """One warning if any of `files` is a pointer. It is not an error, since the program may not read it."""
    names = [name for name, file in files.items() if is_pointer(blobs[file["digest"]])]
    if not names:
        return []
    listed = ", ".join(f'"{name}"' for name in names[:5])
    listed += f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    what = "is a Git LFS pointer" if len(names) == 1 else "are Git LFS pointers"
    return [f"{key}: {listed} {what}, so a program would read a few lines of text and not the data; {remedy}"]
