"""Printing what a run found: the best option, the arms, and the verdict."""

import json

from trialfleet.cli.blocks import show_blocks
from trialfleet.cli.terminal import show
from trialfleet.ledger.records import RunRow
from trialfleet.results.accounts import cost_sentences
from trialfleet.results.history import History, Source
from trialfleet.results.presentation.registry import presentation_of


def show_run(source: Source, row: RunRow, as_json: bool) -> None:
    shown = presentation_of(History(source, row))
    summary = shown.summary
    if as_json:
        print(json.dumps(summary))
        return
    of = "" if shown.finished else f" of {row.planned:,}"
    show(f"{row.id} is {row.state}: {summary['evaluations']:,}{of} evaluations.")
    if cause := row.reason or row.held_up:
        show(f"{'Reason' if row.reason else 'Waiting'}: {cause}")
    if summary["evaluations"]:
        show_blocks(shown.best_blocks())
    show_blocks(shown.verdict_blocks())
    if sentences := cost_sentences(summary):
        show("\n" + "\n".join(sentences))
    if shown.finished:
        show(f"\nResult digest: {summary['result_digest']}\nChain head:    {row.head}")
