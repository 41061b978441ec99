"""How a run looks at a prompt and in a notebook. Users' text is escaped wherever it enters HTML."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from html import escape
from importlib import import_module
from pathlib import Path

from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.results.failures import failure_blocks, outcome_counts
from trialfleet.results.history import History
from trialfleet.results.presentation.registry import presentation_of
from trialfleet.results.progress import evaluations_so_far, progress_details
from trialfleet.results.text import Block, count, metric_values, printable, values
from trialfleet.results.watching import progress
from trialfleet_core.errors import BadInput, suggestion

Watch = Callable[[RunRow], None]


def one_line(history: History) -> str:
    summary = history.summary()
    parts = [f"{history.row.state}, {count(summary['evaluations'], 'evaluation')}{outcome_counts(summary)}"]
    if best := summary["best"]:
        measured = metric_values(best["metrics"], history.plan.metrics)
        parts.append(f"best {measured} with {values(best['params'], 24):.300}")
    return printable(f"<Run {history.row.id}: {'; '.join(parts)}>")


def summary_html(history: History) -> str:
    """What `trialfleet status RUN` prints, less its digests and its advice on commands."""
    shown, row = presentation_of(history), history.row
    summary = shown.summary
    title = f"{row.id} is {row.state}: {count(summary['evaluations'], 'evaluation')}{outcome_counts(summary)}"
    blocks = [Block(title, paragraphs=[cause] if (cause := row.reason or row.held_up) else [])]
    if summary["evaluations"] or summary.get("memory_best"):
        blocks += shown.best_blocks()
    blocks += [*failure_blocks(summary), *shown.verdict_blocks()]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_block_html, blocks))}</div>'


def _block_html(block: Block) -> str:
    cell = '<td style="text-align: left">{}</td>'.format
    rows = "".join(f"<tr>{''.join(cell(_text(one)) for one in row)}</tr>" for row in block.rows)
    paragraphs = "".join(f"<p>{_text(text)}</p>" for text in block.paragraphs)
    return f"<p><b>{_text(block.title)}</b></p>{rows and f'<table>{rows}</table>'}{paragraphs}"


def _text(text: str) -> str:
    return escape(printable(text))


class Plot:
    """Sections of a run's report. A notebook shows it, and `save` writes it as one web page."""

    def __init__(self, history: History, names: tuple[str, ...]) -> None:
        from trialfleet.report.page import render, section_names

        known = section_names(history)
        for name in (name for name in names if name not in known):
            raise BadInput(f'{history.row.id} has no plot "{name!s:.60}"{suggestion(str(name), known)}')
        self._names = names or tuple(name for name in known if name in ("search", "progress", "lineage"))
        self._run, self._page = history.row.id, render(history, only=self._names)
        for name in (name for name in self._names if f'<section id="{name}"' not in self._page):
            raise BadInput(f'{self._run} has too few results of the kind that the plot "{name}" needs')

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise BadInput(f"{path}: a plot is saved as a web page, so its name must end in .html")
        Path(path).write_text(self._page, encoding="utf-8")

    def __repr__(self) -> str:
        return f'<Plot of {self._run}: {", ".join(self._names)}; save("plot.html") writes it>'

    def _repr_html_(self) -> str:
        """A frame keeps the report's styles out of the notebook. No script can run inside it."""
        fit = "this.style.height = this.contentDocument.documentElement.offsetHeight + 20 + 'px'"
        return (
            f'<iframe sandbox="allow-same-origin" srcdoc="{escape(self._page)}" onload="{fit}" '
            f'style="width: 100%; height: {520 * len(self._names)}px; border: 0"></iframe>'
        )


def watching(wanted: bool | None) -> AbstractContextManager[Watch]:
    """Unless told, show progress only where someone can see it, and from one thread, so that no bars mix."""
    notebook = _in_notebook()
    if wanted is None:
        visible = notebook or (sys.stderr is not None and sys.stderr.isatty())
        wanted = visible and threading.current_thread() is threading.main_thread()
    if not wanted:
        return nullcontext(lambda row: None)
    return _notebook_progress() if notebook else progress()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def _notebook_progress() -> Iterator[Watch]:
    """One output that is replaced in place. It needs no widgets, and stays in the saved notebook."""
    handle, last = import_module("IPython.display").DisplayHandle(), None

    def watch(row: RunRow) -> None:
        nonlocal last
        details = [evaluations_so_far(row), *progress_details(row), *filter(None, [row.held_up])]
        text = printable(f"{row.id}{'' if row.state in ACTIVE else f' is {row.state}'}: {'; '.join(details)}")
        if text != last:
            amount = f' value="{row.evaluations}" max="{row.planned}"' if row.planned else ""
            bar = f"<progress{amount}></progress> " if amount or row.state in ACTIVE else ""
            shown = {"text/plain": text, "text/html": f"<div>{bar}{escape(text)}</div>"}
            (handle.display if last is None else handle.update)(shown, raw=True)
            last = text

    yield watch
