"""Printing what a run found: the best option, the arms, and the verdict."""

import json

from trialfleet.cli.blocks import show_blocks
from trialfleet.cli.terminal import show
from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.results.accounts import cost_sentences
from trialfleet.results.conversations import agent_blocks
from trialfleet.results.failures import failure_blocks, outcome_counts
from trialfleet.results.history import History, Source
from trialfleet.results.presentation.registry import presentation_of
from trialfleet.results.progress import progress_details
from trialfleet.results.text import count, one_line


def show_run(source: Source, row: RunRow, as_json: bool) -> None:
    shown = presentation_of(History(source, row))
    summary = shown.summary
    if as_json:
        print(json.dumps(summary))
        return
    made = count(summary["evaluations"], "evaluation")
    if row.planned and not shown.finished:
        made = f"{summary['evaluations']:,} of {row.planned:,} evaluations"
    show(f"{row.id} is {row.state}: {made}{outcome_counts(summary)}.")
    if row.state in ACTIVE and (details := progress_details(row)):
        show(one_line(f"Progress: {'; '.join(details)}"))
    if cause := row.reason or row.held_up:
        show(f"{'Reason' if row.reason else 'Waiting'}: {cause}")
    if summary["evaluations"] or summary.get("memory_best"):
        show_blocks(shown.best_blocks())
    show_blocks([*failure_blocks(summary), *shown.verdict_blocks(), *agent_blocks(summary)])
    if sentences := cost_sentences(summary):
        show("\n" + "\n".join(sentences))
    if shown.finished:
        show(f"\nResult digest: {summary['result_digest']}\nChain head:    {row.head}")
    show_blocks(shown.closing_blocks())
