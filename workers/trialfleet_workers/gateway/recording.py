"""Looks up recorded calls by the digest of their request, for a retry and for the `replay` command."""

import json
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_workers.models.calls import earlier_calls
from trialfleet_workers.plugins.context import Context

EXCERPT_CHARACTERS = 40


class RecordedCalls:
    """Each record is returned once, so a request that was made twice gets both of its replies in order."""

    def __init__(self, records: Iterable[Json] = ()) -> None:
        self._remaining: defaultdict[str, deque[Json]] = defaultdict(deque)
        for record in records:
            self._remaining[record["digest"]].append(record)
        self.served = 0
        self.divergences: list[str] = []
        self._lock = threading.Lock()

    @property
    def unused(self) -> list[Json]:
        return [record for records in self._remaining.values() for record in records]

    def take(self, digest: str) -> Json | None:
        with self._lock:
            if not (records := self._remaining.get(digest)):
                return None
            self.served += 1
            return records.popleft()

    def note_divergence(self, request: Json) -> str:
        """Note that `request` has no record, and say how it differs from the most similar one that has."""
        kind = "tool" if "tool" in request else "model"
        text = f'a call to the {kind} "{request[kind]}", after {self.served} matched, was not recorded'
        wanted = _without_seed(request)
        with self._lock:
            left = (record.get("request") or {} for record in self.unused)
            others = [_without_seed(other) for other in left if kind in other]
            if others:
                serialised = json.dumps(wanted, sort_keys=True)
                nearest = max(
                    others,
                    key=lambda other: _common_prefix_length(serialised, json.dumps(other, sort_keys=True)),
                )
                text += f": {_difference(wanted, nearest, '') or 'only its seed differs'}"
            self.divergences.append(text)
        return text


@dataclass
class ReplayContext(Context):
    """The context of the `replay` command. Its gateway only returns recorded replies, and runs nothing."""

    recording: RecordedCalls = field(default_factory=RecordedCalls)


def calls_of_earlier_attempt(context: Context) -> RecordedCalls:
    """The successful calls that an interrupted attempt at the same task has already paid for."""
    records = earlier_calls(context)
    return RecordedCalls(
        record | {"reused": True} for record in records if "reply" in record and not record["error"]
    )


def _without_seed(request: Json) -> Json:
    return {key: value for key, value in request.items() if key != "seed"}


def _common_prefix_length(one: str, other: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _difference(now: Any, then: Any, path: str) -> str | None:
    if isinstance(now, list) and isinstance(then, list):
        now, then = dict(enumerate(now)), dict(enumerate(then))
    if isinstance(now, dict) and isinstance(then, dict):
        found = (_difference(now.get(key), then.get(key), f"{path}.{key}") for key in now | then)
        return next(filter(None, found), None)
    serialised = json.dumps(now), json.dumps(then)
    if serialised[0] == serialised[1]:
        return None
    start = max(_common_prefix_length(*serialised) - EXCERPT_CHARACTERS, 0)
    new, old = (
        f"{'...' if start else ''}{text[start : start + 2 * EXCERPT_CHARACTERS]}" for text in serialised
    )
    return f"{path[1:]} is {new} but was {old}"
