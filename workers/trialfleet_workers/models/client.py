"""Sends one request to a model's server with OpenAI's client. Retrying is left to the coordinator."""

import asyncio
import json
import ssl
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic_core import from_json

from trialfleet_core.digests import encode

STOP_POLL_SECONDS = 0.05
CONNECT_SECONDS = 10
MIN_SECRET_LENGTH = 7
"""A shorter key is a placeholder such as "ollama". Redacting it would remove ordinary words from replies."""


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


def post(url: str, key: str, body: bytes, timeout: float, stop: threading.Event) -> Response | NoResponse:
    """Ask for one chat completion. `timeout` covers the whole exchange, however slowly bytes arrive."""
    import openai  # noqa: F401  (imported first, because the slow import must not count against the timeout)

    if stop.is_set():
        return NoResponse("was not called", may_have_arrived=False)
    return asyncio.run(_exchange_within(stop, timeout, url, key, body))


def read_json(data: bytes) -> Any:
    """Parse JSON. Raise `ValueError` unless it can be stored: finite, of bounded depth, valid Unicode."""
    value = from_json(data, allow_inf_nan=False)
    encode(value)
    return value


async def _exchange_within(
    stop: threading.Event, timeout: float, url: str, key: str, body: bytes
) -> Response | NoResponse:
    # This uses asyncio because cancelling a task closes its connection, which makes the server stop working.
    exchange = asyncio.ensure_future(_exchange(url, key, body, min(CONNECT_SECONDS, timeout * 0.9)))
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout
    while not exchange.done():
        if stop.is_set() or clock() > deadline:
            exchange.cancel()
            return NoResponse(f"gave no reply within {timeout:g} seconds; raise timeout if it needs longer")
        await asyncio.wait([exchange], timeout=STOP_POLL_SECONDS)
    return exchange.result()


async def _exchange(url: str, key: str, body: bytes, connect_seconds: float) -> Response | NoResponse:
    import httpx2
    import openai

    http = openai.DefaultAsyncHttpxClient(verify=_certificates(), follow_redirects=False)
    timeout = openai.Timeout(None, connect=connect_seconds)
    address, _, azure_version = url.partition("?api-version=")
    options: openai.RequestOptions = {} if key else {"headers": {"Authorization": openai.omit}}
    if azure_version:
        options["params"] = {"api-version": azure_version}
    if azure_version and key:  # Azure's versioned API reads a key from this header
        options["headers"] = {"api-key": key}
    # Azure's portal shows a deployment's address with the endpoint's path already in it.
    base_url = address.removesuffix("/chat/completions")
    async with openai.AsyncOpenAI(
        base_url=base_url, api_key=key or "none", max_retries=0, timeout=timeout, http_client=http
    ) as client:
        try:
            response = await client.post(
                "/chat/completions",
                cast_to=httpx2.Response,
                content=body,
                options=options,
            )
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            detail = _redact(key, str(cause) or type(cause).__name__)
            problem = "cannot be reached" if unsent else "closed the connection before it had replied"
            return NoResponse(f"{problem}: {detail}", may_have_arrived=not unsent)
    try:
        reply = read_json(response.content)
    except ValueError:
        reply = response.text
    return Response(response.status_code, _redact(key, reply), response.headers)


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
