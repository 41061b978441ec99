"""One request to a model's server, through the official client. Nothing here tries twice."""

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
SHORTEST_SECRET = 7
"""A shorter key is a stand-in such as "ollama", and hiding it would spoil ordinary words in replies."""


@dataclass(frozen=True)
class Response:
    """`body` is the parsed JSON, or else the text. The key has been removed from it."""

    status: int
    body: Any
    headers: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class Silence:
    """No response. Unless the request certainly did not reach the server, it may still be charged."""

    reason: str
    reached: bool = True


def post(url: str, key: str, body: bytes, timeout: float, stop: threading.Event) -> Response | Silence:
    """Ask for one chat completion. `timeout` covers the whole exchange, however slowly bytes arrive."""
    import openai  # noqa: F401  (its slow import must not count against the timeout)

    if stop.is_set():
        return Silence("was not asked", reached=False)
    return asyncio.run(_until(stop, timeout, url, key, body))


def read_json(data: bytes) -> Any:
    """Parse JSON that can be stored again: finite, of bounded depth and valid Unicode. Or `ValueError`."""
    value = from_json(data, allow_inf_nan=False)
    encode(value)
    return value


async def _until(
    stop: threading.Event, timeout: float, url: str, key: str, body: bytes
) -> Response | Silence:
    # Asynchronous only because cancelling a task closes its connection, which ends the server's work.
    exchange = asyncio.ensure_future(_exchange(url, key, body, min(CONNECT_SECONDS, timeout * 0.9)))
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout
    while not exchange.done():
        if stop.is_set() or clock() > deadline:
            exchange.cancel()
            return Silence(f"gave no reply within {timeout:g} seconds; raise timeout if it needs longer")
        await asyncio.wait([exchange], timeout=STOP_POLL_SECONDS)
    return exchange.result()


async def _exchange(url: str, key: str, body: bytes, connect_seconds: float) -> Response | Silence:
    import httpx2
    import openai

    http = openai.DefaultAsyncHttpxClient(verify=_certificates(), follow_redirects=False)
    timeout = openai.Timeout(None, connect=connect_seconds)
    async with openai.AsyncOpenAI(
        base_url=url, api_key=key or "none", max_retries=0, timeout=timeout, http_client=http
    ) as client:
        try:
            response = await client.post(
                "/chat/completions",
                cast_to=httpx2.Response,
                content=body,
                options={} if key else {"headers": {"Authorization": openai.omit}},
            )
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            detail = _hide(key, str(cause) or type(cause).__name__)
            return Silence(f"{'cannot be reached' if unsent else 'broke off'}: {detail}", reached=not unsent)
    try:
        reply = read_json(response.content)
    except ValueError:
        reply = response.text
    return Response(response.status_code, _hide(key, reply), response.headers)


@cache
def _certificates() -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()


def _hide(key: str, value: Any) -> Any:
    if len(key) < SHORTEST_SECRET:
        return value
    if isinstance(value, dict):
        return {_hide(key, name): _hide(key, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_hide(key, item) for item in value]
    if isinstance(value, str):
        for spelling in (key, json.dumps(key)[1:-1].replace("/", r"\/")):
            value = value.replace(spelling, "[key]")
    return value
