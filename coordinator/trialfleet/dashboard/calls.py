"""Recorded calls to models and tools, as conversations that a person can read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from trialfleet.results.accounts import call_cost
from trialfleet_core.digests import Json

_CALLS_SHOWN = 40
_MESSAGES_SHOWN = 8


@dataclass(frozen=True)
class Call:
    record: Json
    messages: list[tuple[str, str]]
    """The role and text of the request's last messages, and then of the reply. A private call has none."""

    @property
    def cost(self) -> str:
        return call_cost(self.record)


def read_calls(records: Sequence[Json]) -> tuple[list[Call], int]:
    """The first calls, and how many there are."""
    return [Call(record, _messages(record)) for record in records[:_CALLS_SHOWN]], len(records)


def _messages(record: Json) -> list[tuple[str, str]]:
    """Programs and servers choose what is in a call, so anything of another form is shown as JSON."""
    found = []
    match record.get("request"):
        case {"messages": [*messages]} | {"input": [*messages]}:
            found += [_message(one) for one in messages[-_MESSAGES_SHOWN:]]
        case None:
            pass
        case request:
            found.append(("request", _as_json(request)))
    match record.get("reply"):
        case {"choices": [{"message": message}, *_]}:
            found.append(("reply", _message(message)[1]))
        case {"output": [*items]} | {"content": [*items]}:
            found += [("reply", _message(item)[1]) for item in items]
        case None:
            pass
        case reply:
            found.append(("reply", _as_json(reply)))
    return found


def _message(message: object) -> tuple[str, str]:
    match message:
        case {"content": str(text), **rest} if not rest.get("tool_calls"):
            return str(rest.get("role", "message")), text
        case {"content": [*parts], **rest} if not rest.get("tool_calls"):
            return str(rest.get("role", "message")), "\n".join(_message(part)[1] for part in parts)
        case {"text": str(text)}:
            return "message", text
    return "message", _as_json(message)


def _as_json(value: object) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False)
