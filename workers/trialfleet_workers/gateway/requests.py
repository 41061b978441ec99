"""What a program may ask of a model: text and function calls, whose cost the request itself bounds."""

from typing import Any

from trialfleet_core.digests import Json

# Lists of what is allowed, because servers keep gaining parameters that cost more than their bytes.
_PASSED = (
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
_READ = ("max_completion_tokens", "max_tokens", "messages", "model", "n", "stream", "stream_options")
_DROPPED = ("metadata", "prompt_cache_key", "safety_identifier", "store", "user")
_MESSAGE = (
    "content",
    "name",
    "reasoning",
    "reasoning_content",
    "refusal",
    "role",
    "tool_call_id",
    "tool_calls",
)
_MESSAGE_DROPPED = ("annotations", "parsed")


class Refusal(Exception):
    """The program is answered with an error, and what it does then is its own doing."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "code": code}}


def chat_parameters(body: Json) -> Json:
    """The parameters to pass on, or a `Refusal`."""
    given = _given(body, (*_PASSED, *_READ), _DROPPED, "the parameter")
    if given.get("n", 1) != 1:
        raise _unsupported("n above 1; make several calls instead")
    if not isinstance(messages := given.get("messages"), list) or not messages:
        raise Refusal(400, "invalid_value", "messages must be a list that is not empty")
    tools = given.get("tools", [])
    if not isinstance(tools, list) or not all(_only(tool, "function") for tool in tools):
        raise _unsupported('tools of any type but "function"')
    parameters = {"messages": [*map(_message, messages)], **{k: v for k, v in given.items() if k in _PASSED}}
    limits = [given[name] for name in ("max_tokens", "max_completion_tokens") if name in given]
    if any(type(limit) is not int or limit < 1 for limit in limits):
        raise Refusal(400, "invalid_value", "a limit on tokens must be a whole number, at least 1")
    return parameters | ({"max_completion_tokens": min(limits)} if limits else {})


def _message(message: Any) -> Json:
    if not isinstance(message, dict):
        raise Refusal(400, "invalid_value", "each message must be an object")
    given = _given(message, _MESSAGE, _MESSAGE_DROPPED, "the message field")
    content = given.get("content", "")
    parts = isinstance(content, list) and all(_only(part, "text") for part in content)
    if not (parts or isinstance(content, str)):
        raise _unsupported("content other than text")
    return given


def _given(fields: Json, allowed: tuple[str, ...], dropped: tuple[str, ...], what: str) -> Json:
    given = {name: value for name, value in fields.items() if value is not None and name not in dropped}
    for name in given:
        if name not in allowed:
            raise _unsupported(f'{what} "{name:.60}"')
    return given


def _only(part: Any, kind: str) -> bool:
    return isinstance(part, dict) and part.get("type") == kind and set(part) == {"type", kind}


def _unsupported(what: str) -> Refusal:
    return Refusal(400, "unsupported_parameter", f"the gateway does not pass on {what}")
