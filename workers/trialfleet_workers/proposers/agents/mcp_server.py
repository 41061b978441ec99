"""Serving tools to an ACP agent as an MCP server.

Every agent can start an MCP server as a command, but a sandbox may have no network and no Python. So the
command is a shell script that joins its standard streams to two named pipes, which the worker serves.
"""

import asyncio
import os
import stat
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from acp import RequestError
from acp.connection import Connection

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault
from trialfleet_workers.proposers.agents.json_rpc import Lines, read_pipe, write_pipe
from trialfleet_workers.proposers.agents.own_tools import Tool, ToolError
from trialfleet_workers.proposers.agents.settings import OWN_SERVER

MCP_VERSION = "2025-06-18"
MAX_CONNECTIONS = 16
_FOLDER, _ANNOUNCEMENTS = ".trialfleet-mcp", "connect"
# The pipes are open at both ends before the worker is told, so that it never finds one closed too early.
_SCRIPT = (
    'cd "$0" && rm -f $$.in $$.out && mkfifo $$.in $$.out && exec 3<>$$.in && '
    f"{{ cat $$.out 3>&- & echo $$ >{_ANNOUNCEMENTS}; exec cat >&3; }}"
)


class ToolServer:
    def __init__(self, home: Path, tools: Mapping[str, Tool], on_fault: Callable[[Fault], None]) -> None:
        """Call it before the agent starts, which could otherwise replace the folder with a link."""
        self._tools, self._on_fault = tools, on_fault
        (folder := home / _FOLDER).mkdir(exist_ok=True)
        os.mkfifo(folder / _ANNOUNCEMENTS, 0o600)
        self._folder = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)

    def close(self) -> None:
        os.close(self._folder)

    @staticmethod
    def definition(home: str) -> Json:
        """The server as ACP describes one. `home` is the folder as the agent sees it."""
        arguments = ["-c", _SCRIPT, f"{home}/{_FOLDER}"]
        return {"name": OWN_SERVER, "command": "/bin/sh", "args": arguments, "env": []}

    async def serve(self) -> None:
        """Serve until cancelled."""
        room = asyncio.Semaphore(MAX_CONNECTIONS)
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as connections:
            announcements = await read_pipe(self._open(_ANNOUNCEMENTS, os.O_RDWR), stack)
            while line := await announcements.readline():
                if (name := line.strip()).isdigit():
                    await room.acquire()
                    task = connections.create_task(self._serve_one(name.decode()))
                    task.add_done_callback(lambda _: room.release())

    def _open(self, name: str, mode: int) -> int:
        descriptor = os.open(name, mode | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._folder)
        if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(f"{name} is not a named pipe")
        return descriptor

    async def _serve_one(self, name: str) -> None:
        with suppress(OSError):
            async with AsyncExitStack() as stack:
                reader = await read_pipe(self._open(f"{name}.in", os.O_RDONLY), stack)
                writer = await write_pipe(await self._open_output(f"{name}.out"), stack)
                async with Connection(self._handle, Lines(reader, writer), listening=False) as connection:
                    await connection.main_loop()

    async def _open_output(self, name: str) -> int:
        """Opening a pipe to write to it fails until the script has opened it to read."""
        for _ in range(1000):
            with suppress(OSError):
                return self._open(name, os.O_WRONLY)
            await asyncio.sleep(0.01)
        return self._open(name, os.O_WRONLY)

    async def _handle(self, method: str, parameters: Any, is_notification: bool) -> Json:
        parameters = parameters if isinstance(parameters, dict) else {}
        if is_notification or method == "ping":
            return {}
        if method == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": OWN_SERVER, "version": "1"}}
            return {"protocolVersion": min(str(parameters.get("protocolVersion")), MCP_VERSION), **about}
        if method == "tools/list":
            return {
                "tools": [
                    {"name": name, "description": tool.description, "inputSchema": tool.schema}
                    for name, tool in self._tools.items()
                ]
            }
        if method != "tools/call":
            raise RequestError.method_not_found(method)
        arguments = parameters.get("arguments") or {}
        if (tool := self._tools.get(str(parameters.get("name")))) is None or not isinstance(arguments, dict):
            raise RequestError.invalid_params({"tools": list(self._tools)})
        text, failed = await asyncio.to_thread(self._use, tool, arguments)
        return {"content": [{"type": "text", "text": text}], "isError": failed}

    def _use(self, tool: Tool, arguments: Json) -> tuple[str, bool]:
        try:
            return tool.use(arguments), False
        except ToolError as error:
            return str(error), True
        except Fault as fault:
            self._on_fault(fault)
            return "The tool could not be run.", True
