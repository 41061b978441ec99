"""Serves the gateway's HTTP API with Tornado. `session.py` decides what a request does."""

import asyncio
import hmac
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import responses
from pathlib import Path
from typing import Any

from tornado import httputil
from tornado.http1connection import HTTP1Connection, HTTP1ConnectionParameters
from tornado.iostream import IOStream, UnsatisfiableReadError
from tornado.log import gen_log
from tornado.netutil import add_accept_handler, bind_unix_socket

from trialfleet_core.digests import Json, encode
from trialfleet_workers.gateway.requests import RefusedRequest
from trialfleet_workers.models.apis.interface import read_json

MAX_REQUEST_BYTES = 16 * 2**20
MAX_CONNECTIONS = 64
"""Further connections wait in the socket's backlog, where they take none of the worker's descriptors."""
TRANSFER_SECONDS = 60
"""How long a program may take to send a request's headers, to send its body, or to read the response."""
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Exchange:
    """What a handler has besides a request's method, path and body."""

    headers: Mapping[str, str] = field(default_factory=dict)
    send_events: Callable[[bytes], None] = lambda events: None
    """Sends server-sent events at once, and never blocks. What the handler then returns is not sent."""


Handler = Callable[[str, str, Json, Exchange], tuple[int, Any]]
"""Takes a request's method, path and body, and returns the response's status and body. It may block."""
AddListener = Callable[[socket.socket, str | None], None]
"""Takes over a further listening socket, with the key that its clients must send, if any."""

_THREAD_NAME = "trialfleet-gateway"
_LIMITS = HTTP1ConnectionParameters(
    no_keep_alive=True,
    header_timeout=TRANSFER_SECONDS,
    body_timeout=TRANSFER_SECONDS,
    max_body_size=MAX_REQUEST_BYTES,
)

# Tornado's log quotes malformed requests, and a program's request may contain sealed data.
gen_log.addFilter(lambda record: record.threadName != _THREAD_NAME)


@contextmanager
def listening(path: Path, handler: Handler, poll: Callable[[], None]) -> Iterator[AddListener]:
    """Serve at `path`, and call `poll` regularly. Leaving the block waits for handlers that are running."""
    # A sandbox may run as another user, so anyone may open the socket. Its private folder limits access.
    with (
        bind_unix_socket(os.fspath(path), mode=0o666, backlog=1024) as listener,
        closing(asyncio.new_event_loop()) as loop,
        ThreadPoolExecutor(MAX_CONNECTIONS) as threads,
    ):
        server = _Server(listener, handler, threads)
        thread = threading.Thread(target=loop.run_until_complete, args=[server.run(poll)], name=_THREAD_NAME)
        thread.start()

        def add_listener(listener: socket.socket, key: str | None) -> None:
            loop.call_soon_threadsafe(server.add, listener, key)

        try:
            yield add_listener
        finally:
            loop.call_soon_threadsafe(server.closing.set)
            thread.join()


class _Server:
    """Accepts a bounded number of connections, which Tornado's own `HTTPServer` cannot do."""

    def __init__(self, listener: socket.socket, handler: Handler, threads: Executor) -> None:
        self.closing = asyncio.Event()
        self._handler, self._threads = handler, threads
        self._keys: dict[socket.socket, str | None] = {listener: None}
        self._connections: dict[socket.socket, asyncio.Task[None]] = {}
        self._stop_accepting: dict[socket.socket, Callable[[], None]] = {}

    def add(self, listener: socket.socket, key: str | None) -> None:
        listener.setblocking(False)
        self._keys[listener] = key
        self._accept_if_room()

    async def run(self, poll: Callable[[], None]) -> None:
        self._accept_if_room()
        while not self.closing.is_set():
            poll()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self.closing.wait()
        self._accept_if_room()
        for listener in self._keys:
            listener.close()
        for connection in self._connections:
            with suppress(OSError):  # the program has closed it already
                connection.shutdown(socket.SHUT_RDWR)
        await asyncio.gather(*self._connections.values())

    def _accept_if_room(self) -> None:
        room = len(self._connections) < MAX_CONNECTIONS and not self.closing.is_set()
        for listener, key in self._keys.items():
            if room and listener not in self._stop_accepting:
                self._stop_accepting[listener] = add_accept_handler(listener, partial(self._accepted, key))
            elif not room and listener in self._stop_accepting:
                self._stop_accepting.pop(listener)()

    def _accepted(self, key: str | None, connection: socket.socket, address: object) -> None:
        self._connections[connection] = asyncio.create_task(self._serve(connection, key))
        self._accept_if_room()

    async def _serve(self, connection: socket.socket, key: str | None) -> None:
        """A connection counts towards the limit until its handler returns, even if the program has left.

        Tornado closes a socket as soon as the client stops sending, and some clients do so before they read
        the response. So Tornado reads from a duplicate of the socket, and the response goes to the original.
        """
        try:
            with connection, suppress(OSError, UnsatisfiableReadError):  # which covers a closed stream
                with closing(IOStream(connection.dup())) as stream:
                    request = _Request(HTTP1Connection(stream, False, _LIMITS), key)
                    await request.connection.read_response(request)
                if request.complete:
                    await self._respond(request, connection)
        finally:
            del self._connections[connection]
            self._accept_if_room()

    async def _respond(self, request: "_Request", connection: socket.socket) -> None:
        """The parts of a response are queued, so that a slow program never holds up a model's server."""
        loop, parts = asyncio.get_running_loop(), asyncio.Queue[bytes | None]()

        def write(part: bytes) -> None:
            loop.call_soon_threadsafe(parts.put_nowait, part)

        answered = loop.run_in_executor(self._threads, request.answer, self._handler, write)
        answered.add_done_callback(lambda _: parts.put_nowait(None))
        try:
            while (part := await parts.get()) is not None:
                async with asyncio.timeout(TRANSFER_SECONDS):
                    await loop.sock_sendall(connection, part)
        finally:
            await answered


