"""Reads the error in a server's response. Each provider puts its codes and message in another place."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_workers.models.apis.chat import CHAT
from trialfleet_workers.models.apis.interface import Api, read_json
from trialfleet_workers.models.client import Response

MAX_RETRY_SECONDS = 86_400
MAX_MESSAGE_CHARACTERS = 600
_STATUS_OF_CODE = {"context_length_exceeded": 400, "invalid_prompt": 400}
"""Errors that arrive inside a stream, whose status is 200, and the status that they have otherwise."""


@dataclass(frozen=True)
class ServerError:
    status: int
    """The HTTP status. For an error inside a 200 response, it is the status that the error names, if any."""
    message: str
    """One printable line."""
    codes: frozenset[str]
    """The error's machine-readable names, such as "rate_limit_exceeded", in lower case."""
    parameter: str
    """The request's parameter that the error's `param` field points into, or else the empty string."""
    began_reply: bool
    """True if the model had started to write when it failed."""


def read_error(response: Response, api: Api = CHAT) -> ServerError | None:
    """Returns `None` if the response is a finished reply."""
    body = response.body if isinstance(response.body, dict) else {}
    if response.status < 300 and api.is_finished(body):
        return None
    choice = _object(choices) if isinstance(choices := body.get("choices"), list) else {}
    error = _error_object(choice if choice.get("error") else response.body)
    # OpenRouter says only "Provider returned error", and keeps the provider's own error in `metadata.raw`.
    metadata = _object(error.get("metadata"))
    cause = _error_object(_parsed(metadata.get("raw")))
    parts = (error, cause, metadata, _object(error.get("innererror")))
    codes = {
        str(part[key]).lower() for part in parts for key in ("code", "type", "error_type") if key in part
    }
    if "flagged_input" in metadata or "reasons" in metadata:
        codes.add("moderation")
    status = response.status
    if status < 300 and (code := str(error.get("code"))) in map(str, range(400, 600)):
        status = int(code)
    elif status < 300:
        status = next((named for code, named in _STATUS_OF_CODE.items() if code in codes), status)
    texts = (error.get("message") or response.body, cause.get("message") or metadata.get("raw"))
    parameter = str(error.get("param") or cause.get("param") or "").replace("[", ".").partition(".")[0]
    message = _one_line(": ".join(str(text) for text in texts if text))
    began_reply = bool(choice or body.get("output"))
    return ServerError(status, message, frozenset(codes), parameter, began_reply)


def retry_seconds(headers: Mapping[str, str]) -> float:
    """The wait that the server asks for, in seconds or as a date; 0 if it names none."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        value = headers.get(name, "")
        try:
            seconds = mktime_tz(date) - time.time() if (date := parsedate_tz(value)) else float(value) * unit
        except (ValueError, OverflowError):
            continue
        if math.isfinite(seconds):
            return min(max(seconds, 0), MAX_RETRY_SECONDS)
    return 0


def _object(value: Any) -> Json:
    """The value if it is an object, or the first item of a list: Gemini wraps its errors in one."""
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, dict) else {}


def _error_object(body: Any) -> Json:
    """Most servers nest the error's fields under "error". Some give only a text, and some do not nest."""
    error = _object(body).get("error")
    if isinstance(error, dict):
        return error
    return {"message": error} | _object(body)


def _parsed(value: Any) -> Any:
    with suppress(ValueError):
        return read_json(value.encode()) if isinstance(value, str) else value
    return value


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text[:MAX_MESSAGE_CHARACTERS]).split())
