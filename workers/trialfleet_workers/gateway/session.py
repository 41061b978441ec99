"""The gateway of one run of a program: it decides, makes and records each call."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialfleet_core.digests import Json, derive_seed, digest, encode
from trialfleet_core.errors import Fault, FaultKind, suggestion
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.gateway.allowance import Allowance
from trialfleet_workers.gateway.recording import Recording, Replaying, bought_earlier
from trialfleet_workers.gateway.requests import Refusal, chat_parameters
from trialfleet_workers.gateway.server import listening
from trialfleet_workers.gateway.settings import GatewaySettings
from trialfleet_workers.models.calls import CallLog
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.sandboxes.workspace import socket_path

SOCKET_VARIABLE = "TRIALFLEET_GATEWAY"
MAX_RECORDED_REFUSALS = 1000
MAX_RECORDED_TOOL_BYTES = 64 * 2**20


@contextmanager
def serving(context: Context, seed: int, private: bool = False) -> Iterator["Gateway"]:
    """Serve the gateway in `context.data`. Run the program with the result's `sockets` and `context`.

    A fault of a server or a tool stops the program, and is raised in place of whatever the block gave.
    Leaving the block waits for model calls in flight: only their end tells a hung server from a slow program.
    """
    with (
        socket_path() as path,
        CallLog(context, private) as calls,
        CallLog(context, private, "gateway") as others,
    ):
        gateway = Gateway(context, seed, path, calls, others)
        try:
            with listening(path, gateway.answer, gateway.follow_stop):
                try:
                    yield gateway
                finally:
                    gateway.context.stop.set()
            if gateway.fault:
                raise gateway.fault
        except Fault as fault:
            for record in gateway.earlier.unasked:  # the next attempt sees this one's records alone
                calls.add(record)
            raise gateway.fault or fault from None


class Gateway:
    def __init__(self, context: Context, seed: int, path: Path, calls: CallLog, others: CallLog) -> None:
        self.sockets = {SOCKET_VARIABLE: path}
        self.context = replace(context, stop=threading.Event())
        self.fault: Fault | None = None
        self.earlier = bought_earlier(context)
        self._task, self._seed, self._calls, self._others = context, seed, calls, others
        self._settings = GatewaySettings.parse(context.data["gateway"]["settings"])
        self._allowance = Allowance(self._settings.caps)
        self._recording = context.recording if isinstance(context, Replaying) else Recording()
        self._repeats: Counter[str] = Counter()
        self._tool_calls = self._tool_bytes = self._refusals = 0
        self._lock = threading.Lock()

    @property
    def metrics(self) -> dict[str, float]:
        """Final once `serving` has ended."""
        spent = self._allowance.spent
        counts = {"tokens": spent.tokens, "model_calls": spent.model_calls, "tool_calls": self._tool_calls}
        return {**counts, "usd": float(spent.usd)}

    def follow_stop(self) -> None:
        if self._task.stop.is_set():
            self.context.stop.set()

    def answer(self, method: str, path: str, body: Json) -> tuple[int, Any]:
        try:
            self._require_open()
            return self._route(method, path, body)
        except Refusal:
            raise
        except Fault as fault:
            self._fail(fault)
        except Exception as error:  # a defect here must not become the program's score
            self._fail(Fault(f"the gateway raised {type(error).__name__}"))
        raise Refusal(503, "interrupted", "the gateway cannot go on, and the program will be run again")

    def _route(self, method: str, path: str, body: Json) -> tuple[int, Any]:
        models, tools = self._settings.models, self._settings.tools
        match method, path.strip("/").split("/"):
            case "POST", ["chat", "completions"]:
                return self._chat(body)
            case "POST", ["tools", name]:
                return self._tool(name, body)
            case "GET", ["models"]:
                return 200, {"object": "list", "data": [{"id": name, "object": "model"} for name in models]}
            case "GET", ["tools"]:
                return 200, {"object": "list", "data": [tool.offer(name) for name, tool in tools.items()]}
        raise Refusal(
            404, "not_found", "there is /v1/chat/completions, /v1/models, /v1/tools, /v1/tools/NAME"
        )

    def _chat(self, body: Json) -> tuple[int, Any]:
        name, models = str(body.get("model"))[:200], self._settings.models
        if name not in models:
            raise Refusal(
                404, "model_not_found", f'[gateway] has no model "{name}"{suggestion(name, models)}'
            )
        parameters = chat_parameters(body)
        request = models[name].request(parameters, self._seed_for("model", name, parameters))
        if record := self._recorded(request):
            self._allowance.settle(Usage(), Usage.from_json(record.get("usage", {})))
        else:
            record = self._buy(models[name], request)
        return record["status"], record["reply"]

    def _buy(self, model: ModelSettings, request: Json) -> Json:
        most = model.most(request)
        if cap := self._allowance.hold(most):
            return self._refuse(request, cap)
        used = Usage()
        try:
            self._require_open()
            if record := self.earlier.take(digest(encode(request))):
                used = Usage.from_json(record["usage"])
                self._calls.add(record)
                return record
            call = self._calls.call(model, request)
            used = call.usage
            if call.fault and not call.rejected:
                # A server's nonsense is an outage to a program, not an invalid forecast by an arm.
                nonsense = call.fault.kind is FaultKind.INVALID
                self._fail(Fault(str(call.fault)) if nonsense else call.fault)
                self._require_open()
        finally:
            self._allowance.settle(most, used)
        return {"status": call.status, "reply": call.reply}

    def _tool(self, name: str, arguments: Json) -> tuple[int, Any]:
        tools = self._settings.tools
        if name not in tools:
            raise Refusal(
                404, "tool_not_found", f'[gateway] has no tool "{name:.80}"{suggestion(name, tools)}'
            )
        request = {"tool": name, "arguments": arguments, "seed": self._seed_for("tool", name, arguments)}
        if record := self._recorded(request):
            with self._lock:
                self._tool_calls += record["status"] == 200
        else:
            record = self._use(request)
        return record["status"], record["reply"]

    def _use(self, request: Json) -> Json:
        name, size = request["tool"], len(encode(request))
        with self._lock:
            if self._tool_bytes + size > MAX_RECORDED_TOOL_BYTES:
                limit = f"{MAX_RECORDED_TOOL_BYTES >> 20} MB"
                raise Refusal(413, "too_large", f"the arguments of all tool calls are limited to {limit}")
            if allowed := self._tool_calls < self._settings.tool_calls:
                self._tool_calls += 1
                self._tool_bytes += size
        if not allowed:
            return self._refuse(request, "tool_calls")
        data = self._task.data["gateway"]["tools"][name]
        try:
            reply = self._settings.tools[name].use(request["arguments"], request["seed"], data, self.context)
        except Fault as fault:
            self._require_open()  # a tool is stopped when its program ends, which is no fault
            words = "could not be run" if self._others.private else f"gave no result: {fault}"
            raise Fault(f'the tool "{name}" {words}', fault.kind) from None
        record = {"tool": name, "digest": digest(encode(request)), "request": request, "status": 200}
        self._others.add(record := record | {"reply": reply})
        return record

    def _seed_for(self, *call: object) -> int:
        """By what is asked and how often it was asked before, so the order of parallel calls is no matter."""
        asked = digest(encode(call))
        with self._lock:
            self._repeats[asked] += 1
            return derive_seed(self._seed, "gateway", asked, self._repeats[asked])

    def _recorded(self, request: Json) -> Json | None:
        record = self._recording.take(digest(encode(request)))
        if record is None and isinstance(self._task, Replaying):
            raise Fault(self._recording.diverge(request), FaultKind.FATAL)
        return record

    def _refuse(self, request: Json, cap: str) -> Json:
        """Recorded, since which of several parallel calls met the cap cannot be worked out again."""
        message = f"this call could pass the cap of {getattr(self._settings, cap)} in [gateway] {cap}"
        refusal = Refusal(402, "cap_reached", message)
        record = {"cap": cap, "digest": digest(encode(request)), "status": 402, "reply": refusal.body}
        with self._lock:
            self._refusals += 1
            self._task.observed["capped_calls"] = self._refusals
            if self._refusals <= MAX_RECORDED_REFUSALS:
                self._others.add(record)
        return record

    def _require_open(self) -> None:
        if self.context.stop.is_set():
            raise Refusal(503, "interrupted", "the gateway has closed")

    def _fail(self, fault: Fault) -> None:
        with self._lock:
            self.fault = self.fault or fault
        self.context.stop.set()
