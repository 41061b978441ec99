"""Sends one request to a model's server with OpenAI's client. Retrying is left to the coordinator."""

import asyncio
import json
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic_core import to_json

from trialfleet_core.digests import Json
from trialfleet_workers.models.apis.interface import Api, Event, read_json

if TYPE_CHECKING:
    import httpx2
    import openai

STOP_POLL_SECONDS = 0.05
CONNECT_SECONDS = 10
MAX_STREAM_BYTES = 128 * 2**20
ANTHROPIC_VERSION = "2023-06-01"
MIN_SECRET_LENGTH = 7
"""A shorter key is a placeholder such as "ollama". Redacting it would remove ordinary words from replies."""


@dataclass(frozen=True)
class Transport:
    """How a request is sent. None of it decides the reply, so none of it is part of a request's digest."""

    api: Api
    headers: Mapping[str, str] = field(default_factory=dict)
    parameters: Json = field(default_factory=dict)
    """Further parameters, such as the key of a server's prompt cache."""
    on_event: Callable[[Event], None] | None = None
    """If given, the server is asked for a stream, and this gets each event as it arrives."""
    abandoned: Callable[[], bool] = lambda: False
    """Whether to stop waiting for the reply."""

    def body(self, request: Json) -> Json:
        return request | self.parameters | (self.api.stream_parameters if self.on_event else {})


@dataclass(frozen=True)
class Response:
    """`body` is the parsed JSON, or the text if it is not JSON. The API key has been redacted from it."""

    status: int
    body: Any
    headers: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class NoResponse:
    """A request that got no response. The server may charge for it if it may have arrived."""

    reason: str
    may_have_arrived: bool = True


def load_client() -> None:
    """Call this before `post`, so that the slow import counts neither as latency nor against the timeout."""
    import openai  # noqa: F401

    _certificates()


def post(
    url: str, key: str, request: Json, transport: Transport, timeout: float, stop: threading.Event
) -> Response | NoResponse:
    """Ask for one reply. `timeout` covers the whole exchange, however slowly bytes arrive."""
    if stop.is_set():
        return NoResponse("was not called", may_have_arrived=False)
    # `encode` would sort the keys, but a model writes a schema's properties in the order given.
    body = to_json(transport.body(request))
    exchange = _exchange(url, key, body, transport, min(CONNECT_SECONDS, timeout * 0.9))
    return asyncio.run(_within(lambda: stop.is_set() or transport.abandoned(), timeout, exchange))


async def _within(
    stopped: Callable[[], bool], timeout: float, answer: Awaitable[Response | NoResponse]
) -> Response | NoResponse:
    # This uses asyncio because cancelling a task closes its connection, which makes the server stop working.
    exchange = asyncio.ensure_future(answer)
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout
    while not exchange.done():
        if stopped() or clock() > deadline:
            exchange.cancel()
            return NoResponse(f"gave no reply within {timeout:g} seconds; raise timeout if it needs longer")
        await asyncio.wait([exchange], timeout=STOP_POLL_SECONDS)
    return exchange.result()


async def _exchange(
    url: str, key: str, body: bytes, transport: Transport, connect_seconds: float
) -> Response | NoResponse:
    import httpx2
    import openai

    http = openai.DefaultAsyncHttpxClient(verify=_certificates(), follow_redirects=False)
    timeout = openai.Timeout(None, connect=connect_seconds)
    base_url, options = _destination(url, key, transport)
    async with openai.AsyncOpenAI(
        base_url=base_url, api_key=key or "none", max_retries=0, timeout=timeout, http_client=http
    ) as client:
        try:
            response = await client.post(
                f"/{transport.api.path}", cast_to=httpx2.Response, content=body, options=options, stream=True
            )
            if transport.on_event and "text/event-stream" in response.headers.get("content-type", ""):
                return await _read_stream(response, key, transport.api, transport.on_event)
            await response.aread()
        except openai.APIStatusError as error:
            response = error.response
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            cause = (isinstance(error, openai.APIConnectionError) and error.__cause__) or error
            unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            detail = _redact(key, str(cause) or type(cause).__name__)
            problem = "cannot be reached" if unsent else "closed the connection before it had replied"
            return NoResponse(f"{problem}: {detail}", may_have_arrived=not unsent)
    return Response(response.status_code, _redact(key, _json_or_text(response.content)), response.headers)


def _destination(url: str, key: str, transport: Transport) -> tuple[str, "openai.RequestOptions"]:
    import openai

    address, _, azure_version = url.partition("?api-version=")
    # Azure's portal shows a deployment's address with the endpoint's path already in it.
    base_url = address.removesuffix(f"/{transport.api.path}")
    headers: dict[str, str | openai.Omit] = {} if key else {"Authorization": openai.omit}
    if azure_version and key:  # Azure's versioned API reads a key from this header
        headers["api-key"] = key
    if transport.api.path == "messages":
        headers |= {"anthropic-version": ANTHROPIC_VERSION} | ({"x-api-key": key} if key else {})
        if not urlsplit(base_url).path.strip("/"):  # as Anthropic's own clients take the address
            base_url = base_url.rstrip("/") + "/v1"
    params = {"api-version": azure_version} if azure_version else {}
    return base_url, {"headers": {**headers, **transport.headers}, "params": params}


async def _read_stream(
    response: "httpx2.Response", key: str, api: Api, on_event: Callable[[Event], None]
) -> Response | NoResponse:
    """The stream is read to its end even if the program has left, because only the end gives the usage."""
    import httpx2

    events = []
    async for received in httpx2.EventSource(response, MAX_STREAM_BYTES):
        if response.num_bytes_downloaded > MAX_STREAM_BYTES:
            return NoResponse(f"sent a stream of more than {MAX_STREAM_BYTES >> 20} MB")
        data = _redact(key, _json_or_text(received.data.encode()))
        events.append(
            event := Event(data, "" if received.event == "message" else _redact(key, received.event))
        )
        on_event(event)
        if api.is_last(event):
            break
    if (reply := api.assemble(events)) is None:
        return NoResponse("ended its stream before the reply was finished")
    return Response(response.status_code, _redact(key, reply), response.headers)


def _json_or_text(data: bytes) -> Any:
    try:
        return read_json(data)
    except ValueError:
        return data.decode(errors="replace")


@cache
def _certificates() -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()


def _redact(key: str, value: Any) -> Any:
    if len(key) < MIN_SECRET_LENGTH:
        return value
    if isinstance(value, dict):
        return {_redact(key, name): _redact(key, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_redact(key, item) for item in value]
    if isinstance(value, str):
        for spelling in (key, json.dumps(key)[1:-1].replace("/", r"\/")):
            value = value.replace(spelling, "[key]")
    return value
