"""Writing to the terminal. Results go to standard output, everything else to standard error."""

import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum

from trialfleet.results.text import one_line, printable


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    PAUSED = 3
    PENDING = 124
    INTERRUPTED = 130


def show(text: str = "") -> None:
    print(printable(text))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
