"""Decides what a server's error means: retry the task, pause the run, or tell the program.

An error that reaches a program can become a recorded score, and a pause can always be resumed. So an error
is passed on only if it is recognised as an objection to that one request, and every unknown error pauses.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import get_args

from trialfleet_core.digests import Json
from trialfleet_core.errors import FaultKind
from trialfleet_workers.models.server_errors import ServerError
from trialfleet_workers.models.settings import OUTPUT_LIMITS, ModelSettings, Parameter, output_limit


@dataclass(frozen=True)
class _Symptom:
    """A kind of error, recognised by one of its codes or by a phrase in its message."""

    codes: str
    phrases: str

    def matches(self, error: ServerError) -> bool:
        return any(re.fullmatch(self.codes, code) for code in error.codes) or bool(
            re.search(self.phrases, error.message, re.IGNORECASE)
        )


_NO_CREDIT = _Symptom(
    r"insufficient_quota|budget_exceeded|credit_balance_exhausted|billing_\w+|\w*(spend|usage)_limit_\w+",
    r"api usage limit|spend(ing)? limit|budget (has been |limit )?exceeded|credit balance"
    r"|insufficient (balance|credit|funds)",
)
_RATE_LIMIT = _Symptom(r"rate_limit\w*|too_many_requests", r"rate.limit|(tokens|requests) per (min|day)")
_BAD_KEY = _Symptom(r"invalid_api_key|authentication_error", r"api.key")
_UNKNOWN_MODEL = _Symptom(
    r"model_not_found|model_decommissioned|deploymentnotfound",
    r"not a valid model|(invalid|unknown) model|model\b.{0,100} (not found|does not exist)",
)
_TOO_LONG = _Symptom(
    r"context_length_exceeded|exceed_context_size_error|string_too_long|request_too_large",
    r"context.(length|size|window|limit)|too long for the (model|context)|(prompt|input) (is )?too long"
    r"|maximum (prompt length|number of tokens)|input tokens exceed|reduce the length of the messages",
)
_MODERATED = _Symptom(
    r"moderation|content_filter|content_policy_violation|responsibleaipolicyviolation|invalid_prompt",
    r"(input|prompt|content) was (flagged|filtered)|content (management )?policy|contentpolicyviolation"
    r"|requires moderation",
)
_BAD_GENERATION = _Symptom(r"tool_use_failed|json_validate_failed", r"failed_generation")
_ABOUT_ACCOUNT = _Symptom(
    r"permission_error", r"\b(account|organi[sz]ation|subscription|billing|quota|credits?)\b"
)

_BAD_REQUEST = (400, 413, 422)
_UNAVAILABLE = (503, 529)
_CONTEXT_SIZE = re.compile(r"context (?:length|size|window|limit) (?:is |of |\()?(\d{1,10})", re.IGNORECASE)
_SCHEMA = re.compile(r"schema|(min|max)(items|length)", re.IGNORECASE)
_ORDINARY_WORDS = ("messages", "model", "stop", "tools", "input", "stream", "system", "text")
"""Names of parameters that also occur in ordinary sentences, where they do not refer to the parameter."""
_ALWAYS_OURS = ("model", "seed", "stream", "stream_options", *OUTPUT_LIMITS)
"""The gateway sets these in every request, whatever the program asked for."""


@dataclass(frozen=True)
class Diagnosis:
    kind: FaultKind
    advice: str = ""
    """It never quotes the server, whose message may quote a sealed prompt."""
    objection: bool = False
    """True if the server objected to this one request, and would answer others."""
    parameter: str = ""
    """The parameter that the server refused, if it named one."""


def diagnose(
    error: ServerError, wait_seconds: float, request: Json, settings: ModelSettings, chosen: Collection[str]
) -> Diagnosis:
    """`wait_seconds` is the server's `Retry-After`. `chosen` names the parameters that a program set."""
    if error.status == 402 and wait_seconds:
        return Diagnosis(FaultKind.THROTTLED)
    if error.status == 402 or _NO_CREDIT.matches(error):
        return Diagnosis(FaultKind.FATAL, "the account has no credit or quota left; add some, then resume")
    if error.status == 429 or _RATE_LIMIT.matches(error):
        too_large = "if this never passes, lower max_output_tokens or raise the account's rate limit"
        return Diagnosis(FaultKind.THROTTLED, too_large if error.status == 413 else "")
    if error.status < 300:
        advice = "it failed while writing" if error.began_reply else "that is not a chat completion"
        return Diagnosis(FaultKind.TRANSIENT, advice)
    if error.status >= 500 or error.status in (408, 409):
        return Diagnosis(FaultKind.TRANSIENT)
    if error.status in (400, 403, 422) and _MODERATED.matches(error):
        return Diagnosis(FaultKind.FATAL, "its content filter refused this prompt", objection=True)
    if error.status in (401, 403) or _BAD_KEY.matches(error):
        variable = settings.key_variable or "api_key_env"
        return Diagnosis(FaultKind.FATAL, f"check the key in {variable} on the workers")
    if error.status not in _BAD_REQUEST or error.parameter == "model" or _UNKNOWN_MODEL.matches(error):
        return Diagnosis(FaultKind.FATAL, "check model and base_url, which usually ends in /v1")
    if _ABOUT_ACCOUNT.matches(error):
        return Diagnosis(FaultKind.FATAL, "check the account with its provider")
    return _bad_request(error, request, settings, chosen)


