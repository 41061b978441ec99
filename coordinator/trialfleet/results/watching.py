"""Showing a run's progress on standard error: a bar on a terminal, and an occasional line elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trialfleet.ledger.records import RunRow
from trialfleet.results.progress import evaluations_so_far, progress_details
from trialfleet.results.text import printable

_LINE_SECONDS = 10


@contextmanager
def progress(at_once: bool = True) -> Iterator[Callable[[RunRow], None]]:
    """Without `at_once`, no line is printed for a run that halts within seconds."""
    if not sys.stderr.isatty():
        yield _Lines(at_once)
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.text import Text

    name, done = (TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[done]}"))
    bar = Progress(name, BarColumn(24), done, TimeElapsedColumn())
    task = bar.add_task("", done="", total=None)
    # What the program prints goes above the bar, but must not be taken from a pipe or a file.
    redirect = sys.stdout.isatty()
    console = Console(stderr=True)
    with Live(bar, console=console, transient=True, refresh_per_second=5, redirect_stdout=redirect) as live:

        def watch(row: RunRow) -> None:
            bar.update(
                task,
                description=row.id,
                completed=row.evaluations,
                total=row.planned or None,
                done=evaluations_so_far(row),
            )
            lines = ("; ".join(progress_details(row)), row.held_up)
            live.update(Group(bar, *(Text(_one_line(line)) for line in lines if line)))

        yield watch


class _Lines:
    def __init__(self, at_once: bool = True) -> None:
        self._said: tuple[int, str | None] | None = None
        self._began = self._next = time.monotonic() + (0 if at_once else _LINE_SECONDS)

    def __call__(self, row: RunRow) -> None:
        # A queued run gets a second, since it is usually about to be taken.
        if self._said is None and time.monotonic() < self._began + (row.state == "queued"):
            return
        now, state = time.monotonic(), (row.evaluations, row.held_up)
        if (
            self._said is None
            or state[1] not in (None, self._said[1])
            or (state != self._said and now >= self._next)
        ):
            self._said, self._next = state, now + _LINE_SECONDS
            note = f" ({_one_line(row.held_up)})" if row.held_up else ""
            details = _one_line("; ".join([evaluations_so_far(row), *progress_details(row)]))
            print(f"{row.id}: {details}{note}", file=sys.stderr, flush=True)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