class _Request(httputil.HTTPMessageDelegate):
    """One request, as Tornado's parser hands it over.

    Tornado's `RequestHandler` is not used, because it parses bodies as forms and refuses the `Host`
    headers that some clients send over a Unix socket.
    """

    def __init__(self, connection: HTTP1Connection, key: str | None) -> None:
        self.connection = connection
        self.complete = False
        self._key = key
        self._method = self._path = ""
        self._headers: Mapping[str, str] = {}
        self._streaming = False
        self._chunks: list[bytes] = []
        self._refusal: RefusedRequest | None = None

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._method, self._path = start_line.method, start_line.path.partition("?")[0].removeprefix("/v1")
        self._headers = headers
        if self._method == "POST" and (refusal := _length_refusal(headers.get("Content-Length", ""))):
            self._refusal = refusal
            self.finish()
        if self._key is not None and not _has_key(headers, self._key):
            message = "send the key that is in this program's OPENAI_API_KEY or ANTHROPIC_API_KEY"
            self._refusal = RefusedRequest(401, "invalid_api_key", message)

    def data_received(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def finish(self) -> None:
        self.complete = True
        self.connection.detach()

    def answer(self, handler: Handler, write: Callable[[bytes], None]) -> None:
        def send_events(events: bytes) -> None:
            write(events if self._streaming else _head(200, "text/event-stream") + events)
            self._streaming = True

        try:
            if self._refusal:
                raise self._refusal
            body = _json_object(b"".join(self._chunks)) if self._method == "POST" else {}
            status, reply = handler(self._method, self._path, body, Exchange(self._headers, send_events))
        except RefusedRequest as refusal:
            status, reply = refusal.status, refusal.body
        if not self._streaming:
            data = encode(reply)
            write(_head(status, "application/json", len(data)) + (b"" if self._method == "HEAD" else data))


def _head(status: int, content_type: str, length: int | None = None) -> bytes:
    """A body without a length ends when the connection closes."""
    lines = [f"HTTP/1.1 {status} {responses.get(status, 'Error')}", f"Content-Type: {content_type}"]
    lines += [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join([*lines, "X-Should-Retry: false", "Connection: close", "", ""]).encode()


def _has_key(headers: Mapping[str, str], key: str) -> bool:
    sent = (headers.get("Authorization", "").partition(" ")[2], headers.get("X-Api-Key", ""))
    return any(hmac.compare_digest(one.encode(), key.encode()) for one in sent)


def _length_refusal(length: str) -> RefusedRequest | None:
    if not (length.isdecimal() and len(length) < 20):
        return RefusedRequest(411, "length_required", "send a Content-Length header")
    if int(length) > MAX_REQUEST_BYTES:
        return RefusedRequest(413, "too_large", f"a request is limited to {MAX_REQUEST_BYTES >> 20} MB")
    return None


def _json_object(data: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(body := read_json(data), dict):
            return body
    raise RefusedRequest(400, "invalid_json", "the body must be a JSON object")