def may_be_charged(error: ServerError) -> bool:
    """False if the server turned the request away before the model worked on it."""
    refused = 300 <= error.status < 500 or error.status in _UNAVAILABLE
    return error.began_reply or _BAD_GENERATION.matches(error) or not refused


def _bad_request(
    error: ServerError, request: Json, settings: ModelSettings, chosen: Collection[str]
) -> Diagnosis:
    if _BAD_GENERATION.matches(error):
        return Diagnosis(FaultKind.INVALID, "the model wrote an unusable reply", objection=True)
    if error.status == 413 or _TOO_LONG.matches(error):
        size = _CONTEXT_SIZE.search(error.message)
        limit = output_limit(request)
        if size and int(size[1]) <= limit == settings.max_output_tokens:
            return Diagnosis(FaultKind.FATAL, "no prompt fits beside max_output_tokens; lower that key")
        advice = "the prompt may be too long: lower context_tokens or max_output_tokens"
        return Diagnosis(FaultKind.FATAL, advice, objection=True)
    named = _named_parameters(error, request)
    if ours := [name for name in named if name not in chosen or name in _ALWAYS_OURS]:
        return Diagnosis(FaultKind.FATAL, _parameter_advice(ours[0], request), parameter=ours[0])
    return Diagnosis(FaultKind.FATAL, "check the account and the model's settings", objection=bool(named))


def _named_parameters(error: ServerError, request: Json) -> list[str]:
    """The request's parameters that the error points to or mentions."""
    if error.parameter in request:
        return [error.parameter]
    named = []
    for name in request:
        as_code = rf"""['"`]{name}['"`]|\b{name}(:|\[|\.\d)"""
        if re.search(as_code if name in _ORDINARY_WORDS else rf"\b{name}\b", error.message):
            named.append(name)
    if not named and _SCHEMA.search(error.message):
        return [name for name in ("response_format", "tools") if name in request]
    if not named and "max_tokens" in error.message:  # some servers rename the output limit in their errors
        return [name for name in request if name == "max_completion_tokens"]
    return named


def _parameter_advice(name: str, request: Json) -> str:
    if name in ("temperature", "reasoning_effort"):
        return f"the study sets {name} = {request[name]!r} for this model; change or remove that key"
    if name in ("stream", "stream_options"):
        return 'if it cannot stream with usage, set unsupported = ["stream"]'
    if name == "max_output_tokens" or (name == "max_tokens" and "seed" not in request):
        return "change max_output_tokens"
    if name == "max_tokens":
        return 'lower max_output_tokens, or take "max_completion_tokens" out of unsupported'
    if name not in get_args(Parameter):
        return "check the model's settings"
    leave_out = f'if it does not take that parameter, set unsupported = ["{name}"]'
    return f"lower max_output_tokens, or {leave_out}" if name == "max_completion_tokens" else leave_out
