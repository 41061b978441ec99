"""Recorded replies, found again by the digest of their request."""

import json
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_workers.plugins.context import Context

EXCERPT = 40


class Recording:
    """Each record is served once."""

    def __init__(self, records: Iterable[Json] = ()) -> None:
        self._left: defaultdict[str, deque[Json]] = defaultdict(deque)
        for record in records:
            self._left[record["digest"]].append(record)
        self.served = 0
        self.divergences: list[str] = []
        self._lock = threading.Lock()

    @property
    def unasked(self) -> list[Json]:
        return [record for records in self._left.values() for record in records]

    def take(self, digest: str) -> Json | None:
        with self._lock:
            if not (records := self._left.get(digest)):
                return None
            self.served += 1
            return records.popleft()

    def diverge(self, request: Json) -> str:
        """Note that `request` was never recorded, and say how it differs from the nearest that was."""
        kind = "tool" if "tool" in request else "model"
        text = f'a call to the {kind} "{request[kind]}", after {self.served} matched, was not recorded'
        mine = _unseeded(request)
        with self._lock:
            left = (record.get("request") or {} for record in self.unasked)
            others = [_unseeded(other) for other in left if kind in other]
            if others:
                spelled = json.dumps(mine, sort_keys=True)
                nearest = max(others, key=lambda other: _shared(spelled, json.dumps(other, sort_keys=True)))
                text += f": {_difference(mine, nearest, '') or 'only its seed differs'}"
            self.divergences.append(text)
        return text


@dataclass
class Replaying(Context):
    """A context whose gateway answers from a recording alone: it calls no server and runs no tool."""

    recording: Recording = field(default_factory=Recording)


def bought_earlier(context: Context) -> Recording:
    """The replies that an interrupted attempt at the same task has already paid for."""
    records = json.loads(context.blob(context.earlier)) if context.earlier else []
    return Recording(
        record | {"reused": True} for record in records if "reply" in record and not record["error"]
    )


def _unseeded(request: Json) -> Json:
    return {key: value for key, value in request.items() if key != "seed"}


def _shared(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _difference(now: Any, then: Any, path: str) -> str | None:
    if isinstance(now, list) and isinstance(then, list):
        now, then = dict(enumerate(now)), dict(enumerate(then))
    if isinstance(now, dict) and isinstance(then, dict):
        found = (_difference(now.get(key), then.get(key), f"{path}.{key}") for key in now | then)
        return next(filter(None, found), None)
    spelled = json.dumps(now), json.dumps(then)
    if spelled[0] == spelled[1]:
        return None
    start = max(_shared(*spelled) - EXCERPT, 0)
    new, old = (f"{'...' if start else ''}{text[start : start + 2 * EXCERPT]}" for text in spelled)
    return f"{path[1:]} is {new} but was {old}"
