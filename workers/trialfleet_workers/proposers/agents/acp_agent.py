"""Driving an agent that speaks the Agent Client Protocol."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar

from acp import PROTOCOL_VERSION, RequestError, schema
from pydantic import BaseModel, ValidationError

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.proposers.agents.acp_client import Client
from trialfleet_workers.proposers.agents.conversation import POLL_SECONDS, Conversation
from trialfleet_workers.proposers.agents.json_rpc import Peer, connected
from trialfleet_workers.proposers.agents.mcp_server import ToolServer
from trialfleet_workers.proposers.agents.proposer import Session
from trialfleet_workers.proposers.agents.settings import McpServer
from trialfleet_workers.proposers.agents.turns import Agent

Reply = TypeVar("Reply", bound=BaseModel)

START_SECONDS = 120
CANCEL_SECONDS = 5
"""How long an agent that is being stopped may take to end its turn."""
_AUTHENTICATION_REQUIRED = -32000


@contextmanager
def started(session: Session, invocation: Invocation, servers: Mapping[str, McpServer]) -> Iterator[Agent]:
    conversation, client = session.conversation, Client(session.conversation)
    listed = [_definition(name, server) for name, server in servers.items()]
    try:
        with ExitStack() as stack:
            own = None
            if session.tools:
                own = ToolServer(session.workspace.tmp, session.tools, conversation.fail)
                stack.enter_context(closing(own))
                listed.append(own.definition(session.home))
            peer = stack.enter_context(connected(session.run, invocation, client.handle))
            stack.callback(conversation.interrupt.set)  # this ends the wait for an answer, if there is one
            if own:
                stack.callback(peer.start(own.serve()).cancel)  # an event loop keeps no task alive by itself
            yield AcpAgent(peer, client, conversation, {"cwd": session.folder, "mcpServers": listed})
    except Fault:
        conversation.save()  # the agent has ended, so its newest files are at rest
        raise


def _definition(name: str, server: McpServer) -> Json:
    if server.command:
        return {"name": name, "command": server.command[0], "args": server.command[1:], "env": []}
    return {"type": "http", "name": name, "url": server.url, "headers": []}


class AcpAgent(Agent):
    resumes_within_turn = False

    def __init__(self, peer: Peer, client: Client, conversation: Conversation, place: Json) -> None:
        self._peer, self._client, self._conversation, self._place = peer, client, conversation, place
        self._id = ""
        hello = {
            "protocolVersion": PROTOCOL_VERSION,
            "clientCapabilities": {"elicitation": {"form": {}}},
            "clientInfo": {"name": "trialfleet", "version": "1"},
        }
        reply = self._set_up("initialize", hello, schema.InitializeResponse)
        self._can = reply.agent_capabilities or schema.AgentCapabilities()
        if reply.protocol_version != PROTOCOL_VERSION:
            raise _cannot_start(f"it speaks version {reply.protocol_version}, not {PROTOCOL_VERSION}")
        remote = [server["name"] for server in place["mcpServers"] if "url" in server]
        if remote and not (self._can.mcp_capabilities and self._can.mcp_capabilities.http):
            message = (
                f"the agent cannot use an MCP server by its url; give [proposer.mcp.{remote[0]}] a command"
            )
            raise Fault(message, FaultKind.FATAL)

    def load(self, conversation: str) -> bool:
        can_resume = self._can.session_capabilities and self._can.session_capabilities.resume
        if not (self._can.load_session or can_resume):
            return False
        method = "session/load" if self._can.load_session else "session/resume"
        try:
            self._before_turns(self._peer.request(method, {"sessionId": conversation, **self._place}))
        except RequestError:
            return False
        self._id = conversation
        return True

    def begin(self) -> str:
        self._id = self._set_up("session/new", self._place, schema.NewSessionResponse).session_id
        return self._id

    def _set_up(self, method: str, parameters: Json, reply: type[Reply]) -> Reply:
        """An agent that cannot get this far would fail in every proposal, so the run pauses."""
        try:
            return reply.model_validate(self._before_turns(self._peer.request(method, parameters)))
        except RequestError as error:
            raise _cannot_start(f"it answered {method} with: {self._explain(error)}") from None
        except ValidationError:
            raise _cannot_start(f"its answer to {method} is not valid") from None

    def _before_turns(self, reply: Future[Any]) -> Any:
        deadline = time.monotonic() + START_SECONDS
        while not wait([reply], POLL_SECONDS).done:
            self._conversation.raise_fault()
            if time.monotonic() > deadline or self._conversation.is_over:
                raise _cannot_start("it gave no answer in time")
        try:
            return reply.result()
        except ConnectionError:
            raise _cannot_start(self._peer.last_words().partition("\n")[0]) from None

    def turn(self, prompt: str) -> bool:
        conversation = self._conversation
        conversation.save()
        self._client.in_turn = True
        content = [{"type": "text", "text": prompt}]
        reply = self._peer.request("session/prompt", {"sessionId": self._id, "prompt": content})
        try:
            if not self._wait_for_end(reply):
                return False
            reason = schema.PromptResponse.model_validate(reply.result()).stop_reason
        except ConnectionError:
            conversation.stop(f"its own end during a turn: {self._peer.last_words()}")
        except ValidationError:
            conversation.stop("an answer to its prompt that is not valid")
        except RequestError as error:
            if error.code == _AUTHENTICATION_REQUIRED:
                raise _cannot_start(self._explain(error)) from None
            if not conversation.interrupt.is_set():  # some agents report a cancelled turn as an error
                conversation.stop(f"an error of the agent: {self._explain(error)}")
        else:
            if reason == "refusal" or (reason == "cancelled" and not conversation.interrupt.is_set()):
                conversation.stop(f'a turn that the agent ended with "{reason}"')
            return reason == "end_turn"
        finally:
            self._client.end_turn()
        return False

    def _wait_for_end(self, reply: Future[Any]) -> bool:
        """Return false if the conversation is over and the agent does not end its turn."""
        conversation, cancelled_at = self._conversation, None
        while not wait([reply], POLL_SECONDS).done:
            self._client.show_progress()
            if conversation.checkpoints.is_due:
                conversation.save()
            if conversation.interrupt.is_set() and cancelled_at is None:
                cancelled_at = time.monotonic()
                self._peer.notify("session/cancel", {"sessionId": self._id})
            if conversation.is_over and cancelled_at and time.monotonic() > cancelled_at + CANCEL_SECONDS:
                return False
        return True

    def _explain(self, error: RequestError) -> str:
        text = self._conversation.mask.text(f"{error}{f' ({error.data})' if error.data else ''}")[:500]
        if error.code == _AUTHENTICATION_REQUIRED:
            text += "; give it a model in [gateway], or pass its own key in [proposer] env"
        return text


def _cannot_start(why: str) -> Fault:
    return Fault(
        f"[proposer] command could not start a conversation in the Agent Client Protocol: {why}",
        FaultKind.FATAL,
    )
