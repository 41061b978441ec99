"""Validates requests to OpenAI's Responses API, by the rule in `requests.py`."""

from typing import Any

from trialfleet_core.digests import Json
from trialfleet_workers.gateway.requests import allowed_fields, objects, output_limit, unsupported

_FORWARDED = (
    "include",
    "input",
    "instructions",
    "max_tool_calls",
    "parallel_tool_calls",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
)
_HANDLED_HERE = ("max_output_tokens", "model", "prompt_cache_key", "stream")
_DROPPED = (
    "client_metadata",
    "metadata",
    "prompt_cache_retention",
    "safety_identifier",
    "stream_options",
    "user",
)
_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "apply_patch_call")
_ITEMS = ("message", "reasoning", "compaction", "additional_tools", "tool_search_call", "tool_search_output")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text", "refusal")
_OWN_TOOLS = ("function", "custom", "local_shell", "apply_patch", "namespace")


def responses_parameters(body: Json) -> Json:
    if body.get("previous_response_id") or body.get("conversation"):
        raise unsupported("a conversation that the server keeps; send all of it in input")
    given = allowed_fields(body, (*_FORWARDED, *_HANDLED_HERE), _DROPPED, "the parameter")
    if not isinstance(given.get("input"), str):
        for item in objects(given.get("input"), "input"):
            _check_item(item)
    if tools := objects(given.get("tools", []), "tools"):
        # Coding agents offer web search beside their own tools by default, and work without it.
        given["tools"] = [one for one in tools if not str(one.get("type")).startswith("web_search")] or tools
        _check_tools(given["tools"])
    forwarded = {name: value for name, value in given.items() if name in _FORWARDED}
    return forwarded | output_limit(given, "max_output_tokens")


def _check_item(item: Json) -> None:
    kind = str(item.get("type") or ("message" if "role" in item else "item_reference"))
    if kind not in _ITEMS and kind.removesuffix("_output") not in _CALLS:
        raise unsupported(f'an input of type "{kind:.60}"')
    _check_tools(item.get("tools") or [])
    for content in (item.get("content"), item.get("output")):
        parts = [] if isinstance(content, str) else objects(content or [], "content")
        if any(part.get("type") not in _TEXT_PARTS for part in parts):
            raise unsupported("content other than text")


def _check_tools(tools: Any) -> None:
    for tool in objects(tools, "tools"):
        kind = str(tool.get("type"))
        if kind not in _OWN_TOOLS and (kind, tool.get("execution")) != ("tool_search", "client"):
            raise unsupported(f'a tool of type "{kind:.60}", which the server would run')
        _check_tools(tool.get("tools") or [])
