"""The OpenAI API over HTTP on a Unix socket. What a request may do is decided elsewhere."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from typing import Any
from urllib.parse import urlsplit

from trialfleet_core.digests import Json, encode
from trialfleet_workers.gateway.requests import Refusal
from trialfleet_workers.models.client import read_json

MAX_REQUEST_BYTES = 16 * 2**20
MAX_CONNECTIONS = 64
"""Further connections wait their turn."""
IDLE_SECONDS = 60
POLL_SECONDS = 0.02

Answer = Callable[[str, str, Json], tuple[int, Any]]
"""From a method, a path and a body to a status and a body."""


@contextmanager
def listening(path: Path, answer: Answer, tick: Callable[[], None]) -> Iterator[None]:
    """Serve at `path`, calling `tick` now and then. Leaving the block waits for answers in the making."""
    with _Server(path, answer) as server:
        path.chmod(0o666)  # a sandbox may run as another user; the folder keeps everyone else out
        thread = threading.Thread(target=server.accept_until_closed, args=(tick,), name="gateway")
        thread.start()
        try:
            yield
        finally:
            server.hang_up()
            thread.join()


class _Server(ThreadingUnixStreamServer):
    request_queue_size = 1024
    timeout = POLL_SECONDS

    def __init__(self, path: Path, answer: Answer) -> None:
        super().__init__(os.fspath(path), _Handler)
        self.answer = answer
        self._open: set[Any] = set()
        self._closed = False
        self._changed = threading.Condition()

    def accept_until_closed(self, tick: Callable[[], None]) -> None:
        while not self._closed:
            tick()
            with self._changed:
                room = self._changed.wait_for(lambda: len(self._open) < MAX_CONNECTIONS, POLL_SECONDS)
            if room:
                self.handle_request()

    def hang_up(self) -> None:
        with self._changed:
            self._closed = True
            for connection in (self.socket, *self._open):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._changed:
            self._open.add(request)
            return not self._closed

    def shutdown_request(self, request: Any) -> None:
        with self._changed:
            self._open.discard(request)
            super().shutdown_request(request)
            self._changed.notify()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = IDLE_SECONDS

    def handle(self) -> None:
        with suppress(OSError):  # the program went away
            super().handle()

    def do_POST(self) -> None:
        body: Json = {}
        try:
            body = self._body() if self.command == "POST" else {}
            path = urlsplit(self.path).path.removeprefix("/v1")
            status, reply = self.server.answer(self.command, path, body)
        except Refusal as refusal:
            status, reply = refusal.status, refusal.body
        streamed = status == 200 and body.get("stream") and "choices" in reply
        data = _events(reply, body.get("stream_options")) if streamed else encode(reply)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Connection", "close")
        self.send_header("X-Should-Retry", "false")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def _body(self) -> Json:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 20):
            raise Refusal(411, "length_required", "send a Content-Length header")
        if int(length) > MAX_REQUEST_BYTES:
            raise Refusal(413, "too_large", f"a request is limited to {MAX_REQUEST_BYTES >> 20} MB")
        with suppress(ValueError):
            if isinstance(body := read_json(self.rfile.read(int(length))), dict):
                return body
        raise Refusal(400, "invalid_json", "the body must be a JSON object")

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _events(reply: Json, options: Any) -> bytes:
    """A whole completion as a stream. The server is never asked to stream: one cut short has no usage."""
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
