"""OpenAI's chat completions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from trialfleet_core.digests import Json
from trialfleet_workers.models.apis.interface import Api, Event, as_object, objects_in, openai_tokens
from trialfleet_workers.models.settings import ModelSettings, Tokens

_REPEATED = ("role", "id", "type", "name", "format")
"""Some servers repeat these in every delta. Any other text arrives in pieces."""


class ChatCompletions(Api):
    path = "chat/completions"
    stream_parameters: ClassVar[Json] = {"stream": True, "stream_options": {"include_usage": True}}

    def request(self, settings: ModelSettings, parameters: Json, seed: int) -> Json:
        return settings.request(parameters, seed)

    def is_finished(self, reply: Json) -> bool:
        choices = reply.get("choices")
        choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
        return bool(choice) and choice.get("finish_reason") != "error" and not choice.get("error")

    def tokens(self, usage: Json) -> Tokens | None:
        return openai_tokens(usage, "prompt_tokens", "completion_tokens")

    def is_last(self, event: Event) -> bool:
        return bool(event.data == "[DONE]")

    def assemble(self, events: Sequence[Event]) -> Json | None:
        reply = {key: value for event in events for key, value in event.fields.items() if value}
        choices = [choice for event in events for choice in objects_in(event.fields.get("choices"))]
        choice = {key: value for one in choices for key, value in one.items() if value and key != "delta"}
        if error := reply.get("error") or choice.get("error"):
            return reply | {"choices": [{"error": error}] if choices else []}
        if not (choice.get("finish_reason") or (choices and self.is_last(events[-1]))):
            return None
        message = {"role": "assistant", "content": None} | _joined(
            [as_object(c.get("delta")) for c in choices]
        )
        if "logprobs" in choice:
            choice["logprobs"] = _joined([as_object(one.get("logprobs")) for one in choices])
        return reply | {"object": "chat.completion", "choices": [choice | {"index": 0, "message": message}]}

    def events(self, reply: Json) -> Iterator[Event]:
        choice = dict(reply["choices"][0])
        delta = dict(as_object(choice.pop("message", None)))
        if calls := objects_in(delta.get("tool_calls")):
            delta["tool_calls"] = [{**call, "index": at} for at, call in enumerate(calls)]
        chunk = {**reply, "object": "chat.completion.chunk", "usage": None}
        yield Event({**chunk, "choices": [{**choice, "delta": delta}]})
        yield Event({**chunk, "choices": [], "usage": reply.get("usage") or {}})
        yield Event("[DONE]")


CHAT = ChatCompletions()


def is_usage_chunk(event: Event) -> bool:
    """The gateway always asks for this chunk. A program that did not may expect a choice in every one."""
    return "usage" in event.fields and not event.fields.get("choices")


def _joined(deltas: Sequence[Json]) -> Json:
    pieces: defaultdict[str, list[Any]] = defaultdict(list)
    for delta in deltas:
        for key, value in delta.items():
            if value is not None:
                pieces[key].append(value)
    return {key: _whole(key, values) for key, values in pieces.items()}


def _whole(key: str, pieces: list[Any]) -> Any:
    if all(isinstance(piece, str) for piece in pieces):
        return max(pieces, key=len) if key in _REPEATED else "".join(pieces)
    if all(isinstance(piece, dict) for piece in pieces):
        return _joined(pieces)
    if not all(isinstance(piece, list) for piece in pieces):
        return pieces[-1]
    # The pieces of one list item, such as a tool call, share an index.
    items: defaultdict[object, list[Json]] = defaultdict(list)
    for item in (item for piece in pieces for item in objects_in(piece)):
        items[index if isinstance(index := item.get("index"), int) else object()].append(item)
    return [_joined(deltas) for deltas in items.values()]
