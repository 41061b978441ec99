"""The `tools` proposer: a built-in loop in which a model reads, edits, and runs commands in the sandbox."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.gateway.requests import RefusedRequest
from trialfleet_workers.gateway.settings import GatewaySettings
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.proposers.agents.file_tools import FileTools
from trialfleet_workers.proposers.agents.own_tools import Tool, ToolError, takes, text_argument
from trialfleet_workers.proposers.agents.proposer import ABANDON_SECONDS, AgentProposer, Session
from trialfleet_workers.proposers.agents.tool_loop import ToolLoop
from trialfleet_workers.proposers.agents.turns import Agent
from trialfleet_workers.sandboxes.interface import Cause

MAX_COMMAND_BYTES = 100_000
_CALLS_IN_PROGRESS = 8
"""A call that was interrupted goes on in its thread, so that its cost is known."""
# The outer shell always exits with 0, so no exit code of the model's command can ask for another attempt.
_SHELL = ("/bin/sh", "-c", '/bin/sh -c "$0" 2>&1 </dev/null || echo "[exit code $?]"')


class ToolsProposer(AgentProposer, ModelSettings):
    version = "1"
    limit_keys: ClassVar = (*AgentProposer.limit_keys, "command_timeout", "model_timeout")

    command_timeout: float = Field(300, gt=0, le=86_400)
    model_timeout: float = Field(300, gt=0, le=86_400)
    context_tokens: int = Field(128_000, ge=1)

    def bind(self, pinning: Pinning) -> Traits:
        if remote := [name for name, server in self.mcp.items() if server.url]:
            raise BadInput(
                f'[{pinning.place}.mcp.{remote[0]}] needs a command: only kind = "acp" takes a url'
            )
        if self.mcp and not self.sandbox.takes_pipes:
            raise BadInput(f'[{pinning.place}] isolation = "{self.isolation}" cannot talk to an MCP server')
        if not self._is_in_gateway(pinning):
            self.require_price(pinning.study.budget, f"[{pinning.place}]")
        return super().bind(pinning)

    def gateway_models(self, pinning: Pinning) -> Json:
        """Its model is called through the gateway, which applies the caps and records each call."""
        own = self._model_keys()
        if not self._is_in_gateway(pinning):
            return {self.model: own | {"timeout": self.model_timeout}}
        if others := sorted(own.keys() - {"model"}):
            raise BadInput(f"[{pinning.place}] {others[0]} belongs in [gateway.models.{self.model}]")
        return {}

    def _model_keys(self) -> Json:
        names = ModelSettings.model_fields.keys() - {"timeout"}
        return self.model_dump(mode="json", include=names, exclude_defaults=True)

    def _is_in_gateway(self, pinning: Pinning) -> bool:
        models = (pinning.study.gateway or {}).get("models")
        return isinstance(models, dict) and self.model in models

    @contextmanager
    def start_agent(self, session: Session) -> Iterator[Agent]:
        assert session.gateway
        settings = GatewaySettings.parse(session.context.data["gateway"]["settings"])
        room = self.context_tokens - settings.models[self.model].max_output_tokens
        with ExitStack() as stack:
            tools = FileTools(session.workspace.work, session.folder).tools
            if self.permissions != "refuse":
                description = "Run a shell command in the working folder. Nothing keeps running after it."
                tools["run"] = Tool(description, takes("command"), partial(self._run_command, session))
                tools = stack.enter_context(self._further_tools(session, settings)) | tools
            threads = stack.enter_context(ThreadPoolExecutor(_CALLS_IN_PROGRESS, "trialfleet-model"))
            stack.callback(session.gateway.abandon, ABANDON_SECONDS)
            chat = partial(_post, session, "/chat/completions", model=self.model)
            yield ToolLoop(session.conversation, chat, {**tools, **session.tools}, threads, room)

    def _run_command(self, session: Session, arguments: Json) -> str:
        command = text_argument(arguments, "command")
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError("the command is too long, or has a NUL character; write it to a file")
        self._require_permission(session, f"run {command}")
        call = replace(
            session.invocation, command=[*_SHELL, command], terminate=session.conversation.interrupt
        )
        program = self.model_copy(update={"timeout": self.command_timeout})
        result = program.run_in(
            session.workspace, call, replace(session.context, attachments={}, limits_reached=set())
        )
        if result.ending.cause is not Cause.EXIT:
            cause = str(result.failure).partition("\n")[0]
            raise ToolError(f"{cause}\n{result.stdout.text()}".strip())
        return result.stdout.text()

    def _require_permission(self, session: Session, what: str) -> None:
        if self.permissions == "ask" and not session.conversation.permits(what):
            raise ToolError("the user did not allow this")

    @contextmanager
    def _further_tools(self, session: Session, settings: GatewaySettings) -> Iterator[dict[str, Tool]]:
        """The gateway's tools and those of MCP servers. Each server has its own copy of the files."""
        tools = {
            name: Tool(tool.description, tool.parameters, partial(_gateway_tool, session, name))
            for name, tool in settings.tools.items()
        }
        with ExitStack() as stack:
            for name, server in self.mcp.items():
                from trialfleet_workers.proposers.agents.mcp_client import tools_of_server  # slow to import

                call = replace(session.invocation, command=server.command or (), env={})
                run = partial(self.lasting.run, context=replace(session.context, observed={}, attachments={}))
                served = tools_of_server(name, run, call, session.conversation, self.command_timeout)
                tools |= stack.enter_context(served)
            yield {name: replace(t, use=partial(self._use, session, name, t)) for name, t in tools.items()}

    def _use(self, session: Session, name: str, tool: Tool, arguments: Json) -> str:
        self._require_permission(session, f"{name} {arguments}")
        return tool.use(arguments)


def _post(session: Session, path: str, body: Json, **more: object) -> tuple[int, Any]:
    assert session.gateway
    try:
        return session.gateway.answer("POST", path, body | more)
    except RefusedRequest as refusal:
        return refusal.status, refusal.body


def _gateway_tool(session: Session, name: str, arguments: Json) -> str:
    status, reply = _post(session, f"/tools/{name}", arguments)
    if status != 200 or reply["error"]:
        raise ToolError(reply["error"] if status == 200 else reply["error"]["message"])
    return str(reply["output"])
