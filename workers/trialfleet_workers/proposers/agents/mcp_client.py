"""Using the study's MCP servers from the built-in tool loop."""

import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from acp import RequestError

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.programs.results import ProgramResult
from trialfleet_workers.proposers.agents.conversation import POLL_SECONDS, Conversation
from trialfleet_workers.proposers.agents.json_rpc import Peer, connected
from trialfleet_workers.proposers.agents.mcp_server import MCP_VERSION
from trialfleet_workers.proposers.agents.own_tools import Tool, ToolError

MAX_TOOLS = 100


@contextmanager
def tools_of_server(
    name: str,
    run: Callable[[Invocation], ProgramResult],
    invocation: Invocation,
    conversation: Conversation,
    timeout: float,
) -> Iterator[dict[str, Tool]]:
    """Run the server until the block ends. Its tools are named SERVER_TOOL."""
    with connected(run, invocation, _handle) as peer:
        server = _Server(peer, conversation, timeout)
        try:
            tools = server.tools(name)
        except (ToolError, KeyError, TypeError, AttributeError) as error:
            conversation.raise_fault()
            why = str(error).partition("\n")[0] if isinstance(error, ToolError) else "its answer is not valid"
            raise Fault(f"[proposer.mcp.{name}] did not list its tools: {why}", FaultKind.FATAL) from None
        yield tools


async def _handle(method: str, parameters: Any, is_notification: bool) -> Json:
    if is_notification or method == "ping":
        return {}
    raise RequestError.method_not_found(method)


class _Server:
    def __init__(self, peer: Peer, conversation: Conversation, timeout: float) -> None:
        self._peer, self._conversation, self._timeout = peer, conversation, timeout

    def tools(self, prefix: str) -> dict[str, Tool]:
        hello = {"capabilities": {}, "clientInfo": {"name": "trialfleet", "version": "1"}}
        self._request("initialize", {"protocolVersion": MCP_VERSION, **hello})
        self._peer.notify("notifications/initialized", {})
        listed = (page := self._request("tools/list", {}))["tools"]
        while page.get("nextCursor") and page["tools"] and len(listed) <= MAX_TOOLS:
            listed += (page := self._request("tools/list", {"cursor": page["nextCursor"]}))["tools"]
        if len(listed) > MAX_TOOLS:
            raise ToolError(f"it has more than {MAX_TOOLS}")
        return {
            re.sub(r"[^A-Za-z0-9_-]", "_", f"{prefix}_{one['name']}")[:64]: Tool(
                one.get("description") or "", one["inputSchema"], partial(self._use, one["name"])
            )
            for one in listed
        }

    def _use(self, name: str, arguments: Json) -> str:
        reply = self._request("tools/call", {"name": name, "arguments": arguments}, interruptible=True)
        try:
            text = "\n".join(part.get("text") or f"[{part['type']}]" for part in reply["content"])
        except (KeyError, TypeError, AttributeError):
            raise ToolError("the server's answer is not valid") from None
        if reply.get("isError"):
            raise ToolError(text)
        return text

    def _request(self, method: str, parameters: Json, interruptible: bool = False) -> Any:
        reply, deadline = self._peer.request(method, parameters), time.monotonic() + self._timeout
        while not wait([reply], POLL_SECONDS).done:
            if self._conversation.is_over or (interruptible and self._conversation.interrupt.is_set()):
                raise ToolError("the call was interrupted")
            if time.monotonic() > deadline:
                raise ToolError(f"the server gave no answer in {self._timeout:g} s")
        try:
            return reply.result()
        except RequestError as error:
            raise ToolError(self._conversation.mask.text(str(error))) from None
        except ConnectionError:
            raise ToolError(self._peer.last_words()) from None
