"""The client's side of the Agent Client Protocol: what an agent tells and asks during its turns."""

import asyncio
import json
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import islice
from typing import Any

from acp import RequestError, schema
from pydantic import ValidationError

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault
from trialfleet_workers.proposers.agents.conversation import Conversation, ToolCall

_MAX_MESSAGE_CHARACTERS = 200_000
_MAX_FIELDS = 10
_MAX_OPEN_COMPARED = 1000
_PAUSE_SECONDS = 1
"""After this long, the part of a message that has come is shown without waiting for the rest."""

_ToolUpdate = schema.ToolCallStart | schema.ToolCallProgress | schema.ToolCallUpdate


@dataclass
class _Message:
    event: str
    text: str = ""
    shown: int = 0
    """How many characters have been recorded."""
    since: float = field(default_factory=time.time)


@dataclass
class _OpenCall:
    call: ToolCall
    result: str = ""
    shown: str | None = None
    """The arguments that have been recorded. An agent may announce a call before it has them all."""


class Client:
    def __init__(self, conversation: Conversation) -> None:
        self.in_turn = False
        """Updates outside a turn are ignored: an agent that loads a conversation repeats all of it."""
        self._conversation = conversation
        self._message: _Message | None = None
        self._calls: dict[str, _OpenCall] = {}
        self._lock = threading.RLock()

    async def handle(self, method: str, parameters: Any, is_notification: bool) -> Json | None:
        if is_notification:
            if method == "session/update":
                with suppress(ValidationError), self._lock:  # such as an update of a later version
                    self._update(schema.SessionNotification.model_validate(parameters).update)
            return None
        answer = {"session/request_permission": self._permission, "elicitation/create": self._form}
        if method not in answer:
            raise RequestError.method_not_found(method)
        self.end_message()
        try:
            return await asyncio.to_thread(answer[method], parameters)
        except Fault:  # the conversation has it too, and ends
            raise RequestError.request_cancelled() from None

    def _update(self, update: object) -> None:
        match update:
            case schema.UsageUpdate(cost=schema.Cost(amount=amount, currency=currency)):
                progress = self._conversation.progress
                if math.isfinite(amount) and 0 <= amount < 1e12 and currency.isalpha() and len(currency) < 9:
                    progress.costs[str(progress.id)] = currency.upper(), f"{Decimal(f'{amount:.9f}'):f}"
            case _ if not self.in_turn:
                pass
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self._add_text("message", text)
            case schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)):
                self._add_text("thought", text)
            case schema.ToolCallStart() | schema.ToolCallProgress():
                self.end_message()
                self._tool_update(update)

    def _add_text(self, event: str, text: str) -> None:
        if self._message and (
            self._message.event != event or len(self._message.text) > _MAX_MESSAGE_CHARACTERS
        ):
            self.end_message()
        self._message = self._message or _Message(event)
        self._message.text += text

    def show_progress(self) -> None:
        """Record what has been waiting for its end, or for its arguments, for a while."""
        with self._lock:
            if self._message and time.time() - self._message.since > _PAUSE_SECONDS:
                self._show(self._message)
            for one in self._calls.values():
                if time.time() - one.call.began > _PAUSE_SECONDS:
                    self._show_call(one)

    def end_message(self) -> None:
        with self._lock:
            if message := self._message:
                self._show(message)
                if message.event == "message" and message.text.strip():
                    self._conversation.progress.last_message = self._conversation.mask.text(message.text)
            self._message = None

    def _show(self, message: _Message) -> None:
        """The whole is masked, since a secret may have come in several pieces."""
        text = self._conversation.mask.text(message.text)
        self._conversation.said(text[message.shown :], message.since, message.event)
        message.shown, message.since = len(text), time.time()

    def _tool_update(self, update: schema.ToolCallStart | schema.ToolCallProgress) -> None:
        one = self._merged(update)
        if update.status in ("completed", "failed"):
            self._end_call(update.tool_call_id, update.status == "failed")
            return
        if update.status == "in_progress":
            self._show_call(one)
        if isinstance(update, schema.ToolCallStart):
            recent = (other.call for other in islice(reversed(self._calls.values()), _MAX_OPEN_COMPARED))
            count = sum(
                (call.title, call.arguments) == (one.call.title, one.call.arguments) for call in recent
            )
            self._conversation.calls_left_open(one.call, count)

    def _merged(self, update: _ToolUpdate) -> _OpenCall:
        """An update has only the fields that changed."""
        one = self._calls.setdefault(update.tool_call_id, _OpenCall(ToolCall("other", "tool", "")))
        given = {
            "name": update.name or update.kind,
            "title": update.title if one.shown is None else None,
            "arguments": _as_text(update.raw_input) or " ".join(at.path for at in update.locations or ()),
        }
        one.call = replace(one.call, **{name: value for name, value in given.items() if value})  # type: ignore[arg-type]
        one.result = (
            "\n".join(map(_content, update.content or ())) or _as_text(update.raw_output) or one.result
        )
        # Codex sends a command's output in pieces, in an extension of the protocol.
        for piece in map((update.field_meta or {}).get, ("terminal_output", "terminal_output_delta")):
            if isinstance(piece, dict):
                one.result = (one.result + str(piece.get("data", "")))[-_MAX_MESSAGE_CHARACTERS:]
        return one

    def _show_call(self, one: _OpenCall) -> None:
        if one.shown != one.call.arguments:
            one.shown = one.call.arguments
            self._conversation.call_began(one.call)

    def _end_call(self, name: str, failed: bool) -> None:
        self._show_call(one := self._calls.pop(name))
        self._conversation.call_ended(one.call, one.result, failed)

    def end_turn(self) -> None:
        with self._lock:
            self.in_turn = False
            self.end_message()
            for one in self._calls.values():
                self._show_call(one)
            self._calls.clear()

    def _permission(self, parameters: Any) -> Json:
        request = schema.RequestPermissionRequest.model_validate(parameters)
        with self._lock:
            is_known = request.tool_call.tool_call_id in self._calls
            call = self._merged(request.tool_call).call
            if not is_known:
                del self._calls[request.tool_call.tool_call_id]
        allowed = self._conversation.permits(
            f"{request.tool_call.title or call.title} {call.arguments}".strip()
        )
        # "always" would keep later requests from the study and the user, so it is the last resort.
        kinds = ("allow_once", "allow_always") if allowed else ("reject_once", "reject_always")
        options = [option for kind in kinds for option in request.options if option.kind == kind]
        if not options or self._conversation.interrupt.is_set():
            return {"outcome": {"outcome": "cancelled"}}
        return {"outcome": {"outcome": "selected", "optionId": options[0].option_id}}

    def _form(self, parameters: Any) -> Json:
        """Each field of the form is one question."""
        request = schema.CreateFormSessionElicitationRequest.model_validate(parameters)
        fields = request.requested_schema.model_dump(by_alias=True, exclude_none=True).get("properties", {})
        if len(fields) > _MAX_FIELDS:
            return {"action": "decline"}
        content: Json = {}
        for name, wanted in (fields or {"": {"type": "boolean"}}).items():
            label = wanted.get("description") or wanted.get("title") or (name if len(fields) > 1 else "")
            choices = _choices(wanted)
            answer = self._conversation.ask(f"{request.message} {label}".strip(), list(choices))
            if answer is None or (value := choices.get(answer, _typed(answer, wanted))) is None:
                return {"action": "decline"}
            content[name] = [value] if wanted.get("type") == "array" else value
        if not fields:
            return {"action": "accept" if content[""] else "decline"}
        return {"action": "accept", "content": content}


def _choices(wanted: Json) -> Json:
    """The values that a field may have, by the name that the user gives."""
    if wanted.get("type") == "boolean":
        return {"yes": True, "no": False}
    listed = wanted.get("items", wanted)
    titled = listed.get("oneOf") or listed.get("anyOf") or ()
    return {str(value): value for value in listed.get("enum") or (one["const"] for one in titled)}


def _typed(answer: str, wanted: Json) -> object:
    try:
        return {"integer": int, "number": float}.get(str(wanted.get("type")), str)(answer)
    except ValueError:
        return None


def _content(part: object) -> str:
    match part:
        case schema.ContentToolCallContent(content=schema.TextContentBlock(text=text)):
            return text
        case schema.FileEditToolCallContent(path=path, new_text=text):
            return f"{path}:\n{text}"
    return ""


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) if value else ""
