"""Writing to the terminal. Results go to standard output, everything else to standard error."""

import re
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum

# Control and direction characters, with which a name or a program's output could redraw the screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    PAUSED = 3
    PENDING = 124
    INTERRUPTED = 130


def plain(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return plain(text).replace("\n", "\\n").replace("\t", "\\t")


def show(text: str = "") -> None:
    print(plain(text))


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def show_table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
