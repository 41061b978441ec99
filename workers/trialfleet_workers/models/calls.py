"""Calls a model once, and records the call and its cost whether or not it succeeds."""

import json
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.models.apis.chat import CHAT
from trialfleet_workers.models.apis.interface import as_object
from trialfleet_workers.models.client import NoResponse, Response, Transport, load_client, post
from trialfleet_workers.models.failures import diagnose, may_be_charged
from trialfleet_workers.models.server_errors import read_error, retry_seconds
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.models.truncation import token_lower_bound, was_truncated
from trialfleet_workers.plugins.context import Context

OUTAGE_WAIT_SECONDS = 20
"""The coordinator tries a task five times, so three such waits outlast an outage of a minute."""
_WHOLE_COMPLETION = Transport(CHAT)


@dataclass(frozen=True)
class ModelCall:
    """One request to a model, with its reply or its fault."""

    request: Json
    usage: Usage
    estimated: bool = False
    """True if the server reported no usage, so that `usage` is the most that the call can have used."""
    status: int | None = None
    reply: Any = None
    fault: Fault | None = None
    objection: bool = False
    """True if the server objected to this one request, and would answer others."""
    parameter: str = ""
    """The parameter that the server refused, if it named one."""
    seconds: float = 0
    """From sending the request to the end of the reply."""

    @property
    def served(self) -> str | None:
        """The name of the model that answered, as the server gave it."""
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
            "seconds": round(self.seconds, 3),
            "error": self.fault and str(self.fault),
            **({"outage": True} if self.fault and self.fault.kind is FaultKind.TRANSIENT else {}),
            **({"refused_parameter": self.parameter} if self.parameter else {}),
        }


class CallLog:
    """Records the calls of one attempt, from any thread. Leaving the block attaches them to the context.

    A private log keeps no prompts and no replies. It also drops error messages, which may quote a prompt.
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
            # An attempt may use several logs in turn. Each is a JSON list, so their bytes can be joined.
            earlier = self.context.attachments.get(self.name)
            records = encode(self._records)
            self.context.attachments[self.name] = earlier[:-1] + b"," + records[1:] if earlier else records

    def call(
        self,
        settings: ModelSettings,
        request: Json,
        chosen: Collection[str] = (),
        transport: Transport = _WHOLE_COMPLETION,
    ) -> ModelCall:
        """Send `request`, made by `settings.request`, exactly once. A failure is returned in `fault`.

        `chosen` names the parameters that a program set. The others come from the study.
        """
        try:
            url, key = settings.credentials()
        except Fault as fault:
            return ModelCall(request, Usage(), fault=fault)
        max_usage = settings.max_usage(request)
        self._spend(reserved := max_usage.as_estimate())
        load_client()
        started = time.monotonic()
        answer = post(url, key, request, transport, settings.timeout, self.context.stop)
        seconds = time.monotonic() - started
        if isinstance(answer, NoResponse):
            call = self._unanswered(answer, request, max_usage, transport.abandoned())
        else:
            call = self._answered(answer, request, settings, chosen, transport)
        call = replace(call, seconds=seconds)
        self._spend((call.usage.as_estimate() if call.estimated else call.usage) - reserved)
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
        self.context.on_spend(amount)

    def _unanswered(self, failure: NoResponse, request: Json, max_usage: Usage, abandoned: bool) -> ModelCall:
        message = f'the server of the model "{request["model"]}" {failure.reason}'
        fault = Fault(message, retry_seconds=self._outage_wait())
        if abandoned or self.context.stop.is_set():
            fault = Fault("the model call was cancelled", FaultKind.STOPPED)
        usage = max_usage if failure.may_have_arrived else Usage()
        return ModelCall(request, usage, estimated=failure.may_have_arrived, fault=fault)

    def _answered(
        self,
        response: Response,
        request: Json,
        settings: ModelSettings,
        chosen: Collection[str],
        transport: Transport,
    ) -> ModelCall:
        tokens = transport.api.tokens(as_object(as_object(response.body).get("usage")))
        error, reported = read_error(response, transport.api), tokens and settings.usage(tokens)
        known = reported or (Usage(model_calls=1) if error and not may_be_charged(error) else None)
        usage = known or settings.max_usage(request)
        call = ModelCall(request, usage, not known, response.status, response.body)
        if error is None:
            if reported and was_truncated(request, reported.input_tokens):
                return replace(call, fault=_truncation_fault(call, by_program=bool(chosen)))
            return call
        wait_seconds = retry_seconds(response.headers)
        diagnosis = diagnose(error, wait_seconds, transport.body(request), settings, chosen)
        if diagnosis.kind is FaultKind.TRANSIENT:
            wait_seconds = max(wait_seconds, self._outage_wait())
        message = f'the server of the model "{settings.model}" answered {error.status}'
        message += f" ({error.message})" if error.message and not self.private else ""
        message += f"; {diagnosis.advice}" if diagnosis.advice else ""
        fault = Fault(message, diagnosis.kind, wait_seconds)
        return replace(
            call,
            status=error.status,
            fault=fault,
            objection=diagnosis.objection,
            parameter=diagnosis.parameter,
        )

    def _outage_wait(self) -> float:
        """One failure is retried promptly. A second in a row shows an outage, which needs time to pass."""
        return OUTAGE_WAIT_SECONDS if any(r.get("outage") for r in earlier_calls(self.context)) else 0


def earlier_calls(context: Context) -> list[Json]:
    """The records of the calls that the last failed attempt at the same task made."""
    records: list[Json] = json.loads(context.blob(context.earlier)) if context.earlier else []
    return records


def _truncation_fault(call: ModelCall, by_program: bool) -> Fault:
    return Fault(
        f'the server of the model "{call.request["model"]}" cut the prompt: it read '
        f"{call.usage.input_tokens:,} tokens of at least {token_lower_bound(call.request):,}; raise the "
        "server's context length (for Ollama, OLLAMA_CONTEXT_LENGTH or the model's num_ctx)"
        + ("" if by_program else ", or lower context_tokens to that length"),
        FaultKind.FATAL,
    )
