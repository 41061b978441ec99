"""The built-in agent. A turn is one call to the model, and the tools that its reply asks for."""

import errno
import json
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, wait
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.protocol.cases import clipped
from trialfleet_workers.models.apis.interface import read_json
from trialfleet_workers.proposers.agents.conversation import POLL_SECONDS, Conversation, ToolCall
from trialfleet_workers.proposers.agents.own_tools import MAX_RESULT_CHARACTERS, Tool, ToolError
from trialfleet_workers.proposers.agents.turns import Agent

Chat = Callable[[Json], tuple[int, Any]]
"""Takes a request's messages and tools, and returns the status and the body of the reply."""

_SENT_BACK = ("content", "reasoning", "reasoning_content", "reasoning_details", "tool_calls")
_BYTES_PER_TOKEN = 3
_DROPPED = "[This output was dropped to make room. Use the tool again if you need it.]"
_CUT_OFF = "Your reply was cut off at the limit on its length. Go on in smaller steps."


class ToolLoop(Agent):
    """Its whole state is the list of messages, which is in every checkpoint."""

    resumes_within_turn = True

    def __init__(
        self,
        conversation: Conversation,
        chat: Chat,
        tools: Mapping[str, Tool],
        threads: Executor,
        prompt_tokens: int,
    ) -> None:
        self._conversation, self._chat, self._tools, self._threads = conversation, chat, tools, threads
        self._prompt_bytes = prompt_tokens * _BYTES_PER_TOKEN
        self._messages: list[Json] = conversation.progress.agent.setdefault("messages", [])

    def load(self, conversation: str) -> bool:
        return True

    def begin(self) -> str:
        return self._conversation.progress.token

    def turn(self, prompt: str) -> bool:
        state = self._conversation.progress.agent
        if prompt:
            self._messages.append({"role": "user", "content": prompt})
            self._conversation.save()
        if state.get("answered_turn") != self._conversation.progress.turns:
            if not self._ask_model():
                return False
            state["answered_turn"] = self._conversation.progress.turns
            self._conversation.save()
        last = next(at for at in reversed(range(len(self._messages))) if self._is_reply(at))
        calls = self._messages[last].get("tool_calls", ())
        for call in calls[len(self._messages) - last - 1 :]:
            self._use(call)
        return not calls and last == len(self._messages) - 1

    def _is_reply(self, position: int) -> bool:
        return bool(self._messages[position]["role"] == "assistant")

    def _ask_model(self) -> bool:
        """Add the model's reply to the messages. Return false if there is none."""
        conversation, began = self._conversation, time.time()
        self._make_room()
        definitions = [
            {
                "type": "function",
                "function": {"name": n, "description": t.description, "parameters": t.schema},
            }
            for n, t in self._tools.items()
        ]
        call = self._threads.submit(self._chat, {"messages": self._messages[:], "tools": definitions})
        while not wait([call], POLL_SECONDS).done:
            if conversation.interrupt.is_set():
                return False
        status, reply = call.result()
        conversation.raise_fault()
        try:
            if status != 200:
                conversation.stop(f"the model's error {status}: {reply['error']['message']}")
                return False
            choice = reply["choices"][0]
            message = _sent_back(choice["message"])
        except (KeyError, IndexError, TypeError, AttributeError):
            conversation.stop(f"a reply of the model's server, with status {status}, that has no message")
            return False
        self._messages.append(message)
        if text := message["content"].rpartition("</think>")[2].strip():
            conversation.progress.last_message = conversation.mask.text(text)
            conversation.said(text, began)
        if choice.get("finish_reason") == "length" and "tool_calls" not in message:
            self._messages.append({"role": "user", "content": _CUT_OFF})
        return True

    def _make_room(self) -> None:
        """Drop the oldest outputs, and many at once, so that the server's cache of the prompt lasts."""
        if (size := len(json.dumps(self._messages))) <= self._prompt_bytes:
            return
        for position, message in enumerate(self._messages[:-1]):
            is_long_output = message["role"] == "tool" and len(message["content"]) > len(_DROPPED)
            if is_long_output and size > self._prompt_bytes // 2:
                size -= len(json.dumps(message["content"])) - len(_DROPPED)
                self._messages[position] = message | {"content": _DROPPED}

    def _use(self, requested: Json) -> None:
        conversation, name = self._conversation, requested["function"]["name"]
        call = ToolCall(name if name in self._tools else "unknown", name, requested["function"]["arguments"])
        answer = {"role": "tool", "tool_call_id": requested["id"]}
        conversation.raise_fault()
        if conversation.interrupt.is_set():
            self._messages.append(answer | {"content": "Not run, because the turn was interrupted."})
            return
        conversation.call_began(call)
        try:
            result, failed = self._run(call), False
        except ToolError as error:
            result, failed = f"Error: {error}", True
        conversation.raise_fault()
        result = clipped(conversation.mask.text(result), MAX_RESULT_CHARACTERS)
        self._messages.append(answer | {"content": result or "(empty)"})
        conversation.call_ended(call, result, failed)

    def _run(self, call: ToolCall) -> str:
        if (tool := self._tools.get(call.title)) is None:
            raise ToolError(f"there is no such tool; there are {', '.join(self._tools)}")
        try:
            arguments = read_json(call.arguments.encode())
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise ToolError("the arguments are not a JSON object; if they were cut off, take smaller steps")
        try:
            return tool.use(arguments)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):  # these are the worker's trouble
                raise
            raise ToolError(error.strerror) from None


def _sent_back(reply: Json) -> Json:
    """The model's message as later requests repeat it. Servers differ in which fields they leave out."""
    message = {"role": "assistant", "content": ""} | {k: reply[k] for k in _SENT_BACK if reply.get(k)}
    if not isinstance(message["content"], str):
        message["content"] = "".join(part.get("text", "") for part in message["content"])
    calls = []
    for number, call in enumerate(reply.get("tool_calls") or ()):
        arguments = call["function"].get("arguments") or "{}"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        function = {"name": str(call["function"]["name"]), "arguments": text}
        calls.append(
            call | {"id": call.get("id") or f"call_{number}", "type": "function", "function": function}
        )
    return message | ({"tool_calls": calls} if calls else {})
