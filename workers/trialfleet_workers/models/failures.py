"""Classifies a server's error responses: retry the task, pause the run, or tell the program."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import get_args

from trialfleet_core.digests import Json
from trialfleet_core.errors import FaultKind
from trialfleet_workers.models.client import Response
from trialfleet_workers.models.settings import ModelSettings, Parameter

MAX_RETRY_SECONDS = 86_400

# These come with status 429, like a rate limit, but waiting does not end them.
_EXHAUSTED = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
)
_BAD_REQUEST = (400, 413, 422)
# Some servers answer 400 about the account, or about a parameter that every request of ours has.
_EVERY_REQUEST = re.compile(r"api.key|credit|quota|\bseed\b|max_completion_tokens", re.IGNORECASE)


def diagnose(response: Response, settings: ModelSettings) -> tuple[FaultKind, str] | None:
    """The kind of fault and the advice that goes with it, or `None` for a completion."""
    status, error = response.status, _error(response)
    if status < 300:
        choices = response.body.get("choices") if isinstance(response.body, dict) else None
        if isinstance(choices, list) and choices and isinstance(choices[0], dict):
            broken = choices[0].get("finish_reason") == "error"
            return (FaultKind.TRANSIENT, "it failed while writing") if broken else None
        return (FaultKind.TRANSIENT, "") if error else (FaultKind.INVALID, "that is not a chat completion")
    if status == 402 or error.get("code") in _EXHAUSTED or error.get("type") in _EXHAUSTED:
        return FaultKind.FATAL, "the account has no credit or quota left"
    if status == 429:
        return FaultKind.THROTTLED, ""
    if status >= 500 or status in (408, 409):
        return FaultKind.TRANSIENT, ""
    if status in (401, 403):
        return FaultKind.FATAL, f"check the key in {settings.key_variable or 'api_key_env'} on the workers"
    if status in _BAD_REQUEST and not _about_model(error):
        return FaultKind.FATAL, _advice(error_message(response))
    return FaultKind.FATAL, "check model and base_url, which usually ends in /v1"


def blames_request(response: Response) -> bool:
    """Whether the server objects to what this request asks, and would answer another."""
    if response.status not in _BAD_REQUEST or _about_model(_error(response)):
        return False
    words = error_message(response)
    return "context" in words.lower() or not _EVERY_REQUEST.search(words)


def error_message(response: Response) -> str:
    """The server's error message, shortened to one printable line."""
    words = str(_error(response).get("message") or response.body or "")[:400]
    return " ".join("".join(c if c.isprintable() else " " for c in words).split())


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


def _error(response: Response) -> Json:
    error = response.body.get("error") if isinstance(response.body, dict) else None
    return error if isinstance(error, dict) else {"message": error} if error else {}


def _about_model(error: Json) -> bool:
    return error.get("code") == "model_not_found" or error.get("param") == "model"


def _advice(words: str) -> str:
    if "context" in words.lower():
        return "the prompt may be too long: lower context_tokens or max_output_tokens"
    for parameter in get_args(Parameter):
        if parameter in words and "'max_tokens'" not in words:
            return f'if it does not take that parameter, set unsupported = ["{parameter}"]'
    return "check the model's settings"
