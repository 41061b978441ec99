"""`logs`."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, RunName, opened
from trialfleet.cli.terminal import one_line, show
from trialfleet.results.text import first_line

if TYPE_CHECKING:
    from trialfleet.results.history import History
    from trialfleet_core.protocol.evaluations import Evaluation


def logs(
    run: RunName,
    failed: Annotated[bool, typer.Option("--failed", help="Only what failed or timed out.")] = False,
    option: Annotated[str | None, typer.Option(metavar="ID", help="Only this option's evaluations.")] = None,
    calls: Annotated[bool, typer.Option("--calls", help="Also every prompt and reply.")] = False,
    ledger: LedgerUrl = None,
) -> None:
    """Show programs' output, cards, and attempts that failed."""
    streams = ("stdout", "stderr", "patch", *(("calls", "gateway") if calls else ()))
    with opened(run, ledger) as history:
        for one in [*history.evaluations, *history.repeats]:
            if one.option.id.startswith(option or "") and not (
                failed and one.outcome and not one.outcome.is_failure
            ):
                _evaluation(history, one, streams)
        if option is None:
            _forecasts_and_proposals(history, streams, failed)
            _task_errors(history, streams)


def _place(phase: str, replicate: int | None, round: int | None, arm: str | None) -> str:
    parts = [
        phase,
        replicate is not None and f"replicate {replicate}",
        round is not None and f"round {round}",
        arm,
    ]
    return ", ".join(part for part in parts if part)


def _evaluation(history: "History", one: "Evaluation", streams: tuple[str, ...]) -> None:
    from trialfleet.results.text import metric_values, values

    outcome = one.outcome
    assert outcome
    detail = outcome.cause or metric_values(outcome.metrics, history.plan.metrics)
    show(
        f"== {_place(one.phase, one.replicate, one.round, one.arm)}, option {one.option.id}: {outcome.status}"
    )
    show(f"   {one_line(values(one.option.params))}\n   {one_line(detail)}")
    if one.inherited_from:
        return show(f"   inherited; `trialfleet logs {one.inherited_from}` has its output")
    result = history.results[one.key]
    value = result.value
    if observed := {k: v for k, v in value.get("observed", {}).items() if isinstance(v, str | int | float)}:
        show(f"   observed: {one_line(values(observed, 80))}")
    if outcome.notes:
        show(f"   notes: {one_line(outcome.notes)}")
    if result.source:
        show(f"   reused from {result.source}")
    return _attachments(history, value.get("blobs", {}), streams)


def _forecasts_and_proposals(history: "History", streams: tuple[str, ...], failed: bool) -> None:
    for _, task in history.tasks("reflect", "forecast", "propose"):
        value = history.results[task.key].value
        blobs = {name: digest for name, digest in value.get("blobs", {}).items() if name in streams}
        if value.get("decision") in ("crash", "invalid") or (not failed and (value.get("cards") or blobs)):
            where = _place(task.phase, task.position.replicate, task.position.round, task.arm)
            show(f"== {where}" + f", candidate {task.key[:12]}" * ("hypothesis" in value))
            if "decision" in value:
                show(f"   {value['decision']}: {one_line(first_line(value['why']))}")
            for card in value.get("cards", ()):
                show(f"   card {card['id']}: {one_line(card['text'])} (cites {', '.join(card['cites'])})")
            _attachments(history, blobs, streams)


def _task_errors(history: "History", streams: tuple[str, ...]) -> None:
    for attempt in history.attempts:
        for task_error in {task_error.message: task_error for task_error in attempt.task_errors}.values():
            where = _place(attempt.phase, None, None, attempt.arm) + f", on {attempt.host}" * bool(
                attempt.host
            )
            show(f"== attempt {attempt.number} ({where}) gave no result: {task_error.kind}")
            show(f"   {one_line(first_line(task_error.message))}")
            _attachments(history, task_error.blobs, streams)


def _attachments(history: "History", blobs: Mapping[str, str], streams: tuple[str, ...]) -> None:
    for name in streams:
        if name in blobs:
            text = history.payload(blobs[name]).decode(errors="replace")
            if name in ("calls", "gateway"):
                text = json.dumps(json.loads(text), indent=1, ensure_ascii=False)
            for line in text.splitlines():
                show(f"   {name} | {line}")
