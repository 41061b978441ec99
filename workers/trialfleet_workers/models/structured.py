"""Asking a model for one JSON object, and finding that object in what it wrote."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import to_json

from trialfleet_core.digests import Json, derive_seed
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.models.calls import CallLog, earlier_calls
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.plugins.context import Context

MAX_PARSE_FAILURES = 200

_THINKING = re.compile(r"\s*<(think|thinking|reasoning)>")
_OBJECT = re.compile(r'\{\s*"')
_LENGTH_LIMITS = ("minItems", "maxItems", "minLength", "maxLength")
"""Small local models need these schema keywords to end a list or a text. Claude and Azure refuse them."""

_refuse_length_limits: set[tuple[str | None, str]] = set()
"""The `base_url` and `model` of each server that has refused them, so that this process asks it only once."""


@dataclass(frozen=True)
class StructuredPrompt:
    """Instructions, input data and the JSON schema of the answer. The answer must have the key `name`."""

    name: str
    instructions: str
    data: Json
    schema: Json

    def request(self, settings: ModelSettings, seed: int = 0) -> Json:
        messages = [
            {"role": "system", "content": self.instructions},
            {"role": "user", "content": to_json(self.data).decode()},
        ]
        shape = {
            "type": "json_schema",
            "json_schema": {"name": self.name, "strict": True, "schema": self.schema},
        }
        return settings.request({"messages": messages, "response_format": shape}, seed)

    def max_usage(self, settings: ModelSettings) -> Usage:
        return settings.max_usage(self.request(settings))

    def ask(self, settings: ModelSettings, seed: int, context: Context) -> Json:
        """Make one recorded call. The seed changes after an invalid reply, so that a retry gets another."""
        prompt = simpler = replace(self, schema=_without_length_limits(self.schema))
        server = (settings.base_url, settings.model)
        if server not in _refuse_length_limits and not simpler._follows_refusal(context):
            prompt = self
        with CallLog(context) as log:
            call = log.call(settings, prompt.request(settings, derive_seed(seed, "call", context.attempt)))
        if call.parameter == "response_format" and prompt != simpler:
            # An attempt has reserved only one call, so the simpler schema is left to the next attempt.
            _refuse_length_limits.add(server)
            raise Fault(
                f'the model "{settings.model}" refused the schema; a retry leaves out its length limits'
            )
        if call.fault:
            raise call.fault
        return read_answer(call.reply["choices"][0], self.name)

    def _follows_refusal(self, context: Context) -> bool:
        """Whether the last attempt, perhaps on another worker, had its schema refused or sent this one."""
        return any(
            record.get("refused_parameter") == "response_format"
            or record["request"].get("response_format", {}).get("json_schema", {}).get("schema")
            == self.schema
            for record in earlier_calls(context)
        )


def _without_length_limits(schema: Json) -> Json:
    """A property that happens to have a keyword's name is kept, because its value is a schema."""
    return {
        key: _without_length_limits(value) if isinstance(value, dict) else value
        for key, value in schema.items()
        if isinstance(value, dict) or key not in _LENGTH_LIMITS
    }


def strict_object(**properties: Json) -> Json:
    """The schema of an object with exactly these properties, as strict structured output demands."""
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def invalid_reply(problem: str) -> Fault:
    return Fault(f"the model's reply {problem}", FaultKind.INVALID)


def read_answer(choice: Json, key: str) -> Json:
    """The last complete JSON object with `key` in a completion, ignoring thinking, prose and code fences."""
    message = choice["message"] if isinstance(choice.get("message"), dict) else {}
    text, cut = _text(message.get("content")), choice.get("finish_reason") == "length"
    still_thinking = False
    if opened := _THINKING.match(text):
        _, ended, after = text.partition(f"</{opened[1]}>")
        text, still_thinking = (after, False) if ended else (text, True)
    answer, rest = _last_object(text, key)
    # An object was only a draft if the start of another object, or more thinking, comes after it.
    draft = _OBJECT.search(rest) or "</think>" in rest or ((cut or still_thinking) and rest.strip("` \r\n"))
    if answer is not None and not draft and not (cut and still_thinking):
        return answer
    if cut:
        raise invalid_reply("was cut off; raise max_output_tokens")
    if message.get("refusal") or choice.get("finish_reason") == "content_filter":
        raise invalid_reply("is a refusal")
    raise invalid_reply(f'has no whole JSON object with "{key}"' if text.strip() else "is empty")


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _last_object(text: str, key: str) -> tuple[Json | None, str]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicate_keys)
    answer, end, position, failures = None, 0, 0, 0
    while failures < MAX_PARSE_FAILURES and (start := _OBJECT.search(text, position)):
        try:
            found, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position, failures = start.end(), failures + 1
            continue
        if key in found:
            answer, end = found, position
    return answer, text[end:]


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found
