"""Serves the gateway's HTTP API on a Unix socket, with Tornado. `session.py` decides what a request does."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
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
from trialfleet_workers.models.client import read_json

MAX_REQUEST_BYTES = 16 * 2**20
MAX_CONNECTIONS = 64
"""Further connections wait in the socket's backlog, where they take none of the worker's descriptors."""
TRANSFER_SECONDS = 60
"""How long a program may take to send a request's headers, to send its body, or to read the response."""
POLL_SECONDS = 0.02

Handler = Callable[[str, str, Json], tuple[int, Any]]
"""Takes a request's method, path and body, and returns the response's status and body. It may block."""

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
def listening(path: Path, handler: Handler, poll: Callable[[], None]) -> Iterator[None]:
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
        try:
            yield
        finally:
            loop.call_soon_threadsafe(server.closing.set)
            thread.join()


class _Server:
    """Accepts a bounded number of connections, which Tornado's own `HTTPServer` cannot do."""

    def __init__(self, listener: socket.socket, handler: Handler, threads: Executor) -> None:
        self.closing = asyncio.Event()
        self._listener, self._handler, self._threads = listener, handler, threads
        self._connections: dict[socket.socket, asyncio.Task[None]] = {}
        self._stop_accepting: Callable[[], None] | None = None

    async def run(self, poll: Callable[[], None]) -> None:
        self._accept_if_room()
        while not self.closing.is_set():
            poll()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self.closing.wait()
        self._accept_if_room()
        self._listener.close()
        for connection in self._connections:
            with suppress(OSError):  # the program has closed it already
                connection.shutdown(socket.SHUT_RDWR)
        await asyncio.gather(*self._connections.values())

    def _accept_if_room(self) -> None:
        room = len(self._connections) < MAX_CONNECTIONS and not self.closing.is_set()
        if room and self._stop_accepting is None:
            self._stop_accepting = add_accept_handler(self._listener, self._accepted)
        elif not room and self._stop_accepting is not None:
            self._stop_accepting()
            self._stop_accepting = None

    def _accepted(self, connection: socket.socket, address: object) -> None:
        self._connections[connection] = asyncio.create_task(self._serve(connection))
        self._accept_if_room()

    async def _serve(self, connection: socket.socket) -> None:
        """A connection counts towards the limit until its handler returns, even if the program has left.

        Tornado closes a socket as soon as the client stops sending, and some clients do so before they read
        the response. So Tornado reads from a duplicate of the socket, and the response goes to the original.
        """
        try:
            with connection, suppress(OSError, UnsatisfiableReadError):  # which covers a closed stream
                with closing(IOStream(connection.dup())) as stream:
                    request = _Request(HTTP1Connection(stream, False, _LIMITS))
                    await request.connection.read_response(request)
                if request.complete:
                    response = await asyncio.wrap_future(self._threads.submit(request.answer, self._handler))
                    async with asyncio.timeout(TRANSFER_SECONDS):
                        await asyncio.get_running_loop().sock_sendall(connection, response)
        finally:
            del self._connections[connection]
            self._accept_if_room()


class _Request(httputil.HTTPMessageDelegate):
    """One request, as Tornado's parser hands it over.

    Tornado's `RequestHandler` is not used, because it parses bodies as forms and refuses the `Host`
    headers that some clients send over a Unix socket.
    """

    def __init__(self, connection: HTTP1Connection) -> None:
        self.connection = connection
        self.complete = False
        self._method = self._path = ""
        self._chunks: list[bytes] = []
        self._refusal: RefusedRequest | None = None

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._method, self._path = start_line.method, start_line.path.partition("?")[0].removeprefix("/v1")
        if self._method == "POST" and (refusal := _length_refusal(headers.get("Content-Length", ""))):
            self._refusal = refusal
            self.finish()

    def data_received(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def finish(self) -> None:
        self.complete = True
        self.connection.detach()

    def answer(self, handler: Handler) -> bytes:
        status, content_type, body = self._response(handler)
        head = (
            f"HTTP/1.1 {status} {responses.get(status, 'Error')}\r\nContent-Type: {content_type}\r\n"
            f"Content-Length: {len(body)}\r\nX-Should-Retry: false\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if self._method == "HEAD" else body)

    def _response(self, handler: Handler) -> tuple[int, str, bytes]:
        try:
            if self._refusal:
                raise self._refusal
            body = _json_object(b"".join(self._chunks)) if self._method == "POST" else {}
            status, reply = handler(self._method, self._path, body)
        except RefusedRequest as refusal:
            return refusal.status, "application/json", encode(refusal.body)
        if status == 200 and body.get("stream") and "choices" in reply:
            return status, "text/event-stream", _events(reply, body.get("stream_options"))
        return status, "application/json", encode(reply)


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


def _events(reply: Json, options: Any) -> bytes:
    """A finished completion as server-sent events.

    The model's server is never asked to stream, because a stream that is interrupted reports no usage.
    """
    choice = dict(reply["choices"][0])
    delta = dict(message) if isinstance(message := choice.pop("message", None), dict) else {}
    if isinstance(calls := delta.get("tool_calls"), list):
        delta["tool_calls"] = [
            {**call, "index": at} for at, call in enumerate(calls) if isinstance(call, dict)
        ]
    chunk = {**reply, "object": "chat.completion.chunk", "usage": None}
    chunks = [{**chunk, "choices": [{**choice, "delta": delta}]}]
    if isinstance(options, dict) and options.get("include_usage"):
        chunks.append({**chunk, "choices": [], "usage": reply.get("usage")})
    return b"".join(b"data: %s\n\n" % event for event in (*map(encode, chunks), b"[DONE]"))
