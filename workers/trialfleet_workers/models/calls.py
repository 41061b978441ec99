"""Calling a model once, and accounting for the call whatever becomes of it."""

import threading
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic_core import to_json

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.models.client import Response, Silence, post
from trialfleet_workers.models.failures import blames_request, diagnose, retry_seconds, said
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.plugins.context import Context

MAX_REPORTED_TOKENS = 10**10


@dataclass(frozen=True)
class Call:
    """One request, and what came of it."""

    request: Json
    usage: Usage
    estimated: bool = False
    """The server did not say what the call used, so `usage` is its worst case."""
    status: int | None = None
    reply: Any = None
    fault: Fault | None = None
    rejected: bool = False
    """The fault is with this request alone."""

    @property
    def served(self) -> str | None:
        name = self.reply.get("model") if self.fault is None else None
        return name[:200] if isinstance(name, str) and name else None

    def to_json(self) -> Json:
        return {
            "model": self.request["model"],
            "served": self.served,
            "digest": digest(encode(self.request)),
            "request": self.request,
            "status": self.status,
            "reply": self.reply,
            "usage": self.usage.to_json(),
            "estimated": self.estimated,
            "error": self.fault and str(self.fault),
        }


class CallLog:
    """The calls of one attempt, from any thread. Leaving the block attaches them to the context.

    A private log keeps no prompt, no reply and none of a server's words, which may quote the prompt.
    """

    def __init__(self, context: Context, private: bool = False, name: str = "calls") -> None:
        self.context = context
        self.name = name
        self.private = private
        self._records: list[Json] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        if self._records:
            # An attempt may have several logs in turn. Each is a JSON list, so they join as bytes.
            earlier = self.context.attachments.get(self.name)
            records = encode(self._records)
            self.context.attachments[self.name] = earlier[:-1] + b"," + records[1:] if earlier else records

    def call(self, settings: ModelSettings, request: Json) -> Call:
        """Send `request`, made by `settings.request`, exactly once. A failure is the call's `fault`."""
        try:
            url, key = settings.credentials()
        except Fault as fault:
            return Call(request, Usage(), fault=fault)
        most = settings.most(request)
        self._spend(most)
        # Not `encode`, which sorts keys: a model writes a schema's properties in the order given.
        answer = post(url, key, to_json(request), settings.timeout, self.context.stop)
        if isinstance(answer, Silence):
            call = self._unanswered(answer, request, most)
        else:
            call = self._answered(answer, request, settings)
        self._spend(call.usage - most)
        self.add(call.to_json())
        return call

    def add(self, record: Json) -> None:
        if self.private:
            record = {name: value for name, value in record.items() if name not in ("request", "reply")}
        with self._lock:
            self._records.append(record)
            if served := record.get("served"):
                models = self.context.observed.setdefault("models", {})
                models[record["model"]] = sorted({*models.get(record["model"], ()), served})

    def _spend(self, amount: Usage) -> None:
        with self._lock:
            self.context.spent += amount

    def _unanswered(self, silence: Silence, request: Json, most: Usage) -> Call:
        fault = Fault(f'the server of the model "{request["model"]}" {silence.reason}')
        if self.context.stop.is_set():
            fault = Fault("the call was abandoned", FaultKind.STOPPED)
        return Call(request, most if silence.reached else Usage(), estimated=silence.reached, fault=fault)

    def _answered(self, response: Response, request: Json, settings: ModelSettings) -> Call:
        refused = Usage(model_calls=1) if 300 <= response.status < 500 else None
        known = _reported(response.body, settings) or refused
        call = Call(request, known or settings.most(request), not known, response.status, response.body)
        if (diagnosis := diagnose(response, settings)) is None:
            return call
        kind, advice = diagnosis
        words = "" if self.private else said(response)
        message = f'the server of the model "{settings.model}" answered {response.status}'
        message += (f" ({words})" if words else "") + (f"; {advice}" if advice else "")
        fault = Fault(message, kind, retry_seconds(response.headers))
        return replace(call, fault=fault, rejected=blames_request(response))


def _reported(reply: Any, settings: ModelSettings) -> Usage | None:
    """What the server says that a call used. A prompt of zero tokens means that it did not count."""
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not isinstance(usage, dict):
        return None
    prompt, completion, total = (
        count if type(count := usage.get(name)) is int and 0 <= count <= MAX_REPORTED_TOKENS else None
        for name in ("prompt_tokens", "completion_tokens", "total_tokens")
    )
    if not prompt or completion is None:
        return None
    # Some servers count reasoning in the total alone, and charge it as output.
    return settings.cost(prompt, max(completion, (total or 0) - prompt))
