"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from trialfleet_core.digests import Json
from trialfleet_workers.models.apis.interface import Api, Event, as_object, count, objects_in, read_json
from trialfleet_workers.models.settings import ModelSettings, Tokens

MIN_THINKING_TOKENS = 1024
_TEXT_FIELDS = ("text", "thinking", "signature")


class Messages(Api):
    path = "messages"

    def request(self, settings: ModelSettings, parameters: Json, seed: int) -> Json:
        body = settings.completed({"temperature": settings.temperature, **parameters}, "max_tokens")
        if settings.reasoning_effort:
            given = as_object(body.get("output_config"))
            body["output_config"] = {"effort": settings.reasoning_effort, **given}
        # The budget for thinking must stay below the output limit, which may just have been lowered.
        budget = count(body, "thinking", "budget_tokens")
        if budget and body["max_tokens"] <= budget < parameters.get("max_tokens", budget + 1):
            budget = max(body["max_tokens"] // 2, MIN_THINKING_TOKENS)
            fits = budget < body["max_tokens"]
            body["thinking"] = body["thinking"] | {"budget_tokens": budget} if fits else {"type": "disabled"}
        return body

    def is_finished(self, reply: Json) -> bool:
        return isinstance(reply.get("content"), list) and not reply.get("error")

    def tokens(self, usage: Json) -> Tokens | None:
        """Here `input_tokens` leaves out what was read from the cache or written to it."""
        cached, cache_write = (count(usage, f"cache_{use}_input_tokens") or 0 for use in ("read", "creation"))
        read, written = (
            (count(usage, "input_tokens") or 0) + cached + cache_write,
            count(usage, "output_tokens"),
        )
        if not read or written is None:
            return None
        reasoning = min(count(usage, "output_tokens_details", "thinking_tokens") or 0, written)
        return Tokens(read, written, cached, cache_write, reasoning)

    def is_last(self, event: Event) -> bool:
        return event.fields.get("type") == "message_stop"

    def assemble(self, events: Sequence[Event]) -> Json | None:
        reply: Json = {}
        blocks: defaultdict[str, list[Json]] = defaultdict(list)
        for event in (one.fields for one in events):
            match event:
                case {"type": "message_start", "message": dict(message)}:
                    reply = message
                case {"type": "content_block_start" | "content_block_delta"}:
                    piece = as_object(event.get("content_block") or event.get("delta"))
                    blocks[str(event.get("index"))].append(piece)
                case {"type": "message_delta"}:  # its counts are totals so far, not increments
                    counts = {key: value for key, value in as_object(event.get("usage")).items() if value}
                    usage = as_object(reply.get("usage")) | counts
                    reply = reply | as_object(event.get("delta")) | {"usage": usage}
                case {"type": "message_stop"}:
                    return reply | {"content": [_block(*pieces) for pieces in blocks.values()]}
                case {"type": "error"}:
                    return event
        return None

    def events(self, reply: Json) -> Iterator[Event]:
        ending = {key: reply.get(key) for key in ("stop_reason", "stop_sequence")}
        yield Event.named("message_start", message={**reply, **dict.fromkeys(ending), "content": []})
        for index, block in enumerate(objects_in(reply["content"])):
            texts = [key for key in _TEXT_FIELDS if key in block]
            empty = block | dict.fromkeys(texts, "")
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in texts]
            if "input" in block:
                empty["input"] = {}
                deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
            yield Event.named("content_block_start", index=index, content_block=empty)
            yield from (Event.named("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield Event.named("content_block_stop", index=index)
        yield Event.named("message_delta", delta=ending, usage=reply.get("usage"))
        yield Event.named("message_stop")


def _block(start: Json, *deltas: Json) -> Json:
    block = dict(start)
    for key in (*_TEXT_FIELDS, "partial_json"):
        if pieces := [piece[key] for piece in (start, *deltas) if isinstance(piece.get(key), str)]:
            block[key] = "".join(pieces)
    with suppress(ValueError):  # the output limit may have cut the JSON off
        block["input"] = read_json(block.pop("partial_json", "").encode())
    return block
