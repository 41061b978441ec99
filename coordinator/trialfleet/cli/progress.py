"""Showing a run's progress on standard error: a bar on a terminal, and an occasional line elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trialfleet.cli.terminal import one_line, say
from trialfleet.ledger.records import RunRow
from trialfleet.results.progress import evaluations_so_far, progress_details

_LINE_SECONDS = 10


@contextmanager
def progress() -> Iterator[Callable[[RunRow], None]]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.text import Text

    name, done = (TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[done]}"))
    bar = Progress(name, BarColumn(24), done, TimeElapsedColumn())
    task = bar.add_task("", done="", total=None)
    with Live(bar, console=Console(stderr=True), transient=True, refresh_per_second=5) as live:

        def watch(row: RunRow) -> None:
            bar.update(
                task,
                description=row.id,
                completed=row.evaluations,
                total=row.planned or None,
                done=evaluations_so_far(row),
            )
            lines = ("; ".join(progress_details(row)), row.held_up)
            live.update(Group(bar, *(Text(one_line(line)) for line in lines if line)))

        yield watch


class _Lines:
    def __init__(self) -> None:
        self._said: tuple[int, str | None] | None = None
        self._began = self._next = time.monotonic()

    def __call__(self, row: RunRow) -> None:
        if self._said is None and row.state == "queued" and time.monotonic() < self._began + 1:
            return  # it is about to be taken
        now, state = time.monotonic(), (row.evaluations, row.held_up)
        if (
            self._said is None
            or state[1] not in (None, self._said[1])
            or (state != self._said and now >= self._next)
        ):
            self._said, self._next = state, now + _LINE_SECONDS
            note = f" ({one_line(row.held_up)})" if row.held_up else ""
            say(f"{row.id}: {one_line('; '.join([evaluations_so_far(row), *progress_details(row)]))}{note}")
