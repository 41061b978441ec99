"""The gateway for one execution of a program: it checks, makes and records each model or tool call."""

import math
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from trialfleet_core.digests import Json, derive_seed, digest, encode
from trialfleet_core.errors import Fault, FaultKind, suggestion
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Budget
from trialfleet_workers.gateway.endpoints import ENDPOINTS, Endpoint, EventRelay
from trialfleet_workers.gateway.messages_requests import estimated_tokens
from trialfleet_workers.gateway.recording import RecordedCalls, ReplayContext, calls_of_earlier_attempt
from trialfleet_workers.gateway.requests import RefusedRequest
from trialfleet_workers.gateway.server import AddListener, Exchange, listening
from trialfleet_workers.gateway.settings import OVER_BUDGET, GatewaySettings
from trialfleet_workers.models.calls import CallLog
from trialfleet_workers.models.client import Transport
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.plugins.caps import CapTracker
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.sandboxes.interface import Port
from trialfleet_workers.sandboxes.workspace import socket_path

SOCKET_VARIABLE = "TRIALFLEET_GATEWAY"
MAX_RECORDED_REFUSALS = 1000
MAX_RECORDED_TOOL_BYTES = 64 * 2**20


@contextmanager
def serving(context: Context, seed: int, private: bool = False) -> Iterator["Gateway"]:
    """Serve the gateway that `context.data` describes. Run the program with its `attach` and `context`.

    A fault of a server or a tool stops the program, and is raised whatever the program printed.
    Leaving the block waits for model calls in progress, because a program that timed out waiting for a
    hung server must be retried, and only the end of the call shows whether the server had hung.
    """
    with (
        socket_path() as path,
        CallLog(context, private) as calls,
        CallLog(context, private, "gateway") as gateway_log,
    ):
        gateway = Gateway(context, seed, path, calls, gateway_log)
        try:
            with listening(path, gateway.answer, gateway.forward_stop) as gateway.add_listener:
                try:
                    yield gateway
                finally:
                    gateway.context.stop.set()
            if gateway.fault:
                raise gateway.fault
        except Fault as fault:
            # The next attempt receives only this attempt's log, so paid calls are carried over into it.
            for record in gateway.earlier.unused:
                calls.add(record)
            raise gateway.fault or fault from None


