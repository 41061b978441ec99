"""Validates requests to Anthropic's Messages API, by the rule in `requests.py`."""

import re
from typing import Any

from trialfleet_core.digests import Json, encode
from trialfleet_workers.gateway.requests import allowed_fields, objects, output_limit, unsupported
from trialfleet_workers.models.apis.interface import as_object

_FORWARDED = (
    "cache_control",
    "context_management",
    "messages",
    "output_config",
    "output_format",
    "stop_sequences",
    "system",
    "temperature",
    "thinking",
    "tool_choice",
    "tools",
    "top_k",
    "top_p",
)
_HANDLED_HERE = ("max_tokens", "model", "stream")
_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference")
_OWN_TOOL = re.compile(r"custom|(bash|text_editor|memory)_\d+")
_BYTES_PER_TOKEN = 3
"""Fewer than in prose, since agents mostly count code, and use the count to stay within their context."""


def messages_parameters(body: Json) -> Json:
    given = allowed_fields(body, (*_FORWARDED, *_HANDLED_HERE), ("metadata",), "the parameter")
    _check_content(given.get("system"))
    for message in objects(given.get("messages"), "messages"):
        _check_content(message.get("content"))
    for tool in objects(given.get("tools", []), "tools"):
        if not _OWN_TOOL.fullmatch(kind := str(tool.get("type") or "custom")):
            raise unsupported(f'a tool of type "{kind:.60}", which the server would run')
    for edit in objects(as_object(given.get("context_management")).get("edits", []), "edits"):
        if not str(edit.get("type")).startswith("clear_"):
            raise unsupported("context_management that does more than clear parts of the conversation")
    forwarded = {name: value for name, value in given.items() if name in _FORWARDED}
    return forwarded | output_limit(given, "max_tokens")


def estimated_tokens(body: Json) -> int:
    """The server is not asked: no cap would count that call, and `replay` could not answer it."""
    return len(encode(messages_parameters(body))) // _BYTES_PER_TOKEN


def _check_content(content: Any) -> None:
    if content is None or isinstance(content, str):
        return
    for block in objects(content, "content"):
        if block.get("type") not in _BLOCKS:
            raise unsupported("content other than text, thinking, tool calls and their results")
        _check_content(block.get("content"))
