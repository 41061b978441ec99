"""An evaluation's score and notes on each of its cases, and how long notes are shortened."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from trialfleet_core.digests import Json, digest

CASES = "cases"
STAGE_SCORE = "stage_score"
"""What a cascade of stages reports as the step of each stage that decides whether it goes on."""
MAX_CASES = 20_000
MAX_CASE_ID = 200
MAX_CASE_NOTES = 16_000
MAX_ALL_CASE_NOTES = 2_000_000


@dataclass(frozen=True)
class Case:
    score: float | None
    """Higher is better, whatever the goals of the metrics. It is `None` if no finite number was given."""
    notes: str | None = None

    def to_json(self) -> Json:
        return {"score": self.score} | ({"notes": self.notes} if self.notes else {})


def is_case_table(value: object) -> bool:
    """Whether a value returned as "cases" is meant as scores by case. A count of cases, say, is not."""
    if not isinstance(value, Mapping) or not value:
        return False
    entries = value.values()
    has_score = (isinstance(one, Case) or (isinstance(one, Mapping) and "score" in one) for one in entries)
    return any(has_score) or all(isinstance(one, Real) for one in entries)


def read_cases(table: Mapping[Any, Any], mask: Callable[[str], str] = str) -> dict[str, Case]:
    """Read `{id: {"score", "notes"}}` or `{id: score}`. Secrets are masked before any text is shortened."""
    given = {_short_id(mask(str(name))): _fields(entry) for name, entry in table.items()}
    noted = sum(bool(notes) for _, notes in given.values())
    limit = min(MAX_CASE_NOTES, MAX_ALL_CASE_NOTES // max(noted, 1))
    return {
        name: Case(score, clipped(mask(notes), limit) if notes else None)
        for name, (score, notes) in sorted(given.items())
    }


def _short_id(name: str) -> str:
    """A long id ends in a digest, so that two of them that begin alike stay apart."""
    if len(name) <= MAX_CASE_ID:
        return name
    return f"{name[: MAX_CASE_ID - 12]}... {digest(name.encode(errors='replace'))[:12]}"


def _fields(entry: object) -> tuple[float | None, str | None]:
    if isinstance(entry, Case):
        entry = entry.to_json()
    score, notes = (entry.get("score"), entry.get("notes")) if isinstance(entry, Mapping) else (entry, None)
    if not isinstance(notes, str | None):
        notes = json.dumps(notes, ensure_ascii=False, default=str)
    try:
        return float(score) if isinstance(score, Real) and math.isfinite(score) else None, notes
    except OverflowError:
        return None, notes


def clipped(text: str, limit: int) -> str:
    """At most `limit` characters: the start and the end, and between them how much is left out."""
    if len(text) <= limit:
        return text
    room = max(0, limit - len(_gap(len(text))))
    head, tail = room - room // 2, room // 2
    return text[:head] + _gap(len(text) - room) + text[len(text) - tail :]


def _gap(count: int) -> str:
    return f" [... {count:,} characters left out ...] "
