"""The gateway's paths to models, and how a reply is streamed to the program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trialfleet_core.digests import Json
from trialfleet_workers.gateway.messages_requests import messages_parameters
from trialfleet_workers.gateway.requests import chat_parameters
from trialfleet_workers.gateway.responses_requests import responses_parameters
from trialfleet_workers.models.apis.chat import CHAT, is_usage_chunk
from trialfleet_workers.models.apis.interface import Api, Event, as_object
from trialfleet_workers.models.apis.messages import Messages
from trialfleet_workers.models.apis.responses import Responses
from trialfleet_workers.models.client import Transport

MAX_HINT_CHARACTERS = 1000


@dataclass(frozen=True)
class Endpoint:
    api: Api
    parameters: Callable[[Json], Json]
    """Gives the parameters to forward, or raises `RefusedRequest`."""
    headers: tuple[str, ...] = ()
    """The program's headers that reach the server."""
    hints: tuple[str, ...] = ()
    """Parameters that reach the server but are not recorded, since they differ each time a program runs."""

    def transport(
        self, body: Json, headers: Mapping[str, str], on_event: Callable[[Event], None] | None
    ) -> Transport:
        return Transport(self.api, _texts(headers, self.headers), _texts(body, self.hints), on_event)


def _texts(values: Mapping[str, object], names: tuple[str, ...]) -> dict[str, str]:
    return {
        name: text[:MAX_HINT_CHARACTERS]
        for name in names
        if isinstance(text := values.get(name), str) and text.isascii() and text.isprintable()
    }


ENDPOINTS = {
    endpoint.api.path: endpoint
    for endpoint in (
        Endpoint(CHAT, chat_parameters),
        Endpoint(Responses(), responses_parameters, hints=("prompt_cache_key",)),
        Endpoint(Messages(), messages_parameters, headers=("anthropic-version", "anthropic-beta")),
    )
}


class EventRelay:
    """Streams one reply to the program, if its request asked for that."""

    def __init__(self, api: Api, body: Json, write: Callable[[bytes], None]) -> None:
        self.wanted = bool(body.get("stream"))
        self._api, self._write = api, write
        self._hides_usage = api is CHAT and not as_object(body.get("stream_options")).get("include_usage")
        self._begun = False
        self._last: Event | None = None

    def send(self, event: Event) -> None:
        """The last event waits for `finish`, so that a call is recorded before the program sees it end."""
        if self._api.is_last(event):
            self._last = event
        elif not (self._hides_usage and is_usage_chunk(event)):
            self._write(event.encode())
            self._begun = True

    def finish(self, status: int, reply: Json) -> None:
        """Also streams a reply that did not arrive as a stream: a recorded one, or one that came whole."""
        if self.wanted and status == 200 and not self._begun:
            for event in self._api.events(reply):
                self.send(event)
        if self._begun and self._last:
            self._write(self._last.encode())