class Gateway:
    add_listener: AddListener

    def __init__(self, context: Context, seed: int, path: Path, calls: CallLog, gateway_log: CallLog) -> None:
        self.sockets = {SOCKET_VARIABLE: path}
        self.context = replace(context, stop=threading.Event())
        self.fault: Fault | None = None
        self.capped: str | None = None
        """The cap at which a call was last refused, in words."""
        self.on_call: Callable[[Json], None] = lambda record: None
        """Gets the record of each model call, before the program has the end of its reply."""
        self._resumed = RecordedCalls()
        self._abandon_at = math.inf
        self._key = f"trialfleet-{secrets.token_hex(16)}"
        self.earlier = calls_of_earlier_attempt(context)
        self._task_context, self._seed, self._calls, self._gateway_log = context, seed, calls, gateway_log
        self._settings = GatewaySettings.parse(context.data["gateway"]["settings"])
        self._caps = CapTracker(self._settings.caps)
        self._allowance = context.allowance or CapTracker(Budget())
        self._recording = context.recording if isinstance(context, ReplayContext) else RecordedCalls()
        self._repeats: Counter[str] = Counter()
        self._tool_calls = self._tool_bytes = self._refusals = 0
        self._lock = threading.Lock()

    @property
    def metrics(self) -> dict[str, float]:
        """The gateway's counts. They are final once `serving` has ended."""
        spent = self._caps.spent
        counts = {"tokens": spent.tokens, "model_calls": spent.model_calls, "tool_calls": self._tool_calls}
        return {**counts, "usd": float(spent.usd)}

    def attach(self, invocation: Invocation) -> Invocation:
        """The same invocation, with the gateway on a Unix socket and on a loopback port."""
        sockets = {**invocation.sockets, **self.sockets}
        return replace(invocation, sockets=sockets, port=Port(self._serve, self._variables))

    def _serve(self, listener: socket.socket, shared: bool) -> None:
        self.add_listener(listener, self._key if shared else None)

    def _variables(self, address: str) -> dict[str, str]:
        """Anthropic's clients add "/v1" to their address, and OpenAI's do not."""
        addresses = {"OPENAI_BASE_URL": f"{address}/v1", "ANTHROPIC_BASE_URL": address}
        return addresses | {"OPENAI_API_KEY": self._key, "ANTHROPIC_API_KEY": self._key}

    def resume(self, records: Iterable[Json]) -> None:
        """Take over the calls of a conversation's earlier attempts. They count towards the caps at once."""
        reused: list[Json] = [record | {"reused": True} for record in records]
        for record in reused:
            self.earlier.take(record["digest"])
            self._calls.add(record)
            self._caps.settle(Usage(), Usage.from_json(record["usage"]))
        self._resumed = RecordedCalls(one for one in reused if "reply" in one and not one["error"])

    def abandon(self, seconds: float) -> None:
        """Cancel the calls that are still in progress after so long. Each counts as its worst case."""
        self._abandon_at = time.monotonic() + seconds

    def _abandoned(self) -> bool:
        return time.monotonic() >= self._abandon_at

    def forward_stop(self) -> None:
        if self._task_context.stop.is_set():
            self.context.stop.set()

    def answer(self, method: str, path: str, body: Json, exchange: Exchange | None = None) -> tuple[int, Any]:
        try:
            self._require_open()
            return self._route(method, path, body, exchange or Exchange())
        except RefusedRequest:
            raise
        except Fault as fault:
            self._stop_with(fault)
        except Exception as error:  # a bug in the gateway must not become the program's score
            self._stop_with(Fault(f"the gateway raised {type(error).__name__}"))
        raise RefusedRequest(503, "interrupted", "the gateway has stopped; the program will be run again")

    def _route(self, method: str, path: str, body: Json, exchange: Exchange) -> tuple[int, Any]:
        models, tools = self._settings.models, self._settings.tools
        if method == "POST" and (endpoint := ENDPOINTS.get(path.strip("/"))):
            return self._model(endpoint, body, exchange)
        match method, path.strip("/").split("/"):
            case "POST", ["tools", name]:
                return self._tool(name, body)
            case "POST", ["messages", "count_tokens"]:
                return 200, {"input_tokens": estimated_tokens(body)}
            case "GET", ["models"]:
                return 200, {"object": "list", "data": [{"id": name, "object": "model"} for name in models]}
            case "GET", ["tools"]:
                return 200, {
                    "object": "list",
                    "data": [tool.definition(name) for name, tool in tools.items()],
                }
        paths = ", ".join(f"/v1/{known}" for known in (*ENDPOINTS, "models", "tools", "tools/NAME"))
        raise RefusedRequest(404, "not_found", f"the paths are {paths}")

    def _model(self, endpoint: Endpoint, body: Json, exchange: Exchange) -> tuple[int, Any]:
        name, models = str(body.get("model"))[:200], self._settings.models
        if name not in models:
            raise RefusedRequest(
                404, "model_not_found", f'[gateway] has no model "{name}"{suggestion(name, models)}'
            )
        model, parameters = models[name], endpoint.parameters(body)
        request = endpoint.api.request(model, parameters, self._seed_for("model", name, parameters))
        relay = EventRelay(endpoint.api, body, exchange.send_events)
        if record := self._recorded(request):
            self._caps.settle(Usage(), Usage.from_json(record.get("usage", {})))
        else:
            streams = relay.wanted and "stream" not in model.unsupported
            transport = endpoint.transport(body, exchange.headers, relay.send if streams else None)
            record = self._call_model(model, request, parameters.keys(), transport)
        relay.finish(record["status"], record["reply"])
        return record["status"], record["reply"]

    def _call_model(
        self, model: ModelSettings, request: Json, chosen: Collection[str], transport: Transport
    ) -> Json:
        if record := self._resumed.take(digest(encode(request))):
            return record
        max_usage = model.max_usage(request)
        if cap := self._caps.reserve(max_usage):
            return self._refuse_over_cap(request, cap)
        used = Usage()
        try:
            self._require_open()
            if record := self.earlier.take(digest(encode(request))):
                used = Usage.from_json(record["usage"])
                self._calls.add(record)
                self.on_call(record)
                return record
            if self._allowance.reserve(max_usage):
                self._refuse_over_budget()
            try:
                call = self._calls.call(model, request, chosen, replace(transport, abandoned=self._abandoned))
                used = call.usage
            finally:
                self._allowance.settle(max_usage, used)
            self.on_call(call.to_json())
            if call.status is None and self._abandoned():
                raise RefusedRequest(503, "interrupted", "the call was cancelled")
            if call.fault and not call.objection:
                self._stop_with(call.fault)
                self._require_open()
        finally:
            self._caps.settle(max_usage, used)
        return {"status": call.status, "reply": call.reply}

    def _tool(self, name: str, arguments: Json) -> tuple[int, Any]:
        tools = self._settings.tools
        if name not in tools:
            raise RefusedRequest(
                404, "tool_not_found", f'[gateway] has no tool "{name:.80}"{suggestion(name, tools)}'
            )
        request = {"tool": name, "arguments": arguments, "seed": self._seed_for("tool", name, arguments)}
        if record := self._recorded(request):
            with self._lock:
                self._tool_calls += record["status"] == 200
        else:
            record = self._run_tool(request)
        return record["status"], record["reply"]

    def _run_tool(self, request: Json) -> Json:
        name, size = request["tool"], len(encode(request))
        with self._lock:
            if self._tool_bytes + size > MAX_RECORDED_TOOL_BYTES:
                limit = f"{MAX_RECORDED_TOOL_BYTES >> 20} MB"
                raise RefusedRequest(
                    413, "too_large", f"the arguments of all tool calls are limited to {limit}"
                )
            if allowed := self._tool_calls < self._settings.tool_calls:
                self._tool_calls += 1
                self._tool_bytes += size
        if not allowed:
            return self._refuse_over_cap(request, "tool_calls")
        data = self._task_context.data["gateway"]["tools"][name]
        try:
            reply = self._settings.tools[name].use(request["arguments"], request["seed"], data, self.context)
        except Fault as fault:
            self._require_open()  # a tool that was stopped because its program ended is not a fault
            problem = "could not be run" if self._gateway_log.private else f"gave no result: {fault}"
            raise Fault(f'the tool "{name}" {problem}', fault.kind) from None
        record = {"tool": name, "digest": digest(encode(request)), "request": request, "status": 200}
        self._gateway_log.add(record := record | {"reply": reply})
        return record

    def _seed_for(self, *call: object) -> int:
        """The seed depends on the request and on how often it was made, not on the order of calls."""
        asked = digest(encode(call))
        with self._lock:
            self._repeats[asked] += 1
            return derive_seed(self._seed, "gateway", asked, self._repeats[asked])

    def _recorded(self, request: Json) -> Json | None:
        record = self._recording.take(digest(encode(request)))
        if record is None and isinstance(self._task_context, ReplayContext):
            raise Fault(self._recording.note_divergence(request), FaultKind.FATAL)
        return record

    def _refuse_over_cap(self, request: Json, cap: str) -> Json:
        """The refusal is recorded, because `replay` could not tell which parallel call reached the cap."""
        self.capped = f"the cap of {getattr(self._settings, cap)} in [gateway] {cap}"
        self.context.limits_reached.add(cap)
        message = f"this call could pass {self.capped}"
        refusal = RefusedRequest(402, "cap_reached", message)
        record = {"cap": cap, "digest": digest(encode(request)), "status": 402, "reply": refusal.body}
        with self._lock:
            self._refusals += 1
            self._task_context.observed["capped_calls"] = self._refusals
            if self._refusals <= MAX_RECORDED_REFUSALS:
                self._gateway_log.add(record)
        return record

    def _refuse_over_budget(self) -> NoReturn:
        """A program that has bought nothing is run again when there is room. Otherwise its work is kept."""
        if not self._allowance.spent.model_calls:
            raise Fault(OVER_BUDGET, FaultKind.BUDGET)
        self.capped = "the end of [budget]"
        self.context.limits_reached.add("budget")
        raise RefusedRequest(402, "cap_reached", f"this call could pass {self.capped}")

    def _require_open(self) -> None:
        if self.context.stop.is_set():
            raise RefusedRequest(503, "interrupted", "the gateway has closed")

    def _stop_with(self, fault: Fault) -> None:
        with self._lock:
            self.fault = self.fault or fault
        self.context.stop.set()
