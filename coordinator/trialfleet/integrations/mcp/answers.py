"""What the tools answer. An answer goes into a model's context, so its size is limited."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from trialfleet.integrations.mcp import changes
from trialfleet.ledger.records import RunRow
from trialfleet.planning.planner import Planned
from trialfleet.results.exports import evaluation_lines
from trialfleet.results.history import History
from trialfleet.results.presentation.registry import presentation_of
from trialfleet_core.designs.findings import tie_breakers
from trialfleet_core.digests import Json
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Column

MAX_BYTES = 32_000
"""The largest size of an answer, as compact JSON."""
MAX_ROWS = 200
_ENVELOPE_BYTES = 1000
_RUNS_LISTED = 20
_LEVELS_SHOWN = 5
# Truncation stops at these sizes, so that every digest and every documented field stays whole.
_FEWEST_CHARACTERS, _FEWEST_KEYS = 64, 24


def checked(planned: Planned) -> Json:
    plan, space, cost = planned.plan, planned.space, planned.estimate
    return fitted(
        {
            "run": plan.run_id,
            "options": space.size if space else None,
            "parameters": [_parameter(column) for column in space.columns] if space else [],
            "metrics": [metric.model_dump(exclude_none=True) for metric in plan.metrics],
            "design": plan.design.kind,
            "arms": [arm.name for arm in plan.arms],
            "replicates": plan.design.replicates,
            "evaluator": plan.evaluator.kind,
            "at_most": {
                "evaluations": cost.evaluations,
                "model_calls": cost.model_calls,
                "tokens": cost.tokens,
                "usd": f"{cost.usd.normalize():f}",
            },
            "warnings": planned.warnings,
            "notices": planned.notices,
        }
    )


def _parameter(column: Column) -> Json:
    if column.range is not None:
        return {"name": column.name, "kind": "range", "min": column.range.min, "max": column.range.max}
    levels = {"levels": len(column.levels), "first_levels": list(column.levels[:_LEVELS_SHOWN])}
    return {"name": column.name, "kind": column.kind, **levels}


def progress(row: RunRow) -> Json:
    state = {"run": row.id, "state": row.state, "reason": row.reason, "waiting": row.held_up}
    return {**state, "evaluations": row.evaluations, "planned": row.planned or None, "progress": row.progress}


def listing(rows: Sequence[RunRow]) -> Json:
    return fitted({"total": len(rows), "runs": [progress(row) for row in reversed(rows[-_RUNS_LISTED:])]})


def summary(history: History) -> Json:
    """The summary, with the sentences that a person is shown, which say what the numbers do not prove."""
    shown = presentation_of(history)
    found = shown.summary
    sentences = shown.best_sentences() if found["evaluations"] else []
    if found["verdict"] and shown.has_controls:
        sentences += shown.verdict_sentences(found["verdict"])
    found = found | (changes.overview(history) if history.plan.evolve else {})
    return fitted({**found, "planned": history.row.planned or None, "explanation": " ".join(sentences)})


def text_page(history: History, pieces: Iterable[str], offset: int) -> Json:
    """As much of a long text as fits, from the character at `offset` on. Later pieces are never made."""
    text, start = "", 0
    for piece in pieces:
        text += piece[max(offset - start, 0) :][:MAX_BYTES]
        start += len(piece)
        if len(text) >= MAX_BYTES:
            break
    shown = text
    while _size({"text": shown}) > MAX_BYTES - _ENVELOPE_BYTES:
        shown = shown[: len(shown) * 9 // 10]
    next_offset = offset + len(shown) if shown != text else None
    return {"run": history.row.id, "state": history.row.state, "text": shown, "next_offset": next_offset}


def page(history: History, best_first: bool, offset: int, limit: int) -> Json:
    """A page ends early at the size limit, but has at least one row, so that paging always advances."""
    lines, plan = evaluation_lines(history), history.plan
    contenders = {one.option.id for one in history.design.contenders(history.picks)}

    def rank(line: Json) -> tuple[object, ...]:
        outcome = Outcome(line["status"], line["metrics"])
        return line["option"] in contenders, outcome.standing(plan.metrics), tie_breakers(outcome, plan)

    if best_first:
        lines.sort(key=rank, reverse=True)
    rows: list[Json] = []
    room = MAX_BYTES - _ENVELOPE_BYTES
    for line in lines[offset : offset + limit]:
        room -= _size(row := fitted(line)) + 1
        if room < 0 and rows:
            break
        rows.append(row)
    end = offset + len(rows)
    place = {"total": len(lines), "next_offset": end if end < len(lines) else None}
    return {"run": history.row.id, "state": history.row.state, **place, "rows": rows}


def fitted(answer: Json) -> Json:
    """The answer unchanged if it fits. Otherwise long texts, lists and dicts are cut, and `cut` is true."""
    shown, most = answer, MAX_BYTES
    while _size(shown) > MAX_BYTES - _ENVELOPE_BYTES and most:
        most //= 2
        shown = {**_cut(answer, most), "cut": True}
    return shown


def _cut(value: Any, most: int) -> Any:
    if isinstance(value, str) and len(value) > (characters := max(most, _FEWEST_CHARACTERS)):
        return value[:characters] + "..."
    if isinstance(value, list | tuple):
        return [_cut(item, most) for item in value[:most]]
    if isinstance(value, dict):
        kept = islice(value.items(), max(most, _FEWEST_KEYS))
        return {_cut(key, most): _cut(item, most) for key, item in kept}
    return value


def _size(answer: Json) -> int:
    return len(json.dumps(answer, separators=(",", ":"), ensure_ascii=False).encode())
