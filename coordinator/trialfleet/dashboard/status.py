"""How far a run is, and why it is stuck if it is: the head of each of its pages."""

import statistics
import time
from dataclasses import dataclass
from decimal import Decimal

from trialfleet.ledger.records import ACTIVE, AttemptState, RunRow, State
from trialfleet.report.data import ReportData
from trialfleet.report.evaluations import IN_PROGRESS
from trialfleet.results.text import count, duration, first_line
from trialfleet_core.digests import Json

_RECENT_ATTEMPTS = 200
_QUIET_SECONDS, _QUIET_TIMES = 30, 5
"""A run is said to be quiet after this long without a result, if that is so many times the usual wait."""


@dataclass(frozen=True)
class Bar:
    """Each part has a status, its count, and its start and width from 0 to 1."""

    parts: list[tuple[str, int, float, float]]

    @property
    def evaluations(self) -> int:
        return sum(number for status, number, _, _ in self.parts if status != IN_PROGRESS)


def progress_bar(row: RunRow, summary: Json | None, in_progress: int = 0) -> Bar:
    """A run that has no planned number, or that finished before it, fills the bar."""
    outcomes = summary["outcomes"] if summary else {}
    counts = {
        "pruned": outcomes.get("pruned", 0),
        "failed": outcomes.get("failed", 0) + outcomes.get("timeout", 0),
    }
    # The row and the summary are recorded apart, so either can be a moment behind.
    succeeded = max(row.evaluations - sum(counts.values()), outcomes.get("ok", 0))
    counts = {"ok": succeeded, **counts, IN_PROGRESS: in_progress}
    total = max(sum(counts.values()), row.planned * (row.state != State.FINISHED), 1)
    parts, start = [], 0.0
    for status, number in counts.items():
        if number:
            parts.append((status, number, start, number / total))
            start += number / total
    return Bar(parts)


def verdict_words(summary: Json) -> str:
    if not (verdict := summary["verdict"]):
        return "at the end"
    return str(verdict["result"]) + " (exploratory)" * bool(
        verdict["exploratory"] and verdict["result"] != "untested"
    )


def cost_words(summary: Json) -> str:
    """What models cost, if any were called."""
    spent = summary["spent"]
    if usd := Decimal(spent["usd"]):
        return f"${usd:,.2f}" if usd >= Decimal("0.01") else f"${usd:f}"
    return count(spent["tokens"], "token") if spent["tokens"] else ""


def last_result_at(run: ReportData) -> float | None:
    recent = run.history.attempts[-_RECENT_ATTEMPTS:]
    return max((one.ended_at for one in recent if one.ended_at and one.phase == "evaluate"), default=None)


def trouble(row: RunRow, run: ReportData | None) -> tuple[str, str] | None:
    """A heading and a message, unless the run is making progress or has finished."""
    if row.state not in ACTIVE:
        heading = {"paused": "Paused", "cancelled": "Cancelled", "failed": "Stopped by an error"}.get(
            row.state
        )
        return (heading, row.reason or "") if heading else None
    if row.held_up:
        start = "; start one with `trialfleet up` or `trialfleet coordinator`, or use `trialfleet run`"
        return "Waiting", row.held_up + start * (row.owner is None and not row.ledger_error)
    return _quiet(run) if run else None


def _quiet(run: ReportData) -> tuple[str, str] | None:
    """The coordinator knows of no cause, but tasks keep giving errors, or take far longer than they did."""
    recent = run.history.attempts[-_RECENT_ATTEMPTS:]
    closed = [one for one in recent if one.state in (AttemptState.REPORTED, AttemptState.LOST)]
    closed = [one for one in closed if one.number > run.history.row.retries_reset_after]
    if len(closed) >= 2 and all(one.task_errors for one in closed[-2:]):
        return (
            "Trying again",
            f"the last attempts gave no result: {first_line(closed[-1].task_errors[0].message)}",
        )
    waiting = next((one for one in recent if one.state is AttemptState.OPEN), None)
    if waiting is None:
        return None
    took = [one.ended_at - one.sent_at for one in closed if one.ended_at and one.phase == waiting.phase]
    quiet = time.time() - max([waiting.sent_at, *(one.ended_at or 0 for one in closed)])
    if took and quiet > max(_QUIET_SECONDS, _QUIET_TIMES * (usual := statistics.median(took))):
        return "Unusually slow", (
            f"no task has ended for {duration(quiet)}. The oldest one is of the phase {waiting.phase}, "
            f"which has usually taken {duration(usual)}"
        )
    return None
