"""Talking JSON-RPC, a message on each line, to a program in a sandbox. ACP and MCP both work this way."""

import asyncio
import json
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from acp.connection import Connection

from trialfleet_core.digests import Json
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.programs.results import ProgramResult

T = TypeVar("T")
Handler = Callable[[str, Any, bool], Awaitable[Any]]
"""Takes a method, its parameters, and whether they came in a notification."""

MAX_MESSAGE_BYTES = 32 * 2**20
_EXIT_SECONDS = 2
"""How long a program may take to end once its input is closed, before it is sent SIGTERM."""


class Lines:
    """A transport for `Connection` that skips what is not a message.

    The library's own answers such a line with an error, which never ends if the program prints what it gets.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, message: Json) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")
        await self._writer.drain()

    async def receive(self) -> Json | None:
        """The stream ends at a line that is too long."""
        with suppress(ValueError):
            while line := await self._reader.readline():
                if message := _message_in(line):
                    return message
        return None

    async def close(self) -> None:
        """The pipes are closed by the stack that opened them."""


def _message_in(line: bytes) -> Json | None:
    """Programs also print banners and logs, which may be JSON too."""
    with suppress(ValueError, RecursionError):
        message: Json = json.loads(line)
        if isinstance(message, dict) and message.keys() & {"method", "result", "error"}:
            return message
    return None


async def read_pipe(descriptor: int, stack: AsyncExitStack) -> asyncio.StreamReader:
    """It takes over the descriptor, and `stack` closes it."""
    reader = asyncio.StreamReader(MAX_MESSAGE_BYTES)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(descriptor, "rb", 0)
    )
    stack.callback(transport.close)
    return reader


async def write_pipe(descriptor: int, stack: AsyncExitStack) -> asyncio.StreamWriter:
    loop = asyncio.get_running_loop()
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), os.fdopen(descriptor, "wb", 0)
    )
    stack.callback(lambda: None if transport.is_closing() else transport.abort())
    return asyncio.StreamWriter(transport, protocol, None, loop)


class Peer:
    """The program, for threads that have no event loop. Its requests are handled in the loop's thread."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, connection: Connection, ended: Future[ProgramResult]
    ) -> None:
        self._loop, self._connection, self.ended = loop, connection, ended

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def request(self, method: str, parameters: Json) -> Future[Any]:
        """It fails with `RequestError` if the program refuses, and `ConnectionError` if it has gone."""
        return self.start(self._connection.send_request(method, parameters))

    def notify(self, method: str, parameters: Json) -> None:
        self.start(self._connection.send_notification(method, parameters))

    def last_words(self) -> str:
        """How a program that has closed its output ended. Raise the sandbox's `Fault`, if there was one."""
        if not wait([self.ended], 5 * _EXIT_SECONDS).done:
            return f"the program closed its output, or wrote a line over {MAX_MESSAGE_BYTES >> 20} MB"
        result = self.ended.result()
        return result.failure or result.explain("the program exited with 0")


@contextmanager
def connected(
    run: Callable[[Invocation], ProgramResult], invocation: Invocation, handler: Handler
) -> Iterator[Peer]:
    """Run a program until the block ends. Leaving it waits for handlers that are running in threads."""
    (its_input, our_output), (our_input, its_output) = os.pipe(), os.pipe()
    invocation = replace(invocation, pipes=(its_input, its_output), terminate=threading.Event())
    opened: Future[tuple[asyncio.AbstractEventLoop, Connection, asyncio.Event]] = Future()

    def run_program() -> ProgramResult:
        try:
            return run(invocation)
        finally:
            os.close(its_input)
            os.close(its_output)

    async def talk() -> None:
        async with AsyncExitStack() as stack:
            lines = Lines(await read_pipe(our_input, stack), await write_pipe(our_output, stack))
            connection, closing = Connection(handler, lines), asyncio.Event()
            opened.set_result((asyncio.get_running_loop(), connection, closing))
            await closing.wait()
            with suppress(OSError, TimeoutError):
                await asyncio.wait_for(connection.close(), _EXIT_SECONDS)

    with ThreadPoolExecutor(2, "trialfleet-agent") as threads, ExitStack() as leaving:
        ended, talking = threads.submit(run_program), threads.submit(asyncio.run, talk())
        leaving.callback(invocation.terminate.set)
        either: list[Future[Any]] = [opened, talking]
        wait(either, return_when=FIRST_COMPLETED)
        if not opened.done():
            talking.result()
        loop, connection, closing = opened.result()
        leaving.callback(wait, [ended], _EXIT_SECONDS)
        leaving.callback(loop.call_soon_threadsafe, closing.set)
        yield Peer(loop, connection, ended)
