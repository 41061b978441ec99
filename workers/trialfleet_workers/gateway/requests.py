"""Validates requests to models. Only text and the program's own tools pass: their size bounds their cost.

The checks list what is allowed, because servers keep adding parameters with costs of their own.
"""

from typing import Any

from trialfleet_core.digests import Json

_FORWARDED = (
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "parallel_tool_calls",
    "presence_penalty",
    "reasoning_effort",
    "response_format",
    "seed",
    "stop",
    "temperature",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "verbosity",
)
_HANDLED_HERE = ("max_completion_tokens", "max_tokens", "messages", "model", "n", "stream", "stream_options")
_DROPPED = ("metadata", "prompt_cache_key", "safety_identifier", "store", "user")
_MESSAGE_FORWARDED = (
    "content",
    "name",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "refusal",
    "role",
    "tool_call_id",
    "tool_calls",
)
_MESSAGE_DROPPED = ("annotations", "parsed")


class RefusedRequest(Exception):
    """The gateway answers the program with this error. How the program handles it decides its outcome."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "type": "error",
            "error": {"message": message, "type": "invalid_request_error", "code": code},
        }


def chat_parameters(body: Json) -> Json:
    """The parameters to forward to the server. Raises `RefusedRequest` if any is not allowed."""
    given = allowed_fields(body, (*_FORWARDED, *_HANDLED_HERE), _DROPPED, "the parameter")
    if given.get("n", 1) != 1:
        raise unsupported("n above 1; make several calls instead")
    if not isinstance(messages := given.get("messages"), list) or not messages:
        raise RefusedRequest(400, "invalid_value", "messages must be a list that is not empty")
    tools = given.get("tools", [])
    if not isinstance(tools, list) or not all(_is_plain(tool, "function") for tool in tools):
        raise unsupported('tools of any type but "function"')
    parameters = {
        "messages": [*map(_message, messages)],
        **{k: v for k, v in given.items() if k in _FORWARDED},
    }
    return parameters | output_limit(given, "max_completion_tokens", "max_tokens")


def output_limit(given: Json, *names: str) -> Json:
    """The lowest limit that is given under any of the names, under the first of them."""
    limits = [given[name] for name in names if name in given]
    if any(type(limit) is not int or limit < 1 for limit in limits):
        raise RefusedRequest(400, "invalid_value", "a limit on tokens must be a whole number, at least 1")
    return {names[0]: min(limits)} if limits else {}


def objects(value: Any, name: str) -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RefusedRequest(400, "invalid_value", f"{name} must be a list of objects")
    return value


def _message(message: Any) -> Json:
    if not isinstance(message, dict):
        raise RefusedRequest(400, "invalid_value", "each message must be an object")
    given = allowed_fields(message, _MESSAGE_FORWARDED, _MESSAGE_DROPPED, "the message field")
    content = given.get("content", "")
    parts = isinstance(content, list) and all(_is_plain(part, "text") for part in content)
    if not (parts or isinstance(content, str)):
        raise unsupported("content other than text")
    return given


def allowed_fields(fields: Json, allowed: tuple[str, ...], dropped: tuple[str, ...], what: str) -> Json:
    given = {name: value for name, value in fields.items() if value is not None and name not in dropped}
    for name in given:
        if name not in allowed:
            raise unsupported(f'{what} "{name:.60}"')
    return given


def _is_plain(part: Any, kind: str) -> bool:
    return isinstance(part, dict) and part.get("type") == kind and set(part) == {"type", kind}


def unsupported(what: str) -> RefusedRequest:
    return RefusedRequest(400, "unsupported_parameter", f"the gateway does not pass on {what}")
