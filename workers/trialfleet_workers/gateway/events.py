"""A finished completion as a stream."""

from typing import Any

from trialfleet_core.digests import Json, encode


def as_events(reply: Json, options: Any) -> bytes:
    """A finished completion as server-sent events.

    The model's server is never asked to stream, because a stream that is interrupted reports no usage.
    """
    choice = dict(reply["choices"][0])
    delta = dict(message) if isinstance(message := choice.pop("message", None), dict) else {}
    if isinstance(calls := delta.get("tool_calls"), list):
        delta["tool_calls"] = [
            {**call, "index": at} for at, call in enumerate(calls) if isinstance(call, dict)
        ]
    chunk = {**reply, "object": "chat.completion.chunk", "usage": None}
    chunks = [{**chunk, "choices": [{**choice, "delta": delta}]}]
    if isinstance(options, dict) and options.get("include_usage"):
        chunks.append({**chunk, "choices": [], "usage": reply.get("usage")})
    return b"".join(b"data: %s\n\n" % event for event in (*map(encode, chunks), b"[DONE]"))
